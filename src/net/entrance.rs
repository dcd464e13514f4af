//! Who may come in, and closing the connections that new settings forbid.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::watch;

use super::Networks;
use crate::telemetry::{Reason, Refusal};

/// Where a caller comes from.
#[derive(Clone)]
pub struct Origin {
    pub peer: SocketAddr,
    /// The link to a hub that carries it, if any.
    pub link: Option<Arc<str>>,
}

impl Origin {
    /// Judges the caller by the `allow_from` and `links` of a controller, service or export.
    pub fn check(&self, allow_from: Option<&Networks>, links: &BTreeSet<Arc<str>>) -> Result<(), Refusal> {
        if self.link.as_ref().is_some_and(|link| !links.contains(link)) {
            return Err(Refusal::new(Reason::NotLinked, "it is no longer served over this link"));
        }
        let is_allowed = allow_from.is_none_or(|networks| networks.contains(self.peer.ip()));
        if is_allowed { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }
}

/// Settings that outlive reloads, and that every connection which they let in must go on passing.
pub struct Entrance<S>(watch::Sender<State<S>>);

struct State<S> {
    settings: Arc<S>,
    is_closed: bool,
}

impl<S> Entrance<S> {
    pub fn new(settings: S) -> Self {
        Self(watch::Sender::new(State { settings: Arc::new(settings), is_closed: false }))
    }

    pub fn settings(&self) -> Arc<S> {
        self.0.borrow().settings.clone()
    }

    /// Closes the connections that `settings` forbid, and no others.
    pub fn reconfigure(&self, settings: S) {
        self.0.send_modify(|state| state.settings = Arc::new(settings));
    }

    /// Closes every connection, and refuses new ones.
    pub fn close(&self) {
        self.0.send_modify(|state| state.is_closed = true);
    }

    /// Returns when `settings` are no longer in force.
    pub async fn replaced(&self, settings: &Arc<S>) {
        let mut states = self.0.subscribe();
        let _ = states.wait_for(|state| state.is_closed || !Arc::ptr_eq(&state.settings, settings)).await;
    }

    pub fn settings_if_open(&self) -> Result<Arc<S>, Refusal> {
        if self.0.borrow().is_closed {
            return Err(Refusal::new(Reason::Draining, "it is no longer served here"));
        }
        Ok(self.settings())
    }

    /// Runs `work` for as long as the settings pass `check`, which may be not at all. `work` is pinned so that
    /// the task holds it only once.
    pub async fn guard<T>(
        &self,
        check: impl Fn(&S) -> Result<(), Refusal>,
        mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        let mut changes = self.0.subscribe();
        loop {
            check(&*self.settings_if_open()?)?;
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                outcome = &mut work => return outcome,
            }
        }
    }
}
