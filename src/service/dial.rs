//! Finds a caller a target that answers.

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::pool::Pool;
use crate::dial::{self, Attempt, Failure, Pace};

/// How long a silent target has to itself before the next is tried too.
const HEDGE: Duration = Duration::from_millis(250);

/// Counts as one of a target's connections for as long as it lives.
pub struct Lease<'a> {
    pool: &'a Mutex<Pool>,
    pub address: SocketAddr,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.pool.lock().release(self.address);
    }
}

/// Tries the targets in the pool's order until one answers, or says why none did.
pub async fn race(pool: &Mutex<Pool>, timeout: Duration) -> Result<(TcpStream, Lease<'_>), String> {
    race_with(pool, |address| dial::tcp(address, timeout)).await
}

async fn race_with<T, F: Future<Output = Result<T, Failure>>>(
    pool: &Mutex<Pool>,
    connect: impl Fn(SocketAddr) -> F,
) -> Result<(T, Lease<'_>), String> {
    let mut tried = Vec::new();
    let attempt = |_| {
        let address = pool.lock().pick(&tried)?;
        tried.push(address);
        let (connecting, lease) = (connect(address), Lease { pool, address });
        let record = move |failure: &Failure| pool.lock().record(address, Some(failure.detail.clone()));
        Some(Attempt::new(address, HEDGE, async move {
            connecting.await.inspect_err(record).map(|stream| (stream, lease))
        }))
    };
    let (winner, connected) =
        dial::race(Pace::Steady, attempt, drop).await.map_err(|failures| match failures.last() {
            Some((address, failure)) => format!("no target answers; {address}: {}", failure.detail),
            None => "no target has an address that may be dialled".to_owned(),
        })?;
    for outrun in tried.into_iter().take_while(|address| *address != winner) {
        pool.lock().suspect(outrun);
    }
    Ok(connected)
}

#[cfg(test)]
mod tests {
    use std::io;

    use tokio::time::Instant;

    use super::*;
    use crate::dial::{Resolution, Stage};

    /// Port 1 is silent, port 2 refuses, and any other answers.
    async fn pretend(address: SocketAddr) -> Result<(), Failure> {
        let kind = match address.port() {
            1 => {
                tokio::time::sleep(Duration::from_secs(2)).await;
                io::ErrorKind::TimedOut
            }
            2 => io::ErrorKind::ConnectionRefused,
            _ => return Ok(()),
        };
        Err(Failure::of_io(Stage::Tcp, &kind.into()))
    }

    fn pool_of(ports: &[u16]) -> Mutex<Pool> {
        let target = |&port| {
            let address = SocketAddr::from(([127, 0, 0, 1], port));
            (address.into(), Resolution { addresses: vec![address.ip()], error: None })
        };
        let mut pool = Pool::new("pg".into());
        pool.configure(ports.iter().map(target).collect());
        Mutex::new(pool)
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_target_delays_one_caller_by_the_hedge_and_the_next_not_at_all() {
        let (pool, start) = (pool_of(&[1, 2, 3]), Instant::now());
        let first = race_with(&pool, pretend).await.unwrap().1;
        let second = race_with(&pool, pretend).await.unwrap().1;
        assert_eq!((first.address.port(), second.address.port(), start.elapsed()), (3, 3, HEDGE));
        assert_eq!(pool.lock().connections(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_answer_the_last_failure_is_told_and_nothing_stays_counted() {
        let pool = pool_of(&[1, 2]);
        let why = race_with(&pool, pretend).await.err().unwrap();
        assert_eq!((&*why, pool.lock().connections()), ("no target answers; 127.0.0.1:1: timed out", 0));
    }
}
