//! Finds a caller a target that answers.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::pool::Pool;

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
    race_with(pool, |address| connect(address, timeout)).await
}

pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    tokio::time::timeout(timeout, TcpStream::connect(address)).await.unwrap_or_else(|_| {
        let waited = humantime::format_duration(timeout);
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {waited}")))
    })
}

async fn race_with<T, F: Future<Output = io::Result<T>>>(
    pool: &Mutex<Pool>,
    connect: impl Fn(SocketAddr) -> F,
) -> Result<(T, Lease<'_>), String> {
    let (mut tried, mut attempts) = (Vec::new(), FuturesUnordered::new());
    let mut why = "no target has an address that may be dialled".to_owned();
    loop {
        let next = pool.lock().pick(&tried);
        if let Some(address) = next {
            tried.push(address);
            let (attempt, lease) = (connect(address), Lease { pool, address });
            attempts.push(async move { (attempt.await, lease) });
        }
        match tokio::time::timeout(HEDGE, attempts.next()).await {
            Err(_still_silent) => {}
            Ok(None) => return Err(why),
            Ok(Some((Ok(stream), lease))) => {
                for outrun in tried.iter().take_while(|address| **address != lease.address) {
                    pool.lock().suspect(*outrun);
                }
                return Ok((stream, lease));
            }
            Ok(Some((Err(error), lease))) => {
                why = format!("no target answers; {}: {error}", lease.address);
                pool.lock().record(lease.address, Some(error.to_string()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::controller::upstream::Resolution;

    /// Port 1 is silent, port 2 refuses, and any other answers.
    async fn pretend(address: SocketAddr) -> io::Result<()> {
        match address.port() {
            1 => tokio::time::timeout(Duration::from_secs(2), std::future::pending()).await?,
            2 => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => Ok(()),
        }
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
