//! A fresh look at an import or an export, stage by stage, for `doctor`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::timeout;

use super::Policy;
use super::importer::{Import, self_test};
use super::machine::Setup;
use super::probe::{Outcome, Probe, Reply};
use super::status::SetupStatus;
use crate::config;
use crate::dial::{Check, CheckStage, Fault, Resolver};
use crate::keys::tls::TlsError;
use crate::link::{self, Roles};
use crate::net::HostPort;

const TIMEOUT: Duration = Duration::from_secs(10);

/// With no `target`, the stages that need one are left out. An importer in a pod has no `setup` to check.
pub async fn diagnose_import(
    setup: Option<&Setup>,
    import: &config::Import,
    target: Option<&HostPort>,
    resolver: &Resolver,
) -> Result<Vec<Check>, TlsError> {
    let (mut checks, mut is_linked) = (Vec::new(), false);
    for hello in link::diagnose(import.link.clone(), resolver, Roles::TUNNEL).await? {
        is_linked |= hello.has_passed();
        let was_answered = hello.has_passed() || hello.fault == Some(Fault::Refused);
        checks.extend(
            was_answered
                .then(|| Check { address: hello.address, ..Check::new(CheckStage::Link, &hello.subject) }),
        );
        checks
            .push(Check { stage: if was_answered { CheckStage::Token } else { CheckStage::Link }, ..hello });
    }
    let mut remote = Vec::new();
    if let Some(target) = target.filter(|_| is_linked) {
        let tls = link::client_config(&import.link.invitation.ca_pem)?;
        let links = Import::start(import.link.clone(), tls, resolver, &Default::default());
        let reply = timeout(2 * TIMEOUT, links.probe(&Probe::Connect(target.clone()), TIMEOUT)).await;
        remote = exporters_checks(
            target,
            reply.unwrap_or_else(|_| Reply::new(Outcome::Unknown, "the exporter did not answer")),
        );
    }
    let Some(setup) = setup else { return Ok([checks, remote].concat()) };
    let at_target = remote.pop_if(|check| check.stage == CheckStage::Target);
    checks.append(&mut remote);

    let mut address = target.and_then(|target| Some(SocketAddr::new(target.host.ip()?, target.port)));
    let named =
        target.filter(|_| at_target.is_some()).and_then(|target| Some((target.host.name()?, target.port)));
    if let Some(((name, port), server)) = named.zip(setup.importer.own_dns()) {
        let (check, given) = ask_importer(name, server).await;
        address = given.map(|ip| (ip, port).into());
        checks.push(check);
    }
    checks.extend(check_setup(setup, import, address).await);
    checks.extend(at_target);
    Ok(checks)
}

pub async fn diagnose_export(policy: &Policy, target: &HostPort) -> Vec<Check> {
    if let Some(catalog) = &policy.catalog {
        let _ = timeout(TIMEOUT, catalog.snapshots.clone().wait_for(|snapshot| snapshot.is_settled)).await;
    }
    exporters_checks(target, policy.answer(&Probe::Connect(target.clone())).await)
}

/// The stages on the exporter, up to the one that failed.
fn exporters_checks(target: &HostPort, reply: Reply) -> Vec<Check> {
    let mut checks = vec![
        Check::new(CheckStage::Export, target),
        Check::new(CheckStage::Dns, format!("{} at the exporter", target.host)),
        Check::new(CheckStage::Target, target),
    ];
    let (failed, fault, remedy) = match reply.outcome {
        Outcome::Found => return checks,
        Outcome::NotExported => (0, Fault::Refused, "Add the host and port to the export, on the exporter."),
        Outcome::NoSuchName => (
            1,
            Fault::Unresolved,
            "Check the name, and on the exporter its `search` and `servers` under [dns].",
        ),
        Outcome::Unknown => (1, Fault::Unresolved, "Check the exporter's DNS servers, and see its log."),
        Outcome::Unreachable => (
            2,
            Fault::Unreachable,
            "Check that the workload listens there, and that its firewall admits the exporter.",
        ),
    };
    let failed = checks.drain(failed..).next();
    checks.extend(failed.map(|check| check.failed(fault, reply.detail).with_remedy(remedy)));
    checks
}

/// Asks the running importer, as a unit's DNS server would.
async fn ask_importer(name: &str, server: SocketAddr) -> (Check, Option<IpAddr>) {
    let check = Check::new(CheckStage::Dns, format!("{name} at {server}"));
    match Resolver::new(&[server]).lookup(&format!("{name}.")).await {
        Ok(ips) => (check, ips.first().copied()),
        Err(error) => {
            let remedy = format!(
                "Check that the gateway runs, and see `cmr-gateway status`. It answers this check only if {} is in importer.allow_from.",
                server.ip()
            );
            (check.failed(Fault::Unresolved, error).with_remedy(remedy), None)
        }
    }
}

/// The rule, at `address` if there is one. Then this machine's own DNS, if the importer is there for it.
async fn check_setup(setup: &Setup, import: &config::Import, address: Option<SocketAddr>) -> Vec<Check> {
    let remedy = format!("Start the gateway. If it runs, {}.", SetupStatus::REMEDY);
    let check =
        Check::new(CheckStage::Redirect, address.map_or("this machine".into(), |it| it.ip().to_string()));
    if let Some(mistake) = setup.mistakes.iter().find(|mistake| mistake.import == import.link.name) {
        return vec![check.failed(Fault::Refused, &mistake.error.message).with_remedy(&mistake.error.remedy)];
    }
    let outcome = match address {
        Some(address) => self_test::test_target(address, &setup.importer).await,
        None => self_test::test_rule(setup).await,
    };
    if let Err(error) = outcome {
        return vec![check.failed(Fault::Unreachable, error).with_remedy(remedy)];
    }
    if !setup.importer.is_local() || setup.names.is_empty() {
        return vec![check];
    }
    let dns = Check::new(CheckStage::Dns, "this machine's resolver");
    match self_test::test_dns(setup, &Resolver::new(&[])).await {
        Ok(()) => vec![check, dns],
        Err(error) => vec![check, dns.failed(Fault::Unresolved, error).with_remedy(remedy)],
    }
}
