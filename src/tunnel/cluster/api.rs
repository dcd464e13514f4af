//! The calls to the API server: watches that fill a [`View`], and writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::objects::{Scope, View};
pub use calls::{own_namespace, write};

/// Dropping it ends them.
#[derive(Default)]
pub struct Watches {
    shared: Arc<Shared>,
    tasks: BTreeMap<Scope, (Option<String>, AbortOnDropHandle<()>)>,
}

#[derive(Default)]
struct Shared {
    view: Mutex<View>,
    changed: Notify,
}

impl Watches {
    /// Watches these and no others. A selector is of labels for pods, and of fields for the rest.
    pub fn follow(&mut self, scopes: BTreeMap<Scope, Option<String>>) {
        self.tasks.retain(|scope, (selector, _)| scopes.get(scope) == Some(selector));
        self.view().0.retain(|scope, _| self.tasks.contains_key(scope));
        for (scope, selector) in scopes {
            self.shared.view.lock().0.entry(scope.clone()).or_default();
            self.tasks.entry(scope.clone()).or_insert_with(|| {
                let task = tokio::spawn(calls::watch(self.shared.clone(), scope, selector.clone()));
                (selector, AbortOnDropHandle::new(task))
            });
        }
    }

    pub fn view(&self) -> MutexGuard<'_, View> {
        self.shared.view.lock()
    }

    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }
}

/// Never called, because such a build refuses `[kubernetes]`.
#[cfg(not(feature = "kubernetes"))]
mod calls {
    use super::super::objects::ApiError;
    use super::super::reconciler::Change;
    use super::*;

    pub async fn own_namespace() -> Result<String, ApiError> {
        Err(ApiError { code: None, text: "this build has no Kubernetes client".to_owned() })
    }

    pub(super) async fn watch(_: Arc<Shared>, _: Scope, _: Option<String>) {}

    pub async fn write(_: &Change, _: &str) -> Result<(), ApiError> {
        own_namespace().await.map(drop)
    }
}

#[cfg(feature = "kubernetes")]
mod calls {
    use std::convert::Infallible;
    use std::pin::pin;
    use std::time::Duration;

    use futures_util::StreamExt;
    use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, PostParams, Preconditions};
    use kube::runtime::watcher::{self, Event};
    use kube::{Api, Client};
    use serde_json::{Value, json};
    use tokio::sync::OnceCell;
    use tokio::time::{Instant, sleep, timeout};

    use super::super::objects::{ApiError, Collection, EVERY_NAMESPACE, HEADLESS, Kind, Object};
    use super::super::reconciler::Change;
    use super::*;
    use crate::dial::Backoff;
    use crate::text::excerpt;

    /// For a write, and for a page of a list.
    const TIMEOUT: Duration = Duration::from_secs(15);
    /// After an error, a watch that has lasted this long is taken to work.
    const PROBATION: Duration = Duration::from_secs(1);
    const PROBE_INTERVAL: Duration = Duration::from_secs(20);
    /// Each watch is then resumed, which also replaces a connection that has died in silence.
    const WATCH_SECONDS: u32 = 60;
    const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(4));

    async fn client() -> Result<Client, ApiError> {
        static CLIENT: OnceCell<Client> = OnceCell::const_new();
        let client = CLIENT.get_or_try_init(crate::kubernetes::client).await;
        client.cloned().map_err(|text| ApiError { code: None, text })
    }

    pub async fn own_namespace() -> Result<String, ApiError> {
        Ok(client().await?.default_namespace().to_owned())
    }

    fn api(client: Client, kind: Kind, namespace: &str) -> Api<DynamicObject> {
        let resource = ApiResource {
            group: kind.group().into(),
            version: "v1".into(),
            api_version: kind.api_version().into(),
            kind: format!("{kind:?}"),
            plural: kind.resource().into(),
        };
        match namespace {
            EVERY_NAMESPACE => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, namespace, &resource),
        }
    }

    /// `error` is `None` for a call that timed out.
    fn explain(error: Option<kube::Error>, verb: &str, kind: Kind, namespace: &str) -> ApiError {
        let place = if namespace == EVERY_NAMESPACE { "the cluster" } else { namespace };
        let objects = format!("{} in {place}", kind.resource());
        let code = if let Some(kube::Error::Api(status)) = &error { Some(status.code) } else { None };
        let cause = match error {
            Some(error) => crate::kubernetes::explain(&error, verb, &objects),
            None => format!("the API server took too long to {verb} {objects}"),
        };
        let remedy = match code {
            Some(403 | 404) => "apply what `cmr-gateway routes --format kubernetes` prints",
            Some(400..500) => "check the cluster's admission policies",
            _ => "check the API server; what exists goes on working meanwhile",
        };
        ApiError { code, text: format!("{}; {remedy}", excerpt(&cause, 500)) }
    }

    impl Shared {
        fn update(&self, scope: &Scope, update: impl FnOnce(&mut Collection)) {
            self.view.lock().0.get_mut(scope).map(update);
            self.changed.notify_one();
        }
    }

    pub(super) async fn watch(shared: Arc<Shared>, scope: Scope, selector: Option<String>) {
        loop {
            match client().await {
                Ok(client) => watch_on(client, &shared, &scope, selector.as_deref()).await,
                Err(error) => shared.update(&scope, |collection| collection.error = Some(error)),
            }
            sleep(PAUSES.1).await;
        }
    }

    /// Never returns.
    pub(super) async fn watch_on(client: Client, shared: &Shared, scope: &Scope, selector: Option<&str>) {
        let (api, mut backoff) = (api(client, scope.0, &scope.1), Backoff::new(PAUSES.0, PAUSES.1));
        let config = match selector {
            Some(labels) if scope.0 == Kind::Pod => watcher::Config::default().labels(labels),
            Some(fields) => watcher::Config::default().fields(fields),
            None => watcher::Config::default(),
        };
        let config = config.timeout(WATCH_SECONDS);
        loop {
            let started = Instant::now();
            let Err(error) = tokio::select! {
                outcome = watch_once(&api, &config, shared, scope) => outcome,
                outcome = probe(&api, &config, scope) => outcome,
            };
            shared.update(scope, |collection| {
                collection.stale_since.get_or_insert_with(Instant::now);
                // A watch that has expired is only listed again.
                if error.code != Some(410) {
                    collection.error = Some(error);
                }
            });
            if started.elapsed() > 4 * TIMEOUT {
                backoff.reset();
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// A watch on a server that hangs looks like one on which nothing changes.
    async fn probe(
        api: &Api<DynamicObject>,
        config: &watcher::Config,
        (kind, namespace): &Scope,
    ) -> Result<Infallible, ApiError> {
        let (label_selector, field_selector) = (config.label_selector.clone(), config.field_selector.clone());
        let one = ListParams { label_selector, field_selector, limit: Some(1), ..Default::default() };
        loop {
            sleep(PROBE_INTERVAL).await;
            in_time(api.list(&one)).await.map_err(|error| explain(error, "list", *kind, namespace))?;
        }
    }

    /// The error is `None` if the call timed out.
    async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Option<kube::Error>> {
        timeout(TIMEOUT, call).await.map_or(Err(None), |outcome| outcome.map_err(Some))
    }

    async fn watch_once(
        api: &Api<DynamicObject>,
        config: &watcher::Config,
        shared: &Shared,
        scope @ (kind, namespace): &Scope,
    ) -> Result<Infallible, ApiError> {
        let mut has_failed = shared.view.lock().0.get(scope).is_some_and(|it| it.error.is_some());
        let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
        let parse = |object: DynamicObject| Object::parse(*kind, &json!(object));
        let failed = |error, verb| explain(error, verb, *kind, namespace);
        // `Some` while the list is being read.
        let mut listed = Some(BTreeMap::new());
        loop {
            let limit = match (&listed, has_failed) {
                (Some(_), _) => TIMEOUT,
                (None, true) => PROBATION,
                (None, false) => Duration::MAX,
            };
            let event = match timeout(limit, events.next()).await {
                Err(_) if listed.is_none() => None,
                Ok(Some(Ok(event))) => Some(event),
                Ok(Some(Err(watcher::Error::InitialListFailed(error)))) => Err(failed(Some(error), "list"))?,
                Ok(Some(Err(
                    watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error),
                ))) => Err(failed(Some(error), "watch"))?,
                Ok(Some(Err(watcher::Error::WatchError(status)))) => {
                    Err(failed(Some(kube::Error::Api(status)), "watch"))?
                }
                _ => Err(failed(None, "list"))?,
            };
            match event {
                Some(Event::Init) => listed = Some(BTreeMap::new()),
                Some(Event::InitApply(object)) => listed.get_or_insert_default().extend([parse(object)]),
                Some(Event::InitDone) => {
                    shared.update(scope, |it| (it.objects, it.stale_since) = (listed.take(), None))
                }
                event => shared.update(scope, |Collection { objects, error, .. }| {
                    (*error, has_failed) = (None, false);
                    match (event, objects) {
                        (Some(Event::Apply(object)), Some(objects)) => objects.extend([parse(object)]),
                        (Some(Event::Delete(object)), Some(objects)) => _ = objects.remove(&parse(object).0),
                        _ => {}
                    }
                }),
            }
        }
    }

    pub async fn write(change @ Change { key, version, body }: &Change, owner: &str) -> Result<(), ApiError> {
        let (api, options) = (api(client().await?, key.kind, &key.namespace), PostParams::default());
        let typed = |json: &Value| serde_json::from_value(json.clone()).map_err(kube::Error::SerdeError);
        let call = async {
            let Some(mut json) = body.as_ref().map(|body| body.render(key, owner, version.as_deref())) else {
                let preconditions = Some(Preconditions { resource_version: version.clone(), uid: None });
                return api
                    .delete(&key.name, &DeleteParams { preconditions, ..Default::default() })
                    .await
                    .map(drop);
            };
            if version.is_some() {
                return api.replace(&key.name, &options, &typed(&json)?).await.map(drop);
            }
            let has_ip = json["spec"]["clusterIP"].as_str().is_some_and(|ip| ip != HEADLESS);
            match api.create(&options, &typed(&json)?).await {
                // The ClusterIP of a Service that was deleted may have gone to another since.
                Err(kube::Error::Api(status)) if status.code == 422 && has_ip => {
                    json["spec"]["clusterIP"] = Value::Null;
                    api.create(&options, &typed(&json)?).await.map(drop)
                }
                outcome => outcome.map(drop),
            }
        };
        in_time(call).await.map_err(|error| explain(error, change.verb(), key.kind, &key.namespace))
    }
}

#[cfg(feature = "kubernetes")]
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{self, Instant};

    use super::super::objects::{Collection, Kind};
    use super::*;
    use crate::kubernetes::fake::Server;

    /// Watches the Services of `db`.
    fn watch(server: &Server) -> Watches {
        let (mut watches, client) = (Watches::default(), server.client());
        let (shared, scope) = (watches.shared.clone(), (Kind::Service, "db".to_owned()));
        watches.view().0.insert(scope.clone(), Collection::default());
        let key = scope.clone();
        let task = tokio::spawn(async move { calls::watch_on(client, &shared, &scope, None).await });
        watches.tasks.insert(key, (None, AbortOnDropHandle::new(task)));
        watches
    }

    fn seen(watches: &Watches) -> Collection {
        watches.view().collection(Kind::Service, "db").unwrap().clone()
    }

    fn names(watches: &Watches) -> Vec<String> {
        watches.view().all(Kind::Service).map(|(key, _)| key.name.clone()).collect()
    }

    async fn until(watches: &Watches, holds: impl Fn(Collection) -> bool) {
        let wait = async {
            while !holds(seen(watches)) {
                watches.changed().await;
            }
        };
        time::timeout(Duration::from_secs(60), wait).await.unwrap();
    }

    #[tokio::test]
    async fn a_list_counts_only_with_its_last_page_and_an_expired_watch_lists_again() {
        let server = Server::start().await;
        let watches = watch(&server);
        server.expect("limit=").await.list(&["a"], "more").await;
        let last_page = server.expect("continue=more").await;
        assert!(seen(&watches).objects.is_none());
        last_page.list(&["b"], "").await;
        let open = server.expect("watch=true").await;
        assert_eq!(names(&watches), ["a", "b"]);

        open.expire().await;
        server.expect("limit=").await.list(&["c"], "more").await;
        // The token for a page expires too.
        server.expect("continue=more").await.refuse(410).await;
        let again = server.expect("limit=").await;
        assert_eq!((names(&watches), seen(&watches).error), (vec!["a".into(), "b".into()], None));
        again.list(&["b", "d"], "").await;
        server.expect("watch=true").await;
        assert_eq!(names(&watches), ["b", "d"]);
    }

    #[tokio::test]
    async fn a_server_that_hangs_or_refuses_is_an_error_until_it_answers_and_removes_nothing() {
        let server = Server::start().await;
        let watches = watch(&server);
        server.expect("limit=").await.list(&["a"], "").await;
        let mut open = server.expect("watch=true").await;
        open.event("ADDED", "b").await;
        until(&watches, |it| it.objects.unwrap().len() == 2).await;

        time::pause();
        until(&watches, |it| it.error.is_some()).await;
        time::resume();
        let (hung, noticed) = (seen(&watches), Instant::now());
        assert!(hung.error.unwrap().text.contains("took too long to list services in db"));
        assert!(hung.stale_since.is_some_and(|since| since <= noticed));

        server.expect("limit=500").await.refuse(403).await;
        let next = server.expect("limit=500").await;
        assert!(seen(&watches).error.unwrap().text.contains("no permission to list services in db"));
        assert_eq!(seen(&watches).stale_since, hung.stale_since);
        assert_eq!(names(&watches), ["a", "b"]);

        next.list(&["b"], "").await;
        let _open = server.expect("watch=true").await;
        until(&watches, |it| it.error.is_none()).await;
        assert_eq!((names(&watches), seen(&watches).stale_since), (vec!["b".into()], None));
    }
}
