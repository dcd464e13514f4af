//! The calls to the API server.

use std::sync::Arc;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{self, Event, watcher};
use serde_json::json;

use super::{Connection, Object, Objects};
use crate::kubernetes::{client, explain};

const MANAGER: &str = "cmr-gateway";

struct ConfigMaps {
    api: Api<ConfigMap>,
    namespace: String,
    state: String,
}

pub(super) async fn connect(state: &str) -> Result<Connection, String> {
    let client = client().await.map_err(|error| error.to_string())?;
    let namespace = client.default_namespace().to_owned();
    Ok(Arc::new(ConfigMaps { api: Api::namespaced(client, &namespace), namespace, state: state.to_owned() }))
}

fn failure(error: &kube::Error, verb: &str) -> String {
    explain(error, verb, "configmaps")
}

impl From<ConfigMap> for Object {
    fn from(map: ConfigMap) -> Self {
        Self { revision: map.metadata.resource_version, data: map.data.unwrap_or_default() }
    }
}

impl ConfigMaps {
    /// By server-side apply, which a Role can limit to a name, as it cannot a plain `create`. The apply has no data, so
    /// it takes nothing from an object that another has just made.
    async fn ensure(&self, name: &str) -> Result<Object, String> {
        let labels = json!({ "app.kubernetes.io/managed-by": MANAGER, "cmr-gateway/state": self.state });
        let empty = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name, "labels": labels } });
        let made = self.api.patch(name, &PatchParams::apply(MANAGER), &Patch::Apply(empty)).await;
        made.map(Object::from).map_err(|error| failure(&error, "create and patch"))
    }

    async fn write(&self, name: &str, Object { mut revision, data }: Object) -> Result<bool, String> {
        if revision.is_none() {
            let made = self.ensure(name).await?;
            if !made.data.is_empty() {
                return Ok(false);
            }
            revision = made.revision;
        }
        let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": revision }, "data": data }));
        match self.api.patch_metadata(name, &PatchParams::default(), &patch).await {
            Ok(_) => Ok(true),
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
            Err(error) => Err(failure(&error, "patch")),
        }
    }
}

impl Objects for ConfigMaps {
    fn namespace(&self) -> &str {
        &self.namespace
    }

    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Object, String>> {
        let found = self.api.get_opt(name);
        found
            .map(|found| Ok(found.map_err(|it| failure(&it, "get"))?.map(Object::from).unwrap_or_default()))
            .boxed()
    }

    fn put<'a>(&'a self, name: &'a str, object: Object) -> BoxFuture<'a, Result<bool, String>> {
        self.write(name, object).boxed()
    }

    fn watch(&self, name: &str) -> BoxStream<'static, Result<Object, String>> {
        let (only, mut listed) = (watcher::Config::default().fields(&format!("metadata.name={name}")), None);
        let objects = watcher(self.api.clone(), only).filter_map(move |event| {
            ready(match event {
                Ok(Event::Init) => None,
                Ok(Event::InitApply(map)) => {
                    listed = Some(map.into());
                    None
                }
                Ok(Event::InitDone) => Some(Ok(listed.take().unwrap_or_default())),
                Ok(Event::Apply(map)) => Some(Ok(map.into())),
                Ok(Event::Delete(_)) => Some(Ok(Object::default())),
                // The watch has expired, and the watcher lists again.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => None,
                Err(watcher::Error::InitialListFailed(error)) => Some(Err(failure(&error, "list"))),
                Err(watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error)) => {
                    Some(Err(failure(&error, "watch")))
                }
                Err(watcher::Error::WatchError(status)) => {
                    Some(Err(failure(&kube::Error::Api(status), "watch")))
                }
                Err(error) => Some(Err(error.to_string())),
            })
        });
        objects.boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::fake::Server;

    #[tokio::test]
    async fn an_empty_page_is_no_deletion_and_an_expired_watch_is_no_failure() {
        let server = Server::start().await;
        let api = Api::namespaced(server.client(), "db");
        let maps = ConfigMaps { api, namespace: "db".into(), state: "state".into() };
        let serve = async {
            server.expect("limit=").await.list(&[], "more").await;
            server.expect("continue=more").await.list(&["first"], "").await;
            server.expect("watch=true").await.expire().await;
            server.expect("limit=").await.list(&["second"], "").await;
            server.expect("watch=true").await.expire().await;
            server.expect("limit=").await.list(&[], "").await;
            server.expect("watch=true").await.refuse(403).await;
        };
        let names = maps.watch("name").map(|event| event.map(|mut object| object.data.remove("name")));
        let (seen, ()) = tokio::join!(names.take(4).collect::<Vec<_>>(), serve);
        assert_eq!(seen[..3], [Ok(Some("first".into())), Ok(Some("second".into())), Ok(None)]);
        assert!(seen[3].as_ref().is_err_and(|it| it.contains("no permission to watch")), "{seen:?}");
    }
}
