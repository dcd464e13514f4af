//! What is known of how the charms of an interface use addresses.

/// Interfaces whose charms dial what they publish themselves, never Juju's `ingress-address` or `private-address`.
const OWN_KEYS_ONLY: &[&str] = &[
    "alertmanager_dispatch",
    "grafana_datasource",
    "ingress",
    "ingress_per_unit",
    "kafka_client",
    "keystone",
    "ldap",
    "loki_push_api",
    "mongodb_client",
    "mysql_client",
    "oauth",
    "opensearch_client",
    "pgsql",
    "postgresql_async",
    "postgresql_client",
    "prometheus_remote_write",
    "prometheus_scrape",
    "s3",
    "tracing",
    "vault-kv",
];
/// The data is all that passes between the applications.
const NOBODY_DIALS: &[&str] = &["certificate_transfer", "grafana_dashboard", "tls-certificates"];
/// The requirer dials the provider at one of Juju's keys.
const DIALS_PROVIDER: &[&str] = &["ceph-client", "rabbitmq"];
const IN_BAND: &[&str] = &["ceph-client", "kafka_client", "keystone", "mongodb_client"];

/// The default is an interface of which nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub(super) is_never_dialled: bool,
    /// Nobody dials `ingress-address` or `private-address` of the offering units.
    pub(super) ignores_offerers_keys: bool,
    pub(super) ignores_consumers_keys: bool,
    /// The offered workload's protocol tells its clients which addresses to dial next.
    pub(super) is_in_band: bool,
}

impl Interface {
    /// From the consumer's own endpoint, as it registers it.
    pub fn of(interface: &str, role: &str, endpoint: &str) -> Self {
        let (own_keys_only, dials_provider) =
            (OWN_KEYS_ONLY.contains(&interface), DIALS_PROVIDER.contains(&interface));
        let consumer_provides = role == "provider";
        // Of MySQL's clients only MySQL Router, whose endpoint has this name, asks for the members.
        let is_router = (interface, endpoint) == ("mysql_client", "backend-database");
        Self {
            is_never_dialled: NOBODY_DIALS.contains(&interface),
            ignores_offerers_keys: own_keys_only || dials_provider && consumer_provides,
            ignores_consumers_keys: own_keys_only || dials_provider && !consumer_provides,
            is_in_band: !consumer_provides && (IN_BAND.contains(&interface) || is_router),
        }
    }
}
