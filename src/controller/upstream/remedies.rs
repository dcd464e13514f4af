//! What a failure to reach a controller means for a consumer, and for the operator.

use super::policy::AddressOrigin;
use crate::dial::{Cause, Failure, Stage};

/// The body of a controller's HTTP 503 while its API server stops.
const SHUTTING_DOWN: &str = "apiserver shutdown in progress";

/// For a consumer: fixed text, so that it cannot name an address.
pub fn summary(failure: &Failure) -> &'static str {
    match (failure.stage, failure.cause) {
        (Stage::Dns, _) => "its name does not resolve",
        (Stage::Proxy, Cause::BeyondProxy) => "the HTTP proxy cannot reach it",
        (Stage::Proxy, Cause::Refused | Cause::Credentials) => "the HTTP proxy refused the tunnel",
        (Stage::Proxy, _) => "the HTTP proxy does not answer",
        (Stage::Tcp, Cause::Refused) => "it refuses connections",
        (Stage::Tcp, _) => "there is no route to it",
        (Stage::Tls, cause) if cause.is_certificate() => "its certificate is not trusted",
        (Stage::Tls, _) => "the TLS handshake with it failed",
        (Stage::Identity, _) => "another controller answers in its place",
        (Stage::Upgrade | Stage::Login | Stage::Ping, _) => "it did not accept the request",
    }
}

/// The operator did not write a learned address, and can neither correct nor remove it.
pub fn remedy(failure: &Failure, origin: AddressOrigin) -> &'static str {
    let is_learned = origin == AddressOrigin::Learned;
    match (failure.stage, failure.cause) {
        (Stage::Dns, _) if is_learned => "If the gateway should use it, check `servers` under [dns].",
        (Stage::Identity, _) | (Stage::Tls, Cause::Untrusted) if is_learned => {
            "From here, this address seems to lead to another server. Put it in a space with use = \"never\"."
        }
        (Stage::Tcp, Cause::Refused) if is_learned => {
            "Nothing listens there. Check that this node is running."
        }
        (_, Cause::Unavailable) if failure.detail.contains(SHUTTING_DOWN) => {
            "The controller is restarting. If that lasts, read its log on that machine."
        }
        (_, Cause::Unavailable) => {
            "The controller is restarting, or a load balancer before it has no node that works."
        }
        (Stage::Proxy, Cause::BeyondProxy) => {
            "Check that the controller is up and that the proxy can reach it."
        }
        (Stage::Dns | Stage::Proxy, _) => failure.remedy(),
        (Stage::Tcp, Cause::Refused) => {
            "Nothing listens there. Check the port, and that the controller is running."
        }
        (Stage::Tcp, Cause::Timeout) => {
            "Packets are dropped. Open the port in the firewall or security group, or set `proxy`. \
                 If the network is not meant for clients, put it in a space with use = \"never\"."
        }
        (Stage::Tcp, _) => {
            "Give this machine a route there, or put the network in a space with use = \"never\"."
        }
        (Stage::Tls, Cause::Untrusted) => {
            "Set `ca_cert` to this controller's CA (`juju show-controller`), or remove the address if it is \
                 another server's."
        }
        (Stage::Tls, Cause::WrongName) => {
            "The certificate must name juju-apiserver, or with ca_cert = \"system\" the host that is dialled. \
                 Look for a load balancer that ends TLS."
        }
        (Stage::Tls, Cause::OutOfDate) => {
            "Check this machine's clock, then renew the controller's certificate."
        }
        (Stage::Tls, Cause::Timeout) => {
            "The port opens but says nothing. Look for a hung controller, a load balancer with no backend, \
                 or an MTU that is too large for the path."
        }
        (Stage::Tls, Cause::Other) => {
            "The connection broke. The controller may be restarting; if that lasts, check that this is its API port, \
                 and look for a load balancer with no backend."
        }
        (Stage::Tls, Cause::RejectedByPeer) => {
            "Something there wants a client certificate, which no controller does. Have it pass TCP through."
        }
        (Stage::Upgrade, Cause::Timeout) => {
            "The controller is starting, or is slow. If that lasts, check its load, or raise `timeout` under [health]."
        }
        (Stage::Tls | Stage::Upgrade, _) => {
            "Check that this is the controller's API port, and that anything in between passes TCP through."
        }
        (Stage::Identity, _) => "Remove the address, or correct `uuid` (`juju show-controller`).",
        (Stage::Login | Stage::Ping, Cause::Timeout) => {
            "The controller is slow. Check its load and its database, or raise `timeout` under [health]."
        }
        (Stage::Login | Stage::Ping, _) => {
            "The controller is not serving. Wait for an upgrade to end, or read `juju debug-log -m controller`."
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::controller::upstream::probe::stage;
    use crate::juju::client::ClientError;

    #[tokio::test]
    async fn only_an_answer_that_no_controller_gives_casts_doubt_on_the_port() {
        let refused = |status, body: &str| ClientError::UpgradeRefused { status, body: body.into() };
        for (error, expected) in [
            (refused(503, SHUTTING_DOWN), "The controller is restarting. "),
            (refused(502, "Bad Gateway"), "a load balancer"),
            (ClientError::Closed, "restarting"),
            (refused(404, ""), "API port"),
        ] {
            let failure = stage::<()>(Duration::MAX, Stage::Upgrade, async { Err(error) }).await.unwrap_err();
            assert!(remedy(&failure, AddressOrigin::Configured).contains(expected), "{failure}");
        }
    }
}
