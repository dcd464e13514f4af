//! The Services that Juju makes for an application on Kubernetes.

use crate::net::Host;

/// The only port of an application's Service until its charm opens another. Nothing serves it.
pub const PLACEHOLDER_PORT: u16 = 65535;

/// For the name of an application's Service, that of the headless one which lists its pods.
pub fn headless_sibling(host: &Host) -> Option<Host> {
    let Host::Name(name) = host else { return None };
    let (application, rest) = name.split_once('.')?;
    let is_service = rest.split('.').nth(1) == Some("svc") && !application.ends_with("-endpoints");
    Host::parse(&format!("{application}-endpoints.{rest}")).ok().filter(|_| is_service)
}

/// Whether this is `<pod>.<app>-endpoints` or `<app>-endpoints`, which resolve only in their own namespace.
pub fn is_short_name(name: &str) -> bool {
    name.ends_with("-endpoints") && name.matches('.').count() <= 1
}

/// Whether this is `<app>-<number>.<app>-endpoints`, with or without more labels.
pub fn is_pod_name(name: &str) -> bool {
    let mut labels = name.split('.');
    let pod = labels.next().and_then(|pod| pod.rsplit_once('-'));
    let application = labels.next().and_then(|service| service.strip_suffix("-endpoints"));
    pod.is_some_and(|(prefix, number)| Some(prefix) == application && number.parse::<u32>().is_ok())
}

/// The pattern for a name and those that may join it: its model's, or its application's for a short name.
pub fn wildcard(name: &str) -> Option<String> {
    let labels: Vec<_> = name.split('.').collect();
    let first = match labels.iter().position(|label| *label == "svc") {
        Some(svc) if svc >= 2 => svc - 1,
        _ if is_pod_name(name) => 1,
        _ => return None,
    };
    Some(format!("*.{}", labels[first..].join(".")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_spans_one_model_or_application() {
        for (name, pattern) in [
            ("pg-0.pg-endpoints.db.svc.cluster.local", Some("*.db.svc.cluster.local")),
            ("pg.db.svc", Some("*.db.svc")),
            ("kafka-0.kafka-endpoints", Some("*.kafka-endpoints")),
            ("api.svc.example.com", None),
            ("juju-3f9a1c-0.lxd", None),
        ] {
            assert_eq!(wildcard(name).as_deref(), pattern);
        }
    }

    #[test]
    fn only_a_services_name_has_a_sibling() {
        let sibling = |name| headless_sibling(&Host::parse(name).unwrap()).map(|host| host.to_string());
        assert_eq!(sibling("pg.db.svc.cluster.local").unwrap(), "pg-endpoints.db.svc.cluster.local");
        assert_eq!(sibling("pg.db.svc").unwrap(), "pg-endpoints.db.svc");
        for other in ["pg-endpoints.db.svc", "pg-0.pg-endpoints.db.svc", "pg.example.com", "10.1.0.5"] {
            assert_eq!(sibling(other), None, "{other}");
        }
    }
}
