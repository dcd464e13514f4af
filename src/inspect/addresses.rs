//! Puts the gateway's addresses and CA wherever a controller gives its own.

use super::{Advertised, Rules};
use crate::juju::address::Server;
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::{ControllerUuid, envelope};
use crate::net::{Host, HostPort};
use crate::telemetry::{Reason, Refusal};

/// Whoever dials another `Host` may mean another controller, and would store this one's addresses for it.
pub(super) fn check_host(host: &HostPort, rules: &Rules) -> Result<(), Refusal> {
    if rules.controller.public_addresses().any(|address| address == host) {
        return Ok(());
    }
    let detail = format!(
        "{host} is not in this controller's advertise or aliases, so no addresses are given out under it"
    );
    Err(Refusal::new(Reason::UnadvertisedHost, detail))
}

pub(super) fn rewrite_login(result: &mut Object<'_>, addresses: &[HostPort]) -> Result<(), JsonError> {
    if result.field("servers")?.is_some() || !result.text("controller-tag")?.is_empty() {
        result.set_field("servers", servers(addresses))?;
    }
    if result.field("public-dns-name")?.is_some() {
        match addresses.iter().find(|address| matches!(address.host, Host::Name(_))) {
            Some(named) => result.set_field("public-dns-name", Json::of(&named.host.to_string()))?,
            None => result.remove_field("public-dns-name"),
        }
    }
    Ok(())
}

/// A consumer that follows a redirect stores its target, and would leave the gateway for good.
/// Returns that target, if the reply is a redirect.
pub(super) fn rewrite_redirect(
    reply: &mut Object<'_>,
    rules: &Rules,
) -> Result<Option<ControllerUuid>, Refusal> {
    let is_redirect = reply.text("error-code")? == envelope::REDIRECT;
    let mut absent = Object::default();
    let info = reply.fields("error-info")?.unwrap_or(&mut absent);
    if !is_redirect && info.field("servers")?.is_none() && info.field("ca-cert")?.is_none() {
        return Ok(None);
    }
    let target = ControllerUuid::from_tag(&info.text("controller-tag")?);
    let Some(controller) = target.and_then(|uuid| rules.shared.controllers.get(&uuid)) else {
        let target = target.map_or_else(|| "a controller".to_owned(), |uuid| format!("controller {uuid}"));
        let detail =
            format!("the model has moved to {target}, which the gateway's operator has yet to configure");
        return Err(Refusal::new(Reason::UnknownRedirect, detail));
    };
    let advertised = Advertised::of(controller, &rules.shared.keys);
    info.set_field("servers", servers(&advertised.addresses))?;
    info.set_field("ca-cert", Json::of(&advertised.ca_pem))?;
    Ok(target)
}

/// One node for each address.
fn servers(addresses: &[HostPort]) -> Json<'static> {
    Json::of(&addresses.iter().map(|address| [Server::from(address)]).collect::<Vec<_>>())
}
