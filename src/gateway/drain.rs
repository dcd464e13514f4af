//! Stopping in the order that harms no relation.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::Gateway;
use super::generation::Target;
use crate::proxy::Phase;

/// A consumer that has just been given a challenge is about to ask for its discharge.
const LAST_DISCHARGES: Duration = Duration::from_secs(1);
/// Kept back from `drain_timeout` for closing whatever has not finished by itself.
const LAST_WORDS: Duration = Duration::from_secs(1);

impl Gateway {
    pub async fn drain(&self) {
        let running = &self.0;
        running.is_draining.store(true, Relaxed);
        let _changing = running.changing.lock().await;
        let (generation, commons) = (running.current(), &running.lasting.commons);
        let limit = generation.config.limits.drain_timeout;
        let deadline = Instant::now() + limit;
        let had_consumers = !commons.relays.is_empty();
        tracing::info!(connections = running.admission.open(), "draining");

        generation.hub.iter().for_each(|hub| hub.drain());
        generation.sites.values().for_each(|site| site.drain());
        generation.backends.values().for_each(|backend| backend.set_phase(Phase::Draining));
        let is_service =
            |address| matches!(generation.doors.get(&address).map(|d| &d.target), Some(Target::Service(..)));
        running.sockets.close_where(is_service).await;
        for tracker in [&commons.relays, &commons.requests, &running.forwards] {
            tracker.close();
        }
        let finished = async { tokio::join!(commons.relays.wait(), running.forwards.wait()) };
        let has_finished = timeout_at(deadline - LAST_WORDS.min(limit / 2), finished).await.is_ok();

        generation.backends.values().for_each(|backend| backend.set_phase(Phase::Stopped));
        generation.services.values().for_each(|service| service.close());
        generation.hub.iter().for_each(|hub| hub.close());
        let rest = async {
            tokio::join!(commons.relays.wait(), running.forwards.wait());
            if had_consumers {
                sleep(LAST_DISCHARGES).await;
            }
            running.sockets.close_where(|address| address != generation.config.admin_listen).await;
            commons.requests.wait().await;
            join_all(generation.sites.values().map(|site| site.flush())).await;
        };
        if timeout_at(deadline, rest).await.is_err() || !has_finished {
            tracing::warn!("limits.drain_timeout ran out, so unfinished connections were closed");
        }
        running.sockets.close_where(|_| true).await;
        tracing::info!("stopped");
    }
}
