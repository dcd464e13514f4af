//! The parts of Kubernetes' objects that tunnels read and write, and the names that they stand for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::clock::unix_seconds;
use crate::net::HostSet;

/// On all that an importer makes. The value is its namespace and name.
pub const OWNER_LABEL: &str = "cmr-gateway/imported-by";
/// On an importer's pods. The value is its name.
pub const POD_LABEL: &str = "cmr-gateway/importer";
const HOST_ANNOTATION: &str = "cmr-gateway/host";
const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// The `clusterIP` of a headless Service.
pub const HEADLESS: &str = "None";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ConfigMap,
    Service,
    Endpoints,
    EndpointSlice,
    Pod,
}

impl Kind {
    /// What gives a name its DNS records. Older DNS servers read Endpoints, and newer ones EndpointSlices.
    pub const OF_A_NAME: [Self; 3] = [Self::Service, Self::Endpoints, Self::EndpointSlice];

    pub fn group(self) -> &'static str {
        if self == Self::EndpointSlice { "discovery.k8s.io" } else { "" }
    }

    pub fn api_version(self) -> &'static str {
        if self == Self::EndpointSlice { "discovery.k8s.io/v1" } else { "v1" }
    }

    pub fn resource(self) -> &'static str {
        match self {
            Self::ConfigMap => "configmaps",
            Self::Service => "services",
            Self::Endpoints => "endpoints",
            Self::EndpointSlice => "endpointslices",
            Self::Pod => "pods",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}/{}", self.kind, self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub version: String,
    /// The value of [`OWNER_LABEL`].
    pub owner: Option<String>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Data(BTreeMap<String, String>),
    Service(Service),
    Addresses(Addresses),
    Pod(Pod),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    /// The imported host that it leads to.
    pub host: Option<String>,
    /// Its `type`, unless that is `ClusterIP`.
    pub special_type: Option<String>,
    pub cluster_ip: Option<String>,
    pub external_ips: Vec<IpAddr>,
    pub selector: BTreeMap<String, String>,
    /// Each TCP port's target port, which is 0 if it goes by a name.
    pub ports: BTreeMap<u16, u16>,
}

impl Service {
    pub fn ip(&self) -> Option<IpAddr> {
        self.cluster_ip.as_ref()?.parse().ok()
    }

    pub fn is_headless(&self) -> bool {
        self.cluster_ip.as_deref() == Some(HEADLESS)
    }
}

/// Of Endpoints or an EndpointSlice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addresses {
    pub service: String,
    /// Each with its pod's host name.
    pub ready: BTreeSet<(IpAddr, Option<String>)>,
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pod {
    pub created: u64,
    pub is_ready: bool,
    pub is_terminating: bool,
    pub has_ended: bool,
}

fn field<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn tcp_ports(ports: &Value) -> impl Iterator<Item = (u16, u16)> {
    let tcp = items(ports).filter(|port| port["protocol"].as_str().is_none_or(|protocol| protocol == "TCP"));
    tcp.map(|port| (field(&port["port"]), field(&port["targetPort"])))
}

impl Object {
    pub fn parse(kind: Kind, json: &Value) -> (Key, Self) {
        let (metadata, spec, status) = (&json["metadata"], &json["spec"], &json["status"]);
        let key = Key { kind, namespace: field(&metadata["namespace"]), name: field(&metadata["name"]) };
        let address = |ip: &Value, of: &Value| Some((field::<Option<_>>(ip)?, field(&of["hostname"])));
        let body = match kind {
            Kind::ConfigMap => Body::Data(field(&json["data"])),
            Kind::Service => Body::Service(Service {
                host: field(&metadata["annotations"][HOST_ANNOTATION]),
                special_type: spec["type"].as_str().filter(|name| *name != "ClusterIP").map(str::to_owned),
                cluster_ip: field(&spec["clusterIP"]),
                external_ips: field(&spec["externalIPs"]),
                selector: field(&spec["selector"]),
                ports: tcp_ports(&spec["ports"]).collect(),
            }),
            Kind::Endpoints => Body::Addresses(Addresses {
                service: key.name.clone(),
                ready: items(&json["subsets"])
                    .flat_map(|subset| items(&subset["addresses"]))
                    .filter_map(|entry| address(&entry["ip"], entry))
                    .collect(),
                ports: items(&json["subsets"])
                    .flat_map(|subset| tcp_ports(&subset["ports"]).map(|(port, _)| port))
                    .collect(),
            }),
            Kind::EndpointSlice => Body::Addresses(Addresses {
                service: field(&metadata["labels"][SERVICE_LABEL]),
                ready: items(&json["endpoints"])
                    .filter(|entry| entry["conditions"]["ready"] != false)
                    .flat_map(|entry| items(&entry["addresses"]).filter_map(move |ip| address(ip, entry)))
                    .collect(),
                ports: tcp_ports(&json["ports"]).map(|(port, _)| port).collect(),
            }),
            Kind::Pod => Body::Pod(Pod {
                created: humantime::parse_rfc3339(&field::<String>(&metadata["creationTimestamp"]))
                    .map_or(0, unix_seconds),
                is_ready: items(&status["conditions"])
                    .any(|it| it["type"] == "Ready" && it["status"] == "True"),
                is_terminating: !metadata["deletionTimestamp"].is_null(),
                has_ended: status["phase"] == "Succeeded" || status["phase"] == "Failed",
            }),
        };
        let (version, owner) = (field(&metadata["resourceVersion"]), field(&metadata["labels"][OWNER_LABEL]));
        (key, Self { version, owner, body })
    }

    pub fn service(&self) -> Option<&Service> {
        if let Body::Service(service) = &self.body { Some(service) } else { None }
    }
}

impl Body {
    /// With a `version`, the API server takes it only in place of that version.
    pub fn render(&self, key: &Key, owner: &str, version: Option<&str>) -> Value {
        let mut json = json!({
            "apiVersion": key.kind.api_version(),
            "kind": format!("{:?}", key.kind),
            "metadata": {
                "namespace": key.namespace, "name": key.name, "resourceVersion": version,
                "labels": {OWNER_LABEL: owner},
            },
        });
        let port = |port: &u16| json!({"name": format!("tcp-{port}"), "port": port});
        match self {
            Self::Data(data) => json["data"] = json!(data),
            Self::Service(Service { host, special_type, cluster_ip, external_ips, selector, ports }) => {
                if let Some(host) = host {
                    json["metadata"]["annotations"][HOST_ANNOTATION] = json!(host);
                }
                let ports = Vec::from_iter(ports.iter().map(|(number, target)| {
                    let mut port = port(number);
                    port["targetPort"] = json!(target);
                    port
                }));
                json["spec"] = json!({
                    "type": special_type, "clusterIP": cluster_ip, "externalIPs": external_ips,
                    "selector": (!selector.is_empty()).then_some(selector), "ports": ports,
                });
            }
            Self::Addresses(Addresses { service, ready, ports }) => {
                let (ports, labels) =
                    (Vec::from_iter(ports.iter().map(port)), &mut json["metadata"]["labels"]);
                labels["service.kubernetes.io/headless"] = json!("");
                if key.kind == Kind::Endpoints {
                    labels["endpointslice.kubernetes.io/skip-mirror"] = json!("true");
                    let addresses = ready.iter().map(|(ip, name)| json!({"ip": ip, "hostname": name}));
                    json["subsets"] = json!([{"addresses": Vec::from_iter(addresses), "ports": ports}]);
                } else {
                    labels[SERVICE_LABEL] = json!(service);
                    labels["endpointslice.kubernetes.io/managed-by"] = json!("cmr-gateway");
                    let is_v6 = ready.iter().any(|(ip, _)| ip.is_ipv6());
                    json["addressType"] = json!(if is_v6 { "IPv6" } else { "IPv4" });
                    json["endpoints"] = Value::from_iter(ready.iter().map(
                        |(ip, name)| json!({"addresses": [ip], "hostname": name, "conditions": {"ready": true}}),
                    ));
                    json["ports"] = json!(ports);
                }
            }
            Self::Pod(_) => {}
        }
        json
    }
}

/// A name in a cluster's DNS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClusterName<'a> {
    pub pod: Option<&'a str>,
    pub service: &'a str,
    pub namespace: &'a str,
}

impl<'a> ClusterName<'a> {
    /// `None` for a name that no Service or pod of the cluster can have.
    pub fn parse(name: &'a str, domain: &str) -> Option<Self> {
        let labels = Vec::from_iter(labels_in_cluster(name, domain)?.split('.'));
        let (pod, service, namespace) = match labels[..] {
            [service, namespace] => (None, service, namespace),
            [pod, service, namespace] => (Some(pod), service, namespace),
            _ => return None,
        };
        let is_valid = !name.contains('_') && service.starts_with(|c: char| c.is_ascii_lowercase());
        is_valid.then_some(Self { pod, service, namespace })
    }
}

/// What stands before `.svc.DOMAIN`.
pub fn labels_in_cluster<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    name.strip_suffix(domain)?.strip_suffix(".svc.")
}

/// The one namespace that holds all of `hosts`.
pub fn namespace_of<'a>(hosts: &'a HostSet, domain: &str) -> Option<&'a str> {
    match hosts {
        HostSet::Name(name) => ClusterName::parse(name, domain).map(|name| name.namespace),
        HostSet::Subdomains(zone) => {
            labels_in_cluster(zone, domain)?.rsplit('.').next().filter(|name| !name.contains('_'))
        }
        HostSet::Network(_) => None,
    }
}

/// The objects of one kind in a namespace, or in [`EVERY_NAMESPACE`].
pub type Scope = (Kind, String);
pub const EVERY_NAMESPACE: &str = "";

/// What is known of the cluster.
#[derive(Clone, Debug, Default)]
pub struct View(pub BTreeMap<Scope, Collection>);

#[derive(Clone, Debug, Default)]
pub struct Collection {
    /// `None` until it has been listed. It outlasts an `error`.
    pub objects: Option<BTreeMap<Key, Object>>,
    pub error: Option<ApiError>,
    /// Of the first error since `objects` was listed.
    pub stale_since: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    /// With its remedy.
    pub text: String,
}

impl View {
    pub fn collection(&self, kind: Kind, namespace: &str) -> Option<&Collection> {
        self.0.get(&(kind, namespace.to_owned()))
    }

    /// As they were last seen.
    pub fn listed(&self, kind: Kind, namespace: &str) -> Option<&BTreeMap<Key, Object>> {
        self.collection(kind, namespace)?.objects.as_ref()
    }

    /// Whether they are being followed, so that a change may rest on them.
    pub fn is_current(&self, kind: Kind, namespace: &str) -> bool {
        self.collection(kind, namespace).is_some_and(|it| it.objects.is_some() && it.error.is_none())
    }

    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.listed(key.kind, &key.namespace)?.get(key)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Object)> {
        self.0.iter().filter(move |((of, _), _)| *of == kind).flat_map(|(_, it)| it.objects.iter().flatten())
    }

    /// An API server that does not answer is one problem, however much is watched.
    pub fn problems(&self) -> Vec<String> {
        let errors = self.0.values().filter_map(|it| it.error.as_ref());
        let (answered, unanswered): (Vec<_>, Vec<_>) = errors.partition(|error| error.code.is_some());
        unanswered.into_iter().take(1).chain(answered).map(|error| error.text.clone()).collect()
    }
}
