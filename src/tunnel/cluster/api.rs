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
    use kube::api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions};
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
    const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(4));

    async fn client() -> Result<Client, ApiError> {
        static CLIENT: OnceCell<Client> = OnceCell::const_new();
        let client = CLIENT.get_or_try_init(crate::kubernetes::client).await;
        client.cloned().map_err(|text| ApiError { code: None, text })
    }

    pub async fn own_namespace() -> Result<String, ApiError> {
        Ok(client().await?.default_namespace().to_owned())
    }

    async fn api(kind: Kind, namespace: &str) -> Result<Api<DynamicObject>, ApiError> {
        let resource = ApiResource {
            group: kind.group().into(),
            version: "v1".into(),
            api_version: kind.api_version().into(),
            kind: format!("{kind:?}"),
            plural: kind.resource().into(),
        };
        Ok(match namespace {
            EVERY_NAMESPACE => Api::all_with(client().await?, &resource),
            _ => Api::namespaced_with(client().await?, namespace, &resource),
        })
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
        let (mut backoff, mut has_failed) = (Backoff::new(PAUSES.0, PAUSES.1), false);
        loop {
            let started = Instant::now();
            let Err(error) = watch_once(&shared, &scope, selector.as_deref(), has_failed).await;
            // A watch that has expired is only listed again.
            has_failed = error.code != Some(410);
            shared.update(&scope, |collection| collection.error = has_failed.then_some(error));
            if started.elapsed() > 4 * TIMEOUT {
                backoff.reset();
            }
            sleep(backoff.next_pause()).await;
        }
    }

    async fn watch_once(
        shared: &Shared,
        scope @ (kind, namespace): &Scope,
        selector: Option<&str>,
        mut has_failed: bool,
    ) -> Result<Infallible, ApiError> {
        let config = match selector {
            Some(labels) if *kind == Kind::Pod => watcher::Config::default().labels(labels),
            Some(fields) => watcher::Config::default().fields(fields),
            None => watcher::Config::default(),
        };
        let mut events = pin!(watcher::watcher(api(*kind, namespace).await?, config));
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
                Some(Event::InitDone) => shared.update(scope, |it| it.objects = listed.take()),
                event => shared.update(scope, |Collection { objects, error }| {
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
        let (api, options) = (api(key.kind, &key.namespace).await?, PostParams::default());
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
        let outcome = timeout(TIMEOUT, call).await.map_or(Err(None), |outcome| outcome.map_err(Some));
        outcome.map_err(|error| explain(error, change.verb(), key.kind, &key.namespace))
    }
}
