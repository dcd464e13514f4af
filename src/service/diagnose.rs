//! A fresh look at a service's targets, for `doctor`. It dials only what the configuration names.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;

use super::pool::why_refused;
use crate::config;
use crate::dial::{self, Check, CheckStage, Failure, Fault, LookupError, Resolver};
use crate::juju::kubernetes::{PLACEHOLDER_PORT, headless_sibling};
use crate::net::{Host, HostPort};

/// One check for each IP of a configured target, and for each name that has none.
pub async fn diagnose(service: &config::Service, health: config::Health, resolver: &Resolver) -> Vec<Check> {
    let probes = join_all(service.targets.iter().map(|target| probe(target, health.timeout, resolver))).await;
    judge(&probes)
}

/// What was learned of one configured target.
struct Probe {
    configured: HostPort,
    dials: Result<Vec<(SocketAddr, Dial)>, LookupError>,
    /// For the name of an application's Service: its headless sibling, and the pods that this lists.
    pods: Option<(Host, Vec<IpAddr>)>,
}

enum Dial {
    Answered,
    Forbidden(String),
    Failed(Failure),
}

async fn probe(target: &HostPort, timeout: Duration, resolver: &Resolver) -> Probe {
    let dial = async |ip: IpAddr| {
        let address = SocketAddr::new(ip, target.port);
        let outcome = match why_refused(ip) {
            Some(why) => Dial::Forbidden(why),
            None => dial::tcp(address, timeout).await.map_or_else(Dial::Failed, |_| Dial::Answered),
        };
        (address, outcome)
    };
    let dials = match resolver.lookup_host(&target.host).await {
        Ok(ips) => Ok(join_all(ips.into_iter().map(dial)).await),
        Err(error) => Err(error),
    };
    let mut pods = None;
    if let Some(sibling) = headless_sibling(&target.host) {
        pods = match resolver.lookup_host(&sibling).await {
            Ok(ips) => Some((sibling, ips)),
            Err(LookupError::NoSuchName) => Some((sibling, Vec::new())),
            Err(LookupError::Outage(_)) => None,
        };
    }
    Probe { configured: target.clone(), dials, pods }
}

fn judge(probes: &[Probe]) -> Vec<Check> {
    let mut rows = Vec::new();
    for probe in probes {
        let check = |address| Check { address, ..Check::new(CheckStage::Target, &probe.configured) };
        match &probe.dials {
            Err(error) => rows.push(unresolved(check(None), &probe.configured.host, error)),
            Ok(dials) => rows.extend(dials.iter().map(|(address, dial)| {
                match dial {
                    Dial::Answered => check(Some(*address)),
                    Dial::Forbidden(why) => check(Some(*address))
                        .failed(Fault::Refused, why)
                        .with_remedy("give the workload's own name or address"),
                    Dial::Failed(error) => explain(check(Some(*address)), probe, error, probes),
                }
            })),
        }
    }
    rows
}

fn unresolved(check: Check, host: &Host, error: &LookupError) -> Check {
    let remedy = match error {
        LookupError::NoSuchName if host.is_cluster_internal() => {
            "check that the application has pods, and that the gateway uses the cluster's DNS ([dns] servers)"
        }
        _ => "check the name, and the DNS servers that the gateway uses ([dns] servers)",
    };
    check.failed(Fault::Unresolved, error).with_remedy(remedy)
}

fn explain(check: Check, probe: &Probe, failure: &Failure, all: &[Probe]) -> Check {
    let fault =
        |fault, detail: String, remedy: String| check.clone().failed(fault, detail).with_remedy(remedy);
    let (error, port) = (&failure.detail, probe.configured.port);
    let down = |detail: String| {
        fault(
            Fault::ApplicationDown,
            detail,
            format!("check with `juju status` that it runs, and on port {port}"),
        )
    };
    let any_pods = "APP-endpoints.MODEL.svc.cluster.local";
    if port == PLACEHOLDER_PORT {
        let pods = probe.pods.as_ref().map_or(any_pods.to_owned(), |(name, _)| name.to_string());
        return fault(
            Fault::PlaceholderPort,
            format!("{error}: {port} is Juju's placeholder port, which nothing serves"),
            format!(r#"name the pods and their real port: targets = ["{pods}:PORT"]"#),
        );
    }
    match &probe.pods {
        Some((sibling, pods)) if pods.is_empty() => {
            down(format!("{error}, and {sibling} lists no pods: the application is down"))
        }
        Some((sibling, pods)) => {
            // The pods count only as far as the operator has made them targets too.
            let mut dialled = all.iter().flat_map(|other| other.dials.iter().flatten());
            let is_pod = |address: &SocketAddr| address.port() == port && pods.contains(&address.ip());
            let (likelihood, caveat) = if dialled
                .clone()
                .any(|(to, dial)| is_pod(to) && matches!(dial, Dial::Answered))
            {
                ("the pods answer, so the Service has", "")
            } else if dialled.any(|(to, _)| is_pod(to)) {
                return down(format!("{error}, and the pods do not answer either: the application is down"));
            } else {
                (
                    "the application has pods, so the Service probably has",
                    "; if they fail too, the application is down",
                )
            };
            fault(
                Fault::PlaceholderPort,
                format!("{error}, but {likelihood} only Juju's placeholder port {PLACEHOLDER_PORT}"),
                format!(r#"name the pods instead: targets = ["{sibling}:{port}"]{caveat}"#),
            )
        }
        None if failure.cause == dial::Cause::Refused => {
            down(format!("{error}: the host is up, but the application does not listen"))
        }
        None => fault(
            Fault::Unreachable,
            error.to_string(),
            format!(
                "check the route and firewalls. A Kubernetes ClusterIP is silent like this when its Service has \
                 only Juju's placeholder port {PLACEHOLDER_PORT}; then name the pods instead: \
                 targets = [\"{any_pods}:{port}\"]"
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    const POD: &str = "10.1.0.5";

    fn probed(target: &str, ip: &str, failure: Option<ErrorKind>, pods: &[&str]) -> Probe {
        let configured = HostPort::parse(target, None).unwrap();
        let dial = failure
            .map_or(Dial::Answered, |kind| Dial::Failed(Failure::of_io(dial::Stage::Tcp, &kind.into())));
        Probe {
            dials: Ok(vec![(SocketAddr::new(ip.parse().unwrap(), configured.port), dial)]),
            pods: headless_sibling(&configured.host)
                .map(|name| (name, pods.iter().map(|ip| ip.parse().unwrap()).collect())),
            configured,
        }
    }

    #[test]
    fn a_placeholder_port_is_told_from_a_dead_application() {
        use ErrorKind::{ConnectionRefused, TimedOut};
        let cluster_ip = |pods| probed("pg.db.svc:5432", "10.152.183.12", Some(TimedOut), pods);
        let pod = |failure| probed("pg-endpoints.db.svc:5432", POD, failure, &[]);
        let by_ip = |target, failure| probed(target, "10.152.183.12", Some(failure), &[]);
        for (probes, cause, words) in [
            (
                vec![cluster_ip(&[POD])],
                Fault::PlaceholderPort,
                r#"targets = ["pg-endpoints.db.svc:5432"]; if"#,
            ),
            (vec![cluster_ip(&[POD]), pod(None)], Fault::PlaceholderPort, "the pods answer"),
            (vec![cluster_ip(&[POD]), pod(Some(ConnectionRefused))], Fault::ApplicationDown, "either"),
            (vec![cluster_ip(&[])], Fault::ApplicationDown, "lists no pods"),
            (vec![pod(Some(ConnectionRefused))], Fault::ApplicationDown, "does not listen"),
            (vec![by_ip("10.152.183.12:65535", ConnectionRefused)], Fault::PlaceholderPort, "real port"),
            (vec![by_ip("10.152.183.12:5432", TimedOut)], Fault::Unreachable, "ClusterIP"),
        ] {
            let check = judge(&probes).remove(0);
            assert_eq!(check.fault, Some(cause), "{check:?}");
            assert!(
                format!("{} {}", check.detail.unwrap(), check.remedy.unwrap()).contains(words),
                "{words}"
            );
        }
        assert_eq!(judge(&[pod(None)])[0].fault, None);
    }
}
