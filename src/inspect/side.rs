//! Requests that the gateway makes beside the relay, while it holds a call's reply back.

use http::StatusCode;

use crate::juju::secret_backend::SecretRequest;

#[derive(Debug, PartialEq, Eq)]
pub enum SideRequest {
    /// A POST to this path and query on the controller.
    Discharge(String),
    /// For the result at this index.
    Secret(usize, Box<SecretRequest>),
}

pub enum SideResponse {
    Discharge(Discharge),
    /// The backend's status and body, or why there are none, for the operator.
    Secret(usize, Result<(StatusCode, Vec<u8>), String>),
}

/// How a discharge request ended.
pub enum Discharge {
    /// With the body of the answer.
    Issued(Vec<u8>),
    Refused,
    Unanswered,
}

impl SideResponse {
    pub fn size(&self) -> usize {
        match self {
            Self::Discharge(Discharge::Issued(body)) | Self::Secret(_, Ok((_, body))) => body.len(),
            _ => 0,
        }
    }
}
