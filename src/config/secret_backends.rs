//! A controller's `secret_backends`.

use super::controller::never_space_of;
use super::reader::Field;
use super::{Controller, Space, values};
use crate::net::HostPort;

pub type SecretBackend = HostPort;

impl Controller {
    /// The entry of `secret_backends` for `address`. It may differ by a name's final dot.
    pub fn secret_backend(&self, address: &HostPort) -> Option<&SecretBackend> {
        let address = address.to_string();
        self.secret_backends.iter().find(|listed| listed.to_string() == address)
    }
}

pub fn read(field: &Field, spaces: &[Space]) -> Option<Vec<SecretBackend>> {
    field.each(|item| {
        let address = item.parse(|text| values::dialled(text, None))?;
        if let Some(space) = never_space_of(&address, spaces) {
            item.error(
                format!(r#"{address} is in space {space}, which has use = "never""#),
                "remove it, or change the space",
            );
        } else if let Some(flaw) = values::unusable(&address.host) {
            item.error(format!("{address} cannot be dialled, because it is {flaw}"), "remove it");
        }
        Some(address)
    })
}
