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

#[cfg(test)]
mod tests {
    use super::*;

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
