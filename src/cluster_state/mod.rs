//! Revocations, admissions and records in a cluster's API, for `[kubernetes] state`.
//!
//! They are spread over ConfigMaps with fixed names, so that a Role can name each. What an object holds only grows, and
//! every write is conditional on the revision that was read. A pod joins all that it has ever read into its
//! [`mirror::Mirror`], and writes back whatever an object lacks, which both saves its own news and repairs a deletion.

#[cfg(feature = "kubernetes")]
mod api;
mod follower;
mod mirror;
mod object;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

pub use follower::Followed;
pub use snapshot::Snapshot;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// For a write that others keep getting ahead of.
const MAX_ATTEMPTS: u64 = 30;

type Data = BTreeMap<String, String>;

/// A ConfigMap. One that does not exist has no revision and no data.
#[derive(Clone, Debug, Default, PartialEq)]
struct Object {
    revision: Option<String>,
    data: Data,
}

/// The ConfigMaps of one namespace. Each error is for a person.
trait Objects: Send + Sync {
    fn namespace(&self) -> &str;
    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Object, String>>;
    /// Returns false, having written nothing, if the object is no longer at `object.revision`.
    fn put<'a>(&'a self, name: &'a str, object: Object) -> BoxFuture<'a, Result<bool, String>>;
    /// The object as it is, and then after each change. It ends where it would have to start again.
    fn watch(&self, name: &str) -> BoxStream<'static, Result<Object, String>>;
}

#[cfg(feature = "kubernetes")]
use api::connect;

#[cfg(not(feature = "kubernetes"))]
async fn connect(_state: &str) -> Result<Arc<dyn Objects>, String> {
    Err("this build has no Kubernetes client; use the image or the package, or build with --features kubernetes".into())
}

type Connection = Arc<dyn Objects>;

async fn in_time<T>(call: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let late = |_| format!("the API server did not answer within {} s", CALL_TIMEOUT.as_secs());
    tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(late)?
}

/// Writes what `change` makes of the object, unless that is `None`. It is asked again if another writes first.
async fn update<E: From<String>>(
    objects: &dyn Objects,
    name: &str,
    mut change: impl FnMut(&Object) -> Result<Option<Data>, E>,
) -> Result<(), E> {
    for attempt in 1..=MAX_ATTEMPTS {
        let object = in_time(objects.get(name)).await?;
        let Some(data) = change(&object)? else { return Ok(()) };
        if in_time(objects.put(name, Object { data, ..object })).await? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..20 * attempt))).await;
    }
    Err(format!("others changed ConfigMap {name} first, {MAX_ATTEMPTS} times in a row").into())
}
