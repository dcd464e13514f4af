//! The text that `init` writes.

use std::net::SocketAddr;

use ipnet::IpNet;
use toml_edit::Key;

use super::spaces::ReservedSpace;
use crate::config::CaCert;
use crate::juju::ControllerUuid;
use crate::net::{HostPort, HttpProxy};

pub const HEADER: &str = r#"# cmr-gateway. Check edits with `cmr-gateway check`; a running gateway reloads by itself.
# Relative paths start at this file's folder.

keys_dir = "keys"    # secret: back it up, and give every replica the same copy
state_dir = "state"  # what the gateway learns and remembers
access_file = "access.toml"  # what `revoke` and `admit` write: back it up, and copy it to every replica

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

pub fn link(name: &str, invitation: &str) -> String {
    format!("\n[links.{}]\ninvitation = {}\n", Key::new(name), toml_edit::Value::from(invitation))
}

/// A controller's table, and those of its spaces.
pub struct Table<'a> {
    pub name: &'a str,
    pub uuid: ControllerUuid,
    pub addresses: &'a [HostPort],
    pub subnets: &'a [IpNet],
    pub ca_cert: &'a CaCert,
    pub proxy: Option<&'a HttpProxy>,
    pub advertise: &'a [HostPort],
    pub listen: Option<SocketAddr>,
    pub link: Option<&'a str>,
    pub spaces: &'a [ReservedSpace],
}

impl Table<'_> {
    /// The CA is inline, so that the file is all that a replica or a ConfigMap needs.
    pub fn render(&self) -> String {
        let uuid = self.uuid;
        let listen = self.listen.map(|listen| format!("listen = \"{listen}\"\n")).unwrap_or_default();
        let links = self.link.map(|link| format!("links = {}\n", list([link]))).unwrap_or_default();
        let proxy =
            self.proxy.map(|proxy| format!("proxy = \"{}\"\n", proxy.url().expose())).unwrap_or_default();
        let subnets = match self.subnets {
            [] => String::new(),
            subnets => {
                format!("subnets = {}  # where it also dials the controller's other nodes\n", list(subnets))
            }
        };
        let (name, addresses, advertise) = (
            Key::new(self.name),
            list(self.addresses.iter().map(HostPort::text_for_lookup)),
            list(self.advertise),
        );
        let ca_cert = match self.ca_cert {
            CaCert::Pinned { pem, .. } => format!("\"\"\"\n{pem}\"\"\""),
            CaCert::System => "\"system\"".into(),
        };
        let mut text = format!(
            r#"
[controllers.{name}]
uuid = "{uuid}"
addresses = {addresses}  # where the gateway dials the controller
{proxy}{subnets}advertise = {advertise}  # where consumers dial the gateway; they store this
{listen}{links}# user_logins = true  # lets `juju consume` and Terraform work through the gateway
ca_cert = {ca_cert}
"#
        );
        for space in self.spaces {
            let (key, settings, cidrs) =
                (Key::new(&space.name), space.settings.join(" and "), list(&space.cidrs.0));
            let usage = if space.allowed { "allow" } else { "never" };
            text += &format!(
                "\n[controllers.{name}.spaces.{key}]  # {settings}\ncidrs = {cidrs}\nuse = \"{usage}\"\n"
            );
        }
        text
    }
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> toml_edit::Array {
    items.into_iter().map(|item| item.to_string()).collect()
}
