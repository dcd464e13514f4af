//! The text that `init` writes.

use crate::net::HostPort;

pub const HEADER: &str = r#"# cmr-gateway. Check edits with `cmr-gateway check`; a running gateway reloads by itself.
# Relative paths start at this file's folder.

keys_dir = "keys"    # secret: back it up, and give every replica the same copy
state_dir = "state"  # a cache that may be deleted

[admin]
listen = "127.0.0.1:17080"  # status page, metrics and probes
"#;

/// A controller to fill in.
pub fn example(advertise: &[HostPort]) -> String {
    let advertised = if advertise.is_empty() { list(["gw.example.com:17070"]) } else { list(advertise) };
    let port = advertise.first().map_or(crate::juju::DEFAULT_PORT, |address| address.port);
    format!(
        r#"
# Add a controller with `cmr-gateway init --from-juju NAME --advertise HOST:PORT`,
# or fill this in from `juju show-controller`:
#
# [controllers.prod]
# uuid = "<controller-uuid>"
# addresses = ["<api-endpoint>"]
# ca_cert = "prod-ca.pem"
# advertise = {advertised}
# listen = "0.0.0.0:{port}"
"#
    )
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> toml_edit::Array {
    items.into_iter().map(|item| item.to_string()).collect()
}
