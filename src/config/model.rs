//! The validated configuration. Paths are resolved and the files that it names are already read.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net};
use rustls::pki_types::CertificateDer;

use super::{AccessLists, SecretBackend};
use crate::juju::{ControllerUuid, OfferUuid};
use crate::net::{Destinations, Host, HostPort, HttpProxy, Networks};
use crate::secret::Secret;

/// The operator's name for a controller, service, site or link. Safe as a metric label and in a path.
pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub keys_dir: PathBuf,
    pub state_dir: PathBuf,
    pub issued_dir: PathBuf,
    pub access_file: Option<PathBuf>,
    /// What both files listed. What is in force is [`crate::access::Access`].
    pub access: AccessLists,
    pub kubernetes: Option<Kubernetes>,
    pub admin_listen: SocketAddr,
    /// Empty means the system's.
    pub dns_servers: Vec<SocketAddr>,
    pub health: Health,
    pub limits: Limits,
    pub controllers: BTreeMap<Name, Arc<Controller>>,
    pub hub: Option<Arc<Hub>>,
    pub links: BTreeMap<Name, Arc<Link>>,
    pub services: BTreeMap<Name, Arc<Service>>,
    pub exports: BTreeMap<Name, Arc<Export>>,
    /// Present if there is any import.
    pub importer: Option<Arc<Importer>>,
    /// `[importer]` with `mode = "kubernetes"`, in place of `importer`.
    pub service_importer: Option<Arc<ServiceImporter>>,
    /// No two have a host in common.
    pub imports: BTreeMap<Name, Arc<Import>>,
    pub rewrites: Vec<Rewrite>,
    /// Every file that was read, the configuration first: a change to any of them is a reload.
    pub files: Vec<PathBuf>,
    /// What is allowed but probably not meant, ready to print.
    pub warnings: Vec<String>,
}

impl Config {
    /// Of each controller, service and export.
    pub fn entrances(&self) -> impl Iterator<Item = (&Name, &Entrances)> {
        let controllers = self.controllers.iter().map(|(name, controller)| (name, &controller.entrances));
        let services = self.services.iter().map(|(name, service)| (name, &service.entrances));
        controllers.chain(services).chain(self.exports.iter().map(|(name, export)| (name, &export.entrances)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kubernetes {
    pub cluster_domain: String,
    /// The start of the names of the ConfigMaps that hold revocations, admissions and records.
    pub state: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    pub interval: Duration,
    /// For each stage of a check.
    pub timeout: Duration,
}

impl Default for Health {
    fn default() -> Self {
        Self { interval: Duration::from_secs(2), timeout: Duration::from_secs(2) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_message: usize,
    pub max_buffered: usize,
    pub max_connections: usize,
    pub max_connections_per_source: usize,
    pub max_calls_in_flight: usize,
    pub handshake_timeout: Duration,
    pub stranger_max_message: usize,
    pub stranger_timeout: Duration,
    pub max_strangers: usize,
    pub max_strangers_per_source: usize,
    pub drain_timeout: Duration,
    /// The three rates count by source. A whole minute's allowance may come at once.
    pub max_handshakes_per_minute: u32,
    pub max_discharges_per_minute: u32,
    pub max_failed_logins_per_minute: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_message: 32 << 20,
            max_buffered: 512 << 20,
            max_connections: 50_000,
            max_connections_per_source: 10_000,
            max_calls_in_flight: 10_000,
            handshake_timeout: Duration::from_secs(10),
            stranger_max_message: 256 << 10,
            stranger_timeout: Duration::from_secs(60),
            max_strangers: 8_000,
            // Room for 2,000 SAAS at once, beside the address updaters.
            max_strangers_per_source: 2_500,
            drain_timeout: Duration::from_secs(20),
            max_handshakes_per_minute: 60_000,
            max_discharges_per_minute: 30_000,
            max_failed_logins_per_minute: 20,
        }
    }
}

/// Where callers reach a controller, service or export: a socket, links, or both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entrances {
    pub listen: Option<SocketAddr>,
    pub proxy_protocol_from: Networks,
    pub links: BTreeSet<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Controller {
    pub name: Name,
    pub uuid: ControllerUuid,
    pub addresses: Vec<HostPort>,
    pub ca_cert: CaCert,
    pub advertise: Vec<HostPort>,
    pub aliases: Vec<HostPort>,
    /// Controllers that share a `listen` have the same `proxy_protocol_from` and `tls`, and no Host in common.
    pub entrances: Entrances,
    pub auth: Auth,
    pub user_logins: bool,
    /// Whether the gateway renews macaroons, rather than pass every challenge on.
    pub renew: bool,
    /// The Kubernetes and Vault servers from which the gateway fetches secrets' values itself.
    pub secret_backends: Vec<SecretBackend>,
    /// `None` allows all.
    pub allow_offers: Option<BTreeSet<OfferUuid>>,
    /// `None` allows all.
    pub allow_from: Option<Networks>,
    pub proxy: Option<HttpProxy>,
    pub tls: Option<OperatorTls>,
    pub spaces: Vec<Space>,
    /// Juju's subnets, which say what is the same network as one of `addresses`.
    pub subnets: Networks,
}

impl Controller {
    pub fn allows_source(&self, ip: IpAddr) -> bool {
        self.allow_from.as_ref().is_none_or(|networks| networks.contains(ip))
    }

    pub fn allows_offer(&self, offer: OfferUuid) -> bool {
        self.allow_offers.as_ref().is_none_or(|offers| offers.contains(&offer))
    }

    /// Every address that consumers may have stored for this controller.
    pub fn public_addresses(&self) -> impl Iterator<Item = &HostPort> {
        self.advertise.iter().chain(&self.aliases)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CaCert {
    /// The system's roots, and the dialled name is verified.
    System,
    /// These roots alone, and the name `juju-apiserver` is verified.
    Pinned { pem: String, roots: Vec<CertificateDer<'static>> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Auth {
    Enforce,
    Observe,
    Off,
}

/// The PEM text of the three files of a `tls` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperatorTls {
    pub cert: String,
    pub key: Secret,
    pub ca: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Space {
    pub name: Name,
    pub cidrs: Networks,
    pub usage: SpaceUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpaceUse {
    Prefer,
    Allow,
    Never,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hub {
    pub listen: SocketAddr,
    pub advertise: Vec<HostPort>,
    pub proxy_protocol_from: Networks,
    /// For each site, the port of each of its controllers and services.
    pub sites: BTreeMap<Name, BTreeMap<Name, SocketAddr>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub name: Name,
    pub invitation: Invitation,
    pub proxy: Option<HttpProxy>,
}

/// What a site needs to link to a hub, or an importer to an exporter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invitation {
    /// Of the site or export, at the gateway that invites.
    pub name: Name,
    pub addresses: Vec<HostPort>,
    pub ca_pem: String,
    pub token: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// Never also the name of a controller, because a hub's ports name both.
    pub name: Name,
    pub targets: Vec<HostPort>,
    pub advertise: HostPort,
    pub allow_from: Networks,
    pub entrances: Entrances,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// Never also the name of a controller or service.
    pub name: Name,
    pub destinations: Destinations,
    pub search: Vec<String>,
    pub advertise: Vec<HostPort>,
    /// Exports that share a `listen` have the same `proxy_protocol_from`.
    pub entrances: Entrances,
    /// `None` allows all.
    pub allow_from: Option<Networks>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportInvitation {
    pub invitation: Invitation,
    /// As they were when it was written.
    pub destinations: Destinations,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Importer {
    pub listen: SocketAddr,
    /// `None` if it serves this machine alone. Its sockets are then on loopback.
    pub allow_from: Option<Networks>,
    /// Present if any import has names.
    pub dns_listen: Option<SocketAddr>,
    pub pool: Ipv4Net,
}

impl Importer {
    pub fn is_local(&self) -> bool {
        self.allow_from.is_none()
    }

    /// Where this machine reaches the importer's DNS.
    pub fn own_dns(&self) -> Option<SocketAddr> {
        let listen = self.dns_listen?;
        Some(if listen.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listen.port()).into() } else { listen })
    }

    /// Where connections to IPs of this family arrive. `None` if `listen` cannot take them.
    pub fn listen_for(&self, is_ipv4: bool) -> Option<SocketAddr> {
        let loopback = if is_ipv4 { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
        match self.listen {
            listen if listen.is_ipv4() == is_ipv4 || is_ipv4 && listen.ip().is_unspecified() => Some(listen),
            listen => self.is_local().then(|| (loopback, listen.port()).into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceImporter {
    pub allow_from: Networks,
    /// Starts the names of its objects, and is the value of its pods' label.
    pub name: String,
    pub pod_ports: crate::net::PortRange,
    pub cluster_domain: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Import {
    pub link: Arc<Link>,
    /// What is sent to the exporter, which decides what is dialled.
    pub destinations: Destinations,
    /// Whether the ports were chosen here. Otherwise they are the invitation's.
    pub has_own_ports: bool,
    /// Namespaces where `POD.SERVICE` resolves too.
    pub short_names_in: Vec<String>,
    pub external_ips: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewrite {
    pub offer: OfferUuid,
    /// Towards the consumer.
    pub hosts: Option<HostRewrite>,
    /// Towards the offerer.
    pub egress: Vec<Egress>,
    /// The unit settings that `egress` adds to.
    pub egress_keys: Vec<String>,
    pub dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRewrite {
    pub service: Name,
    /// That service's `advertise`.
    pub to: HostPort,
    /// `to`, written once for the million times that one event may need it.
    pub to_text: String,
    /// The ports of that service's targets.
    pub target_ports: BTreeSet<u16>,
    pub keys: BTreeSet<String>,
    pub from: Vec<RewriteSource>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RewriteSource {
    Host(Host),
    /// Only on this port.
    Address(HostPort),
    Network(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Egress {
    Network(IpNet),
    /// The address that the consuming controller connects from.
    Source,
}
