//! HTTP connections to one address that are kept alive between requests.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::endpoint::Endpoint;
use crate::net::Tls;

/// With `SWEEP`, below the 30 s after which a controller closes an idle connection.
const LIFETIME: Duration = Duration::from_secs(20);
const SWEEP: Duration = Duration::from_secs(5);

/// Closed when it is dropped.
pub struct Connection {
    pub sender: SendRequest<Full<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(stream: Tls) -> hyper::Result<Self> {
        let (sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }
}

/// Bounded by the requests that may be in flight, since a request dials only when this is empty.
#[derive(Default)]
pub struct Idle(Mutex<Vec<(Connection, Instant)>>);

impl Idle {
    /// The one used last, so that those which a burst left behind expire.
    pub fn take(&self) -> Option<Connection> {
        self.expire(Instant::now());
        self.0.lock().pop().map(|(connection, _)| connection)
    }

    pub fn put(&self, connection: Connection) {
        self.0.lock().push((connection, Instant::now()));
    }

    pub fn flush(&self) {
        self.0.lock().clear();
    }

    fn expire(&self, now: Instant) {
        self.0.lock().retain(|(connection, since)| now < *since + LIFETIME && !connection.sender.is_closed());
    }
}

pub async fn expire_idle(endpoint: Arc<Endpoint>) {
    loop {
        tokio::time::sleep(SWEEP).await;
        endpoint.idle.expire(Instant::now());
    }
}
