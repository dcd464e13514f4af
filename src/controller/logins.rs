//! The controller's last answer to an anonymous Login on each path, and the one real Login that callers share
//! where there is none.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderValue;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::Backend;
use super::dials::{Dialled, Turn};
use super::forwarder::CLOSE_NORMALLY;
use crate::inspect::{LoginReply, Path};
use crate::juju::ControllerUuid;
use crate::net::frames::{Outbox, Role};
use crate::telemetry::{Reason, Refusal};

/// Only a Login that succeeds is remembered, so made-up models push out nothing.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Juju's take about 1 KiB.
const LARGEST_REMEMBERED: usize = 32 << 10;
/// How often callers that never reach the controller may have an answer checked.
const RECHECK: Duration = Duration::from_secs(60);
/// The gateway's own, so that no caller's parameters decide what the others are told.
const SHARED_LOGIN: &str = concat!(
    r#"{"request-id":1,"type":"Admin","version":3,"request":"Login","params":{"auth-tag":"user-jujuanonymous","#,
    r#""credentials":"","nonce":"","macaroons":null,"bakery-version":3}}"#
);

type Outcome = Result<Arc<LoginReply>, Refusal>;

#[derive(Default)]
pub struct Logins {
    remembered: Mutex<Remembered>,
    /// Each lives as long as somebody waits for it or it has a turn, which bounds them.
    shared: Mutex<HashMap<Path, Weak<SharedLogin>>>,
}

#[derive(Default)]
struct SharedLogin {
    begun: SetOnce<()>,
    outcome: SetOnce<Outcome>,
}

impl Logins {
    pub fn remembered(&self) -> usize {
        self.remembered.lock().0.len()
    }

    fn join(&self, path: Path) -> Arc<SharedLogin> {
        let mut all = self.shared.lock();
        if let Some(login) = all.get(&path).and_then(Weak::upgrade).filter(|it| !it.outcome.initialized()) {
            return login;
        }
        if all.len() == all.capacity() {
            all.retain(|_, login| login.strong_count() > 0);
            let in_use = all.len();
            all.reserve(in_use);
        }
        let login = Arc::default();
        all.insert(path, Arc::downgrade(&login));
        login
    }
}

impl Backend {
    /// The answer to an anonymous Login, from memory if possible.
    pub(super) async fn find_login(self: Arc<Self>, path: Path, source: IpAddr) -> Outcome {
        let (uuid, checked) = (self.rules().controller.uuid, self.upstream.server_version());
        let remembered = checked.and_then(|checked| self.logins.remembered.lock().get(path, uuid, &checked));
        match remembered {
            Some(reply) => Ok(reply),
            // Boxed, because it is large and rare.
            None => Box::pin(self.share_login(path, source)).await,
        }
    }

    /// Takes in the controller's reply to a caller's own Login. That is never remembered, since the caller's parameters
    /// shape it. A stranger could provoke an error, so its reply only has the remembered one checked.
    pub(super) fn compare_login(self: &Arc<Self>, path: Path, reply: &LoginReply, stranger: Option<IpAddr>) {
        let mut remembered = self.logins.remembered.lock();
        if remembered.0.peek(&path).is_some_and(|entry| !entry.reply.agrees_with(reply)) {
            match stranger {
                Some(source) => drop(tokio::spawn(self.clone().share_login(path, source))),
                None => drop(remembered.0.pop(&path)),
            }
        }
    }

    /// For a connection that ends without having reached the controller. A consumer whose calls are all refused
    /// here would otherwise never hear that its model has moved.
    pub(super) fn recheck_login(self: &Arc<Self>, path: Path, source: IpAddr) {
        if self.logins.remembered.lock().begin_recheck(path, Instant::now()) {
            tokio::spawn(self.clone().share_login(path, source));
        }
    }

    /// Each caller waits for a turn of its own and the first to get one dials, so none waits in another's queue.
    async fn share_login(self: Arc<Self>, path: Path, source: IpAddr) -> Outcome {
        let shared = self.logins.join(path);
        let turn = tokio::select! {
            biased;
            _ = shared.begun.wait() => None,
            turn = Turn::wait(self.clone(), None, source) => Some(turn?),
        };
        if let Some(turn) = turn.filter(|_| shared.begun.set(()).is_ok()) {
            let shared = shared.clone();
            // A task of its own: an answer that is too late for these callers still serves their next try.
            tokio::spawn(async move { drop(shared.outcome.set(self.log_in_once(turn, path).await)) });
        }
        shared.outcome.wait().await.clone()
    }

    async fn log_in_once(&self, turn: Turn, path: Path) -> Outcome {
        let host = self.rules().advertised.addresses.first().map(ToString::to_string).unwrap_or_default();
        let host = HeaderValue::try_from(host).unwrap_or(HeaderValue::from_static(""));
        let Dialled { mut controller, login, .. } =
            turn.connect(host, path, Some(Bytes::from_static(SHARED_LOGIN.as_bytes()))).await?;
        let mut goodbye = Outbox::new(Role::Client);
        goodbye.close(CLOSE_NORMALLY, "");
        let _ = poll_fn(|cx| controller.poll_send(cx, &goodbye.take())).now_or_never();
        let reply = login
            .ok_or_else(|| Refusal::new(Reason::UpstreamLost, "the controller did not answer the Login"))?;
        self.logins.remembered.lock().note(path, &reply, self.upstream.server_version(), Instant::now());
        Ok(reply)
    }
}

/// No I/O, and no clock of its own.
struct Remembered(LruCache<Path, Entry>);

struct Entry {
    reply: Arc<LoginReply>,
    /// The version that health checks had found at the time.
    checked_version: Option<String>,
    asked: Instant,
}

impl Default for Remembered {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_REMEMBERED))
    }
}

impl Remembered {
    /// Health checks see an upgrade first. Forgetting then spares each consumer a reconnect.
    fn get(&mut self, path: Path, uuid: ControllerUuid, checked_version: &str) -> Option<Arc<LoginReply>> {
        let entry = self.0.get(&path)?;
        let versions = [entry.reply.server_version(), entry.checked_version.as_deref()];
        if entry.reply.controller() == Some(uuid) && versions.contains(&Some(checked_version)) {
            return Some(entry.reply.clone());
        }
        self.0.pop(&path);
        None
    }

    fn note(&mut self, path: Path, reply: &Arc<LoginReply>, checked_version: Option<String>, now: Instant) {
        let is_outranked = self.0.pop(&path).is_some_and(|old| !old.reply.agrees_with(reply));
        if !is_outranked && reply.controller().is_some() && reply.size() <= LARGEST_REMEMBERED {
            self.0.put(path, Entry { reply: reply.clone(), checked_version, asked: now });
        }
    }

    fn begin_recheck(&mut self, path: Path, now: Instant) -> bool {
        let due = self.0.peek_mut(&path).filter(|entry| now >= entry.asked + RECHECK);
        due.map(|entry| entry.asked = now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const UUID: &str = "c0c0c0c0-0000-4000-8000-000000000001";

    fn model(number: usize) -> Path {
        Path::Model(format!("11111111-1111-4111-8111-{number:012}").parse().unwrap())
    }

    fn read(reply: Value) -> Arc<LoginReply> {
        Arc::new(LoginReply::read(reply.to_string().as_bytes()).unwrap())
    }

    fn accepted(version: &str) -> Arc<LoginReply> {
        read(json!({"response": {"controller-tag": format!("controller-{UUID}"), "server-version": version}}))
    }

    fn knowing(version: &str, now: Instant) -> Remembered {
        let mut remembered = Remembered::default();
        remembered.note(model(0), &accepted(version), None, now);
        remembered
    }

    #[test]
    fn an_answer_lasts_until_the_controller_or_its_version_is_another() {
        let (uuid, now) = (UUID.parse().unwrap(), Instant::now());
        assert!(knowing("3.6.1", now).get(model(0), uuid, "3.6.1").is_some());
        assert!(knowing("3.6.1", now).get(model(1), uuid, "3.6.1").is_none());
        assert!(knowing("3.6.1", now).get(model(0), uuid, "3.6.2").is_none());
        let other = UUID.replace("01", "02").parse().unwrap();
        assert!(knowing("3.6.1", now).get(model(0), other, "3.6.1").is_none());

        // The Login was quicker than the health check to see an upgrade.
        let mut remembered = Remembered::default();
        remembered.note(model(0), &accepted("3.6.2"), Some("3.6.1".into()), now);
        assert!(["3.6.1", "3.6.2"].iter().all(|checked| remembered.get(model(0), uuid, checked).is_some()));
    }

    #[test]
    fn an_error_or_another_version_is_forgotten_and_errors_push_out_nothing() {
        let (gone, now) = (read(json!({"error": "unknown model", "response": {}})), Instant::now());
        for (real, kept) in [(accepted("3.6.1"), 1), (accepted("3.6.2"), 0), (gone.clone(), 0)] {
            let mut remembered = knowing("3.6.1", now);
            remembered.note(model(0), &real, None, now);
            assert_eq!(remembered.0.len(), kept);
        }
        let mut remembered = knowing("3.6.1", now);
        (1..5000).for_each(|number| remembered.note(model(number), &gone, None, now));
        assert!(remembered.0.len() == 1 && remembered.0.contains(&model(0)));
        (1..5000).for_each(|number| remembered.note(model(number), &accepted("3.6.1"), None, now));
        assert_eq!(remembered.0.len(), MAX_REMEMBERED.get());
    }

    #[test]
    fn an_answer_is_checked_at_most_once_a_minute() {
        let now = Instant::now();
        let mut remembered = knowing("3.6.1", now);
        let due =
            [59, 60, 61, 119, 120].map(|s| remembered.begin_recheck(model(0), now + Duration::from_secs(s)));
        assert_eq!(due, [false, true, false, false, true]);
    }

    #[test]
    fn shared_logins_that_nobody_waits_for_are_dropped() {
        let logins = Logins::default();
        let held = logins.join(model(0));
        (1..1000).for_each(|number| drop(logins.join(model(number))));
        assert!(logins.shared.lock().len() < 8 && Arc::ptr_eq(&held, &logins.join(model(0))));
    }
}
