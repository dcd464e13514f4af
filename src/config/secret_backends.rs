//! A controller's `secret_backends`.

use super::controller::never_space_of;
use super::reader::Field;
use super::{Controller, Space, values};
use crate::net::HostPort;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretBackend {
    /// As Juju names the backend. TLS verifies this name, wherever the connection goes.
    pub endpoint: HostPort,
    pub dial: HostPort,
}

impl Controller {
    /// The entry of `secret_backends` for `endpoint`. The entry may differ by a name's final dot.
    pub fn secret_backend(&self, endpoint: &HostPort) -> Option<&SecretBackend> {
        let endpoint = endpoint.to_string();
        self.secret_backends.iter().find(|listed| listed.endpoint.to_string() == endpoint)
    }
}

pub fn read(field: &Field, spaces: &[Space]) -> Option<Vec<SecretBackend>> {
    let mut earlier = Vec::<SecretBackend>::new();
    field.each(|item| {
        let backend = if item.is_table() {
            item.table(|table| {
                let endpoint = table.require("endpoint", r#""127.0.0.1:16443""#);
                let endpoint = endpoint.and_then(|field| field.parse(|text| values::dialled(text, None)));
                let dial =
                    table.require("dial", r#""10.0.0.5:16443""#).and_then(|field| dialled(&field, spaces));
                Some(SecretBackend { endpoint: endpoint?, dial: dial? })
            })?
        } else {
            dialled(item, spaces).map(|dial| SecretBackend { endpoint: dial.clone(), dial })?
        };
        let SecretBackend { endpoint, dial } = &backend;
        let is_same = |one: &HostPort, other: &HostPort| one.to_string() == other.to_string();
        if earlier.iter().any(|other| is_same(&other.endpoint, endpoint) && !is_same(&other.dial, dial)) {
            item.error(format!("{endpoint} is listed twice, with two addresses to dial"), "remove one entry");
        }
        earlier.push(backend.clone());
        Some(backend)
    })
}

fn dialled(field: &Field, spaces: &[Space]) -> Option<HostPort> {
    let address = field.parse(|text| values::dialled(text, None))?;
    if let Some(space) = never_space_of(&address, spaces) {
        field.error(
            format!(r#"{address} is in space {space}, which has use = "never""#),
            "remove it, or change the space",
        );
    } else if let Some(flaw) = values::unusable(&address.host) {
        field.error(format!("{address} cannot be dialled, because it is {flaw}"), "remove it");
    }
    Some(address)
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    #[test]
    fn an_entry_is_an_address_or_says_where_to_dial_one() {
        let read = |entries: &str| {
            let text = format!(
                "[controllers.prod]\nuuid = 'c0c0c0c0-0000-4000-8000-000000000001'\naddresses = ['127.0.0.1:1']\n\
                 ca_cert = 'system'\nadvertise = ['gw.test']\nlisten = '127.0.0.1:2'\nsecret_backends = [{entries}]"
            );
            parse(&text, "test.toml".as_ref()).map_err(|error| error.to_string())
        };
        let config = read("'a.test:1', { endpoint = '0.0.0.0:2', dial = 'b.test:3' }").unwrap();
        let backends = config.controllers["prod"].secret_backends.iter();
        let pairs: Vec<_> =
            backends.map(|backend| format!("{} {}", backend.endpoint, backend.dial)).collect();
        assert_eq!(pairs, ["a.test:1 a.test:1", "0.0.0.0:2 b.test:3"]);
        for (entries, mistake) in [
            ("{ endpoint = 'a.test:1' }", "dial"),
            ("{ endpoint = 'a.test:1', dial = '0.0.0.0:1' }", "cannot be dialled"),
            ("'a.test:1', { endpoint = 'a.test.:1', dial = 'b.test:1' }", "listed twice"),
        ] {
            let error = read(entries).err().unwrap();
            assert!(error.contains(mistake), "{error}");
        }
    }
}
