//! Requests to a controller's bakery, and what their answers mean.

use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::Full;

pub const MAX_RESPONSE_BODY: usize = 256 << 10;

/// What a response's status means to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Final,
    /// It stands unless another node does better, and says nothing against the node.
    Refusal,
    /// As good as a broken connection.
    NoAnswer,
}

impl Reply {
    pub fn of(path: &str, status: StatusCode) -> Self {
        match status.as_u16() {
            200..=299 => Self::Final,
            // A step of a login, such as "interaction required", or a password that must not be tried again.
            400..=499 if path.starts_with("/auth/") => Self::Final,
            // The bakery gives 500 for a refusal too.
            400..=500 => Self::Refusal,
            _ => Self::NoAnswer,
        }
    }
}

/// `target` is the path and query of a caveat's discharge.
pub fn discharge_request(host: HeaderValue, target: &str) -> http::Result<Request<Full<Bytes>>> {
    Request::post(target)
        .header(header::HOST, host)
        .header("bakery-protocol-version", "3")
        .body(Full::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_logins_4xx_is_final_at_once() {
        for (status, of_offer, of_login) in [
            (200, Reply::Final, Reply::Final),
            (302, Reply::NoAnswer, Reply::NoAnswer),
            (401, Reply::Refusal, Reply::Final),
            (500, Reply::Refusal, Reply::Refusal),
            (502, Reply::NoAnswer, Reply::NoAnswer),
            (503, Reply::NoAnswer, Reply::NoAnswer),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let replies = ["/offeraccess/discharge", "/auth/discharge"].map(|path| Reply::of(path, status));
            assert_eq!(replies, [of_offer, of_login], "{status}");
        }
    }
}
