//! Logging in to a controller as a user, for the commands that ask or tell it something.

mod environment;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Usage;
use crate::config::{self, CaCert, Config, Controller};
use crate::controller::upstream::{CheckOnce, Destination};
use crate::dial::Resolver;
use crate::juju::client::{Client, ClientError, Credentials, Facade};
use crate::juju::offer_url::is_user_name;
use crate::juju::store::{Store, StoredController};
use crate::juju::{DEFAULT_PORT, ModelUuid, canonical_user};
use crate::net::{Host, HostPort, Networks, Tls};
use crate::secret::Secret;
use crate::status::table::joined;
use crate::text::printable;

/// An operator's laptop may be much further from the controller than the gateway is.
const STAGE_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// From version 3, a superuser can ask on another's behalf.
pub const APPLICATION_OFFERS: Facade = Facade { name: "ApplicationOffers", versions: &[3, 4, 5, 6] };
pub const CONTROLLER: Facade = Facade { name: "Controller", versions: &[9, 10, 11, 12, 13] };
const MODEL_MANAGER: Facade = Facade { name: "ModelManager", versions: &[9, 10, 11] };

/// A login for where there is no Juju client store.
#[derive(clap::Args)]
pub struct LoginFlags {
    /// Log in as this Juju user, and not as the Juju client does
    #[arg(long, value_name = "USER", requires = "password_file", value_parser = user_name)]
    login: Option<String>,
    /// A file with that user's password on one line, or - for standard input
    #[arg(long, value_name = "FILE", requires = "login")]
    password_file: Option<PathBuf>,
}

pub fn user_name(text: &str) -> Result<String, &'static str> {
    is_user_name(text).then(|| text.to_owned()).ok_or("write a Juju user's name, such as bob or bob@external")
}

/// A controller, and who to be there.
pub struct Account {
    controller: Destination,
    /// The controller with some of its addresses, a CA and perhaps a proxy, or why that cannot be dialled.
    /// They are tried in turn.
    ways: Vec<Result<Destination, String>>,
    working: OnceLock<Destination>,
    credentials: Credentials,
    /// The controller's name in the Juju client store, if that is where the credentials came from.
    stored_as: Option<String>,
    resolver: Resolver,
    state_dir: Option<PathBuf>,
}

impl Account {
    /// For a controller of the configuration, whose CA, proxy and spaces apply. With no proxy there, the
    /// environment's is tried before the gateway's own way.
    pub fn configured(config: &Config, controller: &Controller, flags: &LoginFlags) -> anyhow::Result<Self> {
        let mut controller = Destination::from(controller);
        let (credentials, stored_as) = match (&flags.login, &flags.password_file) {
            (Some(user), Some(file)) => {
                (Credentials::Password { user: user.clone(), password: read_password(file)? }, None)
            }
            _ => {
                let (stored, credentials) = stored_login(&controller)
                    .map_err(|error| anyhow!("{error:#}\nWithout one, pass --login and --password-file."))?;
                // The configured addresses may work only from where the gateway runs.
                controller.addresses.extend(endpoints(&stored));
                (credentials, Some(stored.name))
            }
        };
        let (resolver, state_dir) = (Resolver::new(&config.dns_servers), Some(config.state_dir.clone()));
        let mut ways = by_proxy(&controller);
        if !matches!(&ways[..], [Ok(only)] if only.proxy == controller.proxy) {
            ways.push(Ok(controller.clone()));
        }
        Ok(Self { controller, ways, working: OnceLock::new(), credentials, stored_as, resolver, state_dir })
    }

    /// For a controller that only the Juju client knows, at its addresses unless the operator has `chosen` others.
    pub fn stored(store: &Store, stored: &StoredController, chosen: &[HostPort]) -> anyhow::Result<Self> {
        let addresses = addresses_of(stored, chosen)?;
        let ca_cert = stored.ca_pem.as_deref().map_or(Ok(CaCert::System), CaCert::from_pem);
        let controller = Destination {
            name: stored.name.as_str().into(),
            uuid: stored.uuid,
            addresses,
            ca_cert: ca_cert.with_context(|| format!("the Juju client's ca-cert for {}", stored.name))?,
            proxy: None,
            spaces: Vec::new(),
            subnets: Networks::default(),
        };
        let (credentials, stored_as) = (store.credentials(stored)?, Some(stored.name.clone()));
        let others = if chosen.is_empty() { fallbacks(stored, &controller) } else { Vec::new() };
        let ways = [&controller].into_iter().chain(&others).flat_map(by_proxy).collect();
        let (working, resolver) = (OnceLock::new(), Resolver::new(&[]));
        Ok(Self { controller, ways, working, credentials, stored_as, resolver, state_dir: None })
    }

    pub fn user(&self) -> &str {
        match &self.credentials {
            Credentials::Password { user, .. } | Credentials::Macaroons { user, .. } => user,
            Credentials::Anonymous => "",
        }
    }

    /// After a login, the way by which the controller was reached.
    pub fn destination(&self) -> &Destination {
        self.working.get().unwrap_or(&self.controller)
    }

    /// The IPs that `addresses` have here.
    pub async fn resolve(&self, addresses: &[HostPort]) -> Vec<IpAddr> {
        let answers =
            join_all(addresses.iter().map(|address| self.resolver.lookup_host(&address.host))).await;
        answers.into_iter().flatten().flatten().collect()
    }

    pub async fn log_in(&self) -> anyhow::Result<LoggedIn> {
        self.log_in_at("/api").await
    }

    /// Tries the store's cache of models first, and asks the controller if that is silent or stale.
    pub async fn log_in_to_model(&self, store: &Store, owner: &str, model: &str) -> anyhow::Result<LoggedIn> {
        let wanted = format!("{}/{model}", canonical_user(owner));
        if let Some((_, uuid)) = store.cached_models(&self.controller.name).find(|(name, _)| *name == wanted)
        {
            match self.log_in_to(uuid).await {
                Err(error) if is_missing_model(&error) => {}
                other => return other,
            }
        }
        let models = self.models().await?;
        let Some(&(_, uuid)) = models.iter().find(|(name, _)| *name == wanted) else {
            let seen = printable(&joined(models.iter().take(20).map(|(name, _)| name)));
            bail!("{} sees no model {wanted} on {}, but these: {seen}", self.user(), self.controller.name);
        };
        self.log_in_to(uuid).await
    }

    pub async fn log_in_to(&self, model: ModelUuid) -> anyhow::Result<LoggedIn> {
        self.log_in_at(&format!("/model/{model}/api")).await
    }

    /// The models that the user sees, as `owner/model`.
    pub async fn models(&self) -> anyhow::Result<Vec<(String, ModelUuid)>> {
        let params = json!({"tag": format!("user-{}", self.user())});
        let listed: UserModels = self.log_in().await?.call(MODEL_MANAGER, "ListModels", params).await?;
        let models = listed.user_models.into_iter().flatten().map(|item| item.model);
        Ok(models.map(|model| (format!("{}/{}", model.owner(), model.name), model.uuid)).collect())
    }

    /// As a consuming controller does.
    pub async fn log_in_anonymously(&self, model: ModelUuid) -> anyhow::Result<LoggedIn> {
        let mut client = self.dial(&format!("/model/{model}/api")).await?;
        let login = in_time(client.login(&Credentials::Anonymous)).await?;
        Ok(LoggedIn { client, server_version: login.server_version })
    }

    /// The addresses that the gateway would judge usable.
    pub fn addresses(&self) -> anyhow::Result<CheckOnce<'_>> {
        self.check(self.destination())
    }

    fn check<'a>(&'a self, way: &'a Destination) -> anyhow::Result<CheckOnce<'a>> {
        Ok(CheckOnce::new(way, STAGE_TIMEOUT, &self.resolver, self.state_dir.as_deref())?)
    }

    async fn dial(&self, path: &str) -> anyhow::Result<Client<Tls>> {
        let open = async |way| anyhow::Ok(self.check(way)?.open(path).await?);
        if let Some(way) = self.working.get() {
            return open(way).await;
        }
        let mut failures = Vec::new();
        for way in &self.ways {
            match way {
                Err(why) => failures.push(why.clone()),
                Ok(way) => match open(way).await {
                    Ok(client) => {
                        self.working.get_or_init(|| way.clone());
                        return Ok(client);
                    }
                    Err(error) => failures.push(error.to_string()),
                },
            }
        }
        bail!(failures.join("\n"))
    }

    async fn log_in_at(&self, path: &str) -> anyhow::Result<LoggedIn> {
        let (name, user) = (&self.controller.name, self.user());
        let mut client = self.dial(path).await?;
        let remedy = match &self.stored_as {
            Some(stored) => format!("run `juju login -c {stored}` and try again"),
            None => "check --login and --password-file".into(),
        };
        match in_time(client.login(&self.credentials)).await {
            Ok(login) => Ok(LoggedIn { client, server_version: login.server_version }),
            Err(ClientError::DischargeRequired) => {
                bail!("the login of {user} on {name} has expired; {remedy}")
            }
            Err(error) if error_code(&error) == "unauthorized access" => {
                bail!("{name} refused the login of {user}: {error}; {remedy}")
            }
            Err(error) if error_code(&error) == "redirection required" => {
                bail!(
                    "the model is on another controller than {name}; name that one, which `juju status` shows"
                )
            }
            Err(error) => Err(error).with_context(|| format!("cannot log in to {name} as {user}")),
        }
    }
}

pub struct LoggedIn {
    client: Client<Tls>,
    pub server_version: String,
}

impl LoggedIn {
    pub async fn call<R: DeserializeOwned>(
        &mut self,
        facade: Facade,
        method: &str,
        params: Value,
    ) -> anyhow::Result<R> {
        let outcome = in_time(self.client.call(facade, method, &params)).await;
        outcome.with_context(|| format!("{}.{method} failed", facade.name))
    }
}

/// The reply of a bulk call. Go writes an empty list as `null`.
#[derive(Deserialize)]
pub struct Results<T> {
    results: Option<Vec<T>>,
}

impl<T> Results<T> {
    pub fn all(self) -> Vec<T> {
        self.results.unwrap_or_default()
    }

    pub fn only(self) -> Result<T, ClientError> {
        <[T; 1]>::try_from(self.all()).map(|[item]| item).map_err(|_| ClientError::Malformed)
    }
}

/// How one item of a bulk call went.
#[derive(Deserialize)]
pub struct Outcome {
    pub error: Option<ItemError>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ItemError {
    pub message: String,
    pub code: String,
}

/// The controller that the configuration calls `name`.
pub fn controller_named<'a>(config: &'a Config, name: &str) -> Result<&'a Controller, Usage> {
    config.controllers.get(name).map(|controller| &**controller).ok_or_else(|| {
        let known = config.controllers.keys().cloned().collect::<Vec<_>>().join(", ");
        let known =
            if known.is_empty() { "none; add one with `cmr-gateway init --from-juju`" } else { &known };
        Usage(format!("the configuration has no controller {name:?}; it has {known}"))
    })
}

/// The stored addresses that can be dialled without the Kubernetes port-forward that `juju` may use.
fn endpoints(stored: &StoredController) -> Vec<HostPort> {
    let parse = |text: &String| {
        let warn = |error: &_| {
            eprintln!("warning: skipped the Juju client's address {text:?} for {}: {error}", stored.name)
        };
        dialled_address(text.trim()).inspect_err(warn).ok()
    };
    let mut addresses: Vec<_> = stored.endpoints.iter().filter_map(parse).collect();
    addresses.retain(|address| match &address.host {
        _ if !stored.is_port_forwarded => true,
        Host::Ip(ip) => crate::juju::address::is_public(*ip),
        Host::Name(name) => name.trim_end_matches('.') != "localhost" && !address.host.is_cluster_internal(),
    });
    // With the system's roots, the certificate is for this name and not for an IP address.
    if let (None, Some(host), Some(first)) = (&stored.ca_pem, &stored.public_hostname, addresses.first()) {
        addresses = vec![HostPort { host: host.clone(), port: first.port }];
    }
    addresses
}

/// What else `juju` would try with a private CA: the IPs that it remembers, and the system's roots for the public name.
fn fallbacks(stored: &StoredController, controller: &Destination) -> Vec<Destination> {
    let cached = controller.addresses.iter().flat_map(|address| {
        let ips = stored.dns_cache.get(&address.host.to_string()).into_iter().flatten();
        ips.filter_map(|ip| Some(HostPort { host: Host::parse(ip).ok()?, port: address.port }))
    });
    let public = stored.public_hostname.iter().zip(&controller.addresses);
    let public = public.map(|(host, first)| HostPort { host: host.clone(), port: first.port });
    let all = [
        Destination { addresses: cached.collect(), ..controller.clone() },
        Destination { addresses: public.collect(), ca_cert: CaCert::System, ..controller.clone() },
    ];
    all.into_iter().filter(|way| stored.ca_pem.is_some() && !way.addresses.is_empty()).collect()
}

fn by_proxy(controller: &Destination) -> Vec<Result<Destination, String>> {
    environment::by_proxy(controller, |name| std::env::var(name).ok())
}

/// [`endpoints`], unless the operator chose others; never empty.
fn addresses_of(stored: &StoredController, chosen: &[HostPort]) -> anyhow::Result<Vec<HostPort>> {
    let addresses = if chosen.is_empty() { endpoints(stored) } else { chosen.to_vec() };
    let name = &stored.name;
    if addresses.is_empty() && stored.is_port_forwarded {
        bail!(
            "the Juju client reaches {name} only through a Kubernetes port-forward, which cmr-gateway cannot open.\n\
             Name an address that works from here with --address: that of the Service `controller-service`, or\n\
             127.0.0.1:17070 while `kubectl port-forward -n controller-{name} svc/controller-service 17070` runs."
        );
    }
    if addresses.is_empty() {
        bail!("the Juju client has no usable address for {name}; name one with --address");
    }
    Ok(addresses)
}

pub fn address(text: &str) -> Result<HostPort, config::ValueError> {
    config::parse_address(text, Some(DEFAULT_PORT))
}

/// As [`address`], for one that is looked up here, so that a name keeps its final dot.
pub fn dialled_address(text: &str) -> Result<HostPort, config::ValueError> {
    Ok(address(text)?.with_final_dot_of(text))
}

/// The store may know the controller by other names, or by several. Its UUID decides.
fn stored_login(controller: &Destination) -> anyhow::Result<(StoredController, Credentials)> {
    let store = Store::find()?;
    let names = store.names_of(controller.uuid);
    let name = names.iter().find(|name| **name == &*controller.name).or(names.first()).ok_or_else(|| {
        anyhow!("the Juju client has no login for {}, whose UUID is {}", controller.name, controller.uuid)
    })?;
    let stored = store.controller(name)?;
    store.credentials(&stored).map(|credentials| (stored, credentials)).map_err(Into::into)
}

fn read_password(file: &Path) -> Result<Secret, Usage> {
    let text = crate::files::read_input(file).map_err(|error| Usage(error.to_string()))?;
    let mut lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    match (lines.next(), lines.next()) {
        (Some(password), None) => Ok(Secret::new(password)),
        _ => Err(Usage(format!("{} must hold the password alone, on one line", file.display()))),
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, ClientError>>) -> Result<T, ClientError> {
    let late = |_| Err(ClientError::Transport(format!("no answer in {} s", CALL_TIMEOUT.as_secs())));
    tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(late)
}

fn error_code(error: &ClientError) -> &str {
    if let ClientError::Juju { code, .. } = error { code } else { "" }
}

fn is_missing_model(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error| error_code(error).ends_with("not found"))
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct UserModels {
    user_models: Option<Vec<UserModel>>,
}

#[derive(Deserialize)]
struct UserModel {
    model: Model,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Model {
    name: String,
    uuid: ModelUuid,
    owner_tag: Option<String>,
    /// Juju 4's word for the owner.
    qualifier: Option<String>,
}

impl Model {
    fn owner(&self) -> String {
        let tagged = self.owner_tag.as_deref().and_then(|tag| tag.strip_prefix("user-"));
        canonical_user(tagged.or(self.qualifier.as_deref()).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stores_usable_addresses_come_first_then_its_cached_ips_then_its_public_name() {
        let (dir, ca) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["ca".into()]).unwrap());
        let entry = json!({
            "uuid": "c0ffee00-0000-4000-8000-000000000001", "ca-cert": ca.cert.pem(), "public-hostname": "pub.test",
            "api-endpoints": ["[fe80::1%eth0]:1", "juju.test:1"], "dns-cache": {"juju.test": ["10.0.0.5"]},
        });
        for (file, entry) in
            [("controllers.yaml", entry), ("accounts.yaml", json!({"user": "a", "password": "b"}))]
        {
            std::fs::write(dir.path().join(file), json!({"controllers": {"prod": entry}}).to_string())
                .unwrap();
        }
        let store = Store::open(dir.path().into()).unwrap();
        let stored = store.controller("prod").unwrap();
        let first = Account::stored(&store, &stored, &[]).unwrap().controller;
        let ways = [first.clone()].into_iter().chain(fallbacks(&stored, &first));
        let ways = Vec::from_iter(ways.map(|way| (joined(&way.addresses), way.ca_cert == CaCert::System)));
        assert_eq!(
            ways,
            [("juju.test:1".into(), false), ("10.0.0.5:1".into(), false), ("pub.test:1".into(), true)]
        );
    }

    #[test]
    fn an_address_that_is_dialled_keeps_its_final_dot() {
        for (given, kept) in [
            ("juju.test.", "juju.test.:17070"),
            ("wss://juju.test.:1/api", "juju.test.:1"),
            ("juju.test", "juju.test:17070"),
        ] {
            assert_eq!(dialled_address(given).unwrap().text_for_lookup(), kept);
        }
    }
}
