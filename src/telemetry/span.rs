//! The span and the closing line of one connection. Both are at debug level.

use std::net::SocketAddr;

use futures_util::FutureExt;
use tokio::time::Instant;
use tracing::{Instrument, Span};

/// Logs the closing line when it is dropped, so also for a task that is cancelled.
pub struct ConnectionSpan {
    pub span: Span,
    pub accepted: Instant,
}

impl ConnectionSpan {
    /// `link` is the one that carries the connection, if any.
    pub fn open((role, name): (&str, &str), peer: SocketAddr, link: Option<&str>) -> Self {
        let span = tracing::debug_span!(parent: None, "connection", role, name, %peer, link);
        Self { span, accepted: Instant::now() }
    }

    /// Runs `work` in the span. `slot` is held until it ends.
    pub fn run<F: Future, S>(self, slot: S, work: F) -> impl Future<Output = ()> {
        // Combinators, because an async block would hold `work` twice.
        work.instrument(self.span.clone()).map(move |_| drop((slot, self)))
    }
}

impl Drop for ConnectionSpan {
    fn drop(&mut self) {
        tracing::debug!(parent: &self.span, lasted = ?self.accepted.elapsed(), "connection closed");
    }
}
