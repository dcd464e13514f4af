//! The importer in a pod: it follows the exporters and the cluster, listens as the ledger says, and writes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::api::{self, Watches};
use super::ledger::Ledger;
use super::listing::Listing;
use super::objects::{Kind, POD_LABEL, Scope};
use super::reconciler::{Inputs, ledger_name, namespaces};
use super::writer::Writer;
use crate::clock::unix_seconds;
use crate::config::{self, Config, Name};
use crate::net::{Entrance, HostPort, Stream, bind};
use crate::telemetry::{Reason, Refusal, Refusals};
use crate::text::counted;
use crate::tunnel::Import;
use crate::tunnel::status::ServiceImporterStatus;

/// Between two passes, at least and at most.
const PAUSE: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_secs(1);
/// Of problems, and of warnings.
const MAX_MESSAGES: usize = 20;

/// Takes a connection to a pod port, and its caller. Must not block.
pub type OnConnection = Arc<dyn Fn(TcpStream, SocketAddr) + Send + Sync>;

/// It outlives reloads, which reach its connections through it.
pub struct ServiceImporter {
    entrance: Entrance<Settings>,
    /// By pod port.
    targets: Mutex<BTreeMap<u16, HostPort>>,
    status: Mutex<ServiceImporterStatus>,
    refusals: Refusals,
    closed: CancellationToken,
}

struct Settings {
    config: Arc<config::ServiceImporter>,
    imports: BTreeMap<Name, Arc<config::Import>>,
    links: BTreeMap<Name, Arc<Import>>,
}

impl Settings {
    fn check_source(&self, ip: IpAddr) -> Result<(), Refusal> {
        if self.config.allow_from.contains(ip) { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }

    fn import_of(&self, target: &HostPort) -> Result<(Name, Arc<Import>), Refusal> {
        let mut all = self.imports.values().zip(&self.links);
        let found = all.find(|(import, _)| import.destinations.has_host(&target.host));
        let (_, (name, links)) = found
            .ok_or_else(|| Refusal::new(Reason::NotImported, format!("{} is in no import", target.host)))?;
        Ok((name.clone(), links.clone()))
    }

    /// What to watch, each with its selector.
    fn scopes(&self, own: &str, ledger: Option<&Ledger>) -> BTreeMap<Scope, Option<String>> {
        let mut others = namespaces(&self.imports, &self.config.cluster_domain);
        others.extend(ledger.iter().flat_map(|ledger| ledger.namespaces.clone()));
        let of_names = others.iter().flat_map(|it| Kind::OF_A_NAME.map(|kind| ((kind, it.clone()), None)));
        let in_own = [
            (Kind::Service, None),
            (Kind::ConfigMap, Some(format!("metadata.name={}", ledger_name(&self.config)))),
            (Kind::Pod, Some(format!("{POD_LABEL}={}", self.config.name))),
        ];
        of_names.chain(in_own.map(|(kind, selector)| ((kind, own.to_owned()), selector))).collect()
    }
}

impl ServiceImporter {
    /// Starts one, or gives `running` these settings. That closes only the connections that they forbid.
    pub fn reconfigure(
        running: Option<Arc<Self>>,
        importer: Arc<config::ServiceImporter>,
        config: &Config,
        links: &BTreeMap<Name, Arc<Import>>,
        refusals: &Refusals,
        on_connection: &OnConnection,
    ) -> Arc<Self> {
        let settings = Settings { config: importer, imports: config.imports.clone(), links: links.clone() };
        if let Some(running) = running {
            running.entrance.reconfigure(settings);
            return running;
        }
        let (targets, status, closed) = Default::default();
        let new = Arc::new(Self {
            entrance: Entrance::new(settings),
            targets,
            status,
            refusals: refusals.clone(),
            closed,
        });
        let (importer, on_connection) = (new.clone(), on_connection.clone());
        tokio::spawn(async move { importer.closed.run_until_cancelled(importer.run(on_connection)).await });
        new
    }

    /// Resets every connection, and stops listening and writing. The objects stay, for the other replicas.
    pub fn close(&self) {
        self.closed.cancel();
        self.entrance.close();
    }

    pub fn check_source(&self, ip: IpAddr) -> Result<(), Refusal> {
        self.entrance.settings().check_source(ip)
    }

    pub fn status(&self) -> ServiceImporterStatus {
        self.status.lock().clone()
    }

    pub fn is_listening(&self) -> bool {
        self.status.lock().is_listening
    }

    /// Serves one connection to a pod port to its end.
    pub async fn serve(&self, socket: TcpStream, caller: SocketAddr) {
        let target =
            socket.local_addr().ok().and_then(|local| self.targets.lock().get(&local.port()).cloned());
        let Some(target) = target else { return };
        let (at, outcome) = match self.entrance.settings().import_of(&target) {
            Ok((name, import)) => (name, Ok(import)),
            Err(refusal) => ("importer".into(), Err(refusal)),
        };
        let carry = pin!(async { outcome?.carry(&at, Stream::Tcp(socket), caller, &target).await });
        let check = |settings: &Settings| {
            settings.check_source(caller.ip()).and(settings.import_of(&target).map(drop))
        };
        if let Err(refusal) = self.entrance.guard(check, carry).await {
            self.refusals.record(&at, refusal.reason, Some(caller.ip().to_canonical()), &refusal.detail);
        }
    }

    async fn run(&self, on_connection: OnConnection) {
        let watches = Watches::default();
        let namespace = loop {
            match api::own_namespace().await {
                Ok(namespace) => break namespace,
                Err(error) => self.status.lock().problems = vec![error.text],
            }
            sleep(5 * TICK).await;
        };
        let mut replica =
            Replica { namespace, watches, on_connection, ledger: None, listeners: BTreeMap::new() };
        loop {
            let settings = self.entrance.settings();
            let listings = watch::Sender::new(BTreeMap::new());
            let followers = settings.imports.values().zip(&settings.links).map(|(import, (name, links))| {
                Listing::follow(links, &import.destinations, |listing| {
                    listings.send_if_modified(|all| match listing {
                        Some(listing) => all.insert(name.clone(), listing.clone()) != Some(listing),
                        None => all.remove(name).is_some(),
                    });
                })
            });
            let followers = async {
                join_all(followers).await;
                std::future::pending().await
            };
            tokio::select! {
                () = followers => {}
                () = self.reconcile(&mut replica, &settings, listings.subscribe()) => {}
                () = self.entrance.replaced(&settings) => {}
            }
        }
    }

    /// Never returns. A write that hangs delays no listener, because passes go on meanwhile.
    async fn reconcile(
        &self,
        replica: &mut Replica,
        settings: &Settings,
        mut listings: watch::Receiver<BTreeMap<Name, Listing>>,
    ) {
        let (mut writer, mut writes) = (Writer::default(), FuturesUnordered::new());
        let (pod, mut is_due) = (std::env::var("HOSTNAME").unwrap_or_default(), true);
        let mut pause = pin!(sleep(Duration::ZERO));
        // Time matters to retries and to names that have gone, so there is a pass now and then in any case.
        let mut tick = pin!(sleep(TICK));
        loop {
            tokio::select! {
                () = &mut pause, if is_due => is_due = false,
                Some((change, outcome)) = writes.next() => {
                    writer.record(&change, outcome, Instant::now());
                    is_due = true;
                    continue;
                }
                () = async {
                    tokio::select! { () = replica.watches.changed() => {}, _ = listings.changed() => {}, () = &mut tick => {} }
                }, if !is_due => {
                    is_due = true;
                    continue;
                }
            }
            replica.watches.follow(settings.scopes(&replica.namespace, replica.ledger.as_ref()));
            let (mut plan, owner) = {
                let inputs = Inputs {
                    importer: &settings.config,
                    imports: &settings.imports,
                    listings: &listings.borrow_and_update(),
                    namespace: &replica.namespace,
                    pod: &pod,
                    view: &replica.watches.view(),
                    remembered: replica.ledger.as_ref(),
                    now: unix_seconds(SystemTime::now()),
                };
                (inputs.plan(), inputs.owner())
            };
            let is_idle = plan.changes.is_empty();
            if let Some(ledger) = plan.ledger {
                let targets = ledger.targets();
                *self.targets.lock() = targets.clone();
                let failure = replica.listen(&targets, &settings.config);
                plan.status.is_listening = plan.is_selected && failure.is_none();
                plan.status.problems.extend(failure);
                // A ledger that was never stored gives way to the first that is.
                replica.ledger = Some(ledger).filter(|ledger| ledger.revision > 0);
            }
            if writes.is_empty() {
                for change in writer.choose(plan.changes, Instant::now()) {
                    let owner = owner.clone();
                    writes.push(async move {
                        let outcome = api::write(&change, &owner).await;
                        (change, outcome)
                    });
                }
            }
            plan.status.problems.extend(writer.problems());
            self.publish(plan.status);
            pause.as_mut().reset(Instant::now() + PAUSE);
            tick.as_mut().reset(Instant::now() + if is_idle { 10 * TICK } else { TICK });
        }
    }

    fn publish(&self, mut status: ServiceImporterStatus) {
        for messages in [&mut status.problems, &mut status.warnings] {
            if let Some(more @ 1..) = messages.len().checked_sub(MAX_MESSAGES) {
                messages.truncate(MAX_MESSAGES);
                messages.push(format!(
                    "the importer has {} of this kind",
                    counted(more as u64, "further message")
                ));
            }
        }
        let old = std::mem::replace(&mut *self.status.lock(), status.clone());
        for problem in status.problems.iter().filter(|problem| !old.problems.contains(problem)) {
            tracing::warn!("{problem}");
        }
    }
}

/// What a reload does not disturb.
struct Replica {
    namespace: String,
    watches: Watches,
    on_connection: OnConnection,
    ledger: Option<Ledger>,
    listeners: BTreeMap<SocketAddr, AbortOnDropHandle<()>>,
}

impl Replica {
    /// Returns the problem, if a port cannot be bound.
    fn listen(
        &mut self,
        targets: &BTreeMap<u16, HostPort>,
        config: &config::ServiceImporter,
    ) -> Option<String> {
        let has_v6 = config.allow_from.0.iter().any(|network| network.addr().is_ipv6());
        let ip = if has_v6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
        self.listeners.retain(|address, _| address.ip() == ip && targets.contains_key(&address.port()));
        let mut failure = None;
        for (&port, target) in targets {
            let address = SocketAddr::new(ip, port);
            if self.listeners.contains_key(&address) {
                continue;
            }
            match bind(address) {
                Ok(listener) => {
                    let task = tokio::spawn(accept(listener, self.on_connection.clone()));
                    self.listeners.insert(address, AbortOnDropHandle::new(task));
                }
                Err(error) => {
                    failure = Some(format!(
                        "the Service of {target} leads nowhere: cannot listen on {address}: {error}; \
                         keep `importer.pod_ports` free in the pod"
                    ));
                }
            }
        }
        failure
    }
}

async fn accept(listener: TcpListener, on_connection: OnConnection) {
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => on_connection(socket, peer),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection to an imported Service");
                sleep(TICK).await;
            }
        }
    }
}
