//! HTTP connections to one address that are kept alive between requests.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::net::http::Client;

/// With `SWEEP`, below the 30 s after which a controller closes an idle connection.
const LIFETIME: Duration = Duration::from_secs(20);
const SWEEP: Duration = Duration::from_secs(5);

/// Bounded by the requests that may be in flight, since a request dials only when this is empty.
#[derive(Default)]
pub struct Idle(Mutex<Vec<(Client, Instant)>>);

impl Idle {
    /// The one used last, so that those which a burst left behind expire.
    pub fn take(&self) -> Option<Client> {
        self.expire(Instant::now());
        self.0.lock().pop().map(|(connection, _)| connection)
    }

    pub fn put(&self, connection: Client) {
        self.0.lock().push((connection, Instant::now()));
    }

    pub fn flush(&self) {
        self.0.lock().clear();
    }

    fn expire(&self, now: Instant) {
        self.0.lock().retain(|(connection, since)| now < *since + LIFETIME && !connection.is_closed());
    }

    pub async fn keep_expiring(&self) {
        loop {
            tokio::time::sleep(SWEEP).await;
            self.expire(Instant::now());
        }
    }
}
