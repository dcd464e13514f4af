//! Stopping in the order that harms no relation.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::generation::Generation;
use super::plan::AcceptTarget;
use super::{Gateway, Running, credentials};
use crate::controller::Phase;

/// A consumer that has just been given a challenge is about to ask for its discharge.
const LAST_DISCHARGES: Duration = Duration::from_secs(1);
/// For an export's newest connections. An importer waits longer than this for its next link.
const LAST_CONNECTIONS: Duration = Duration::from_secs(1);
/// Kept back from `drain_timeout` for closing whatever has not finished by itself.
const CLOSE_RESERVE: Duration = Duration::from_secs(1);

impl Gateway {
    pub async fn drain(&self) {
        let running = &self.0;
        running.process.forwards.start_drain();
        running.is_draining.store(true, Relaxed);
        let _changing = running.changing.lock().await;
        let (generation, proxy) = (running.current(), &running.process.proxy);
        let limit = generation.config.limits.drain_timeout;
        let deadline = Instant::now() + limit;
        let had_consumers = !proxy.relays.is_empty();
        tracing::info!(connections = running.process.connections.open(), "draining");

        generation.acceptors().for_each(|acceptor| acceptor.drain());
        generation.links.values().for_each(|link| link.drain());
        generation.backends.values().for_each(|backend| backend.set_phase(Phase::Draining));
        proxy.relays.close();
        proxy.requests.close();
        let reserve = CLOSE_RESERVE.min(limit / 2);
        let relays = async {
            let have_ended = timeout_at(deadline - reserve, proxy.relays.wait()).await.is_ok();
            (have_ended, Instant::now())
        };
        let forwards = timeout_at(deadline - reserve, async {
            running.close_site_ports(&generation).await;
            running.process.forwards.awaited.wait().await;
        });
        let ((relays_have_ended, last_challenge), forwards) = tokio::join!(relays, forwards);
        let has_finished = relays_have_ended && forwards.is_ok();

        generation.backends.values().for_each(|backend| backend.set_phase(Phase::Stopped));
        generation.sites.values().for_each(|site| site.close());
        let is_for_controllers_or_sites = |address| {
            matches!(
                generation.listeners.get(&address).map(|listener| &listener.target),
                Some(
                    AcceptTarget::Controllers { .. }
                        | AcceptTarget::Links { role: "hub", .. }
                        | AcceptTarget::SitePort { .. }
                )
            )
        };
        let discharges = timeout_at(deadline, async {
            proxy.relays.wait().await;
            if had_consumers {
                sleep_until((last_challenge + LAST_DISCHARGES).min(deadline - reserve / 2)).await;
            }
            generation.links.values().for_each(|link| link.close());
            running.sockets.close_where(is_for_controllers_or_sites).await;
            proxy.requests.wait().await;
        });
        let has_finished = discharges.await.is_ok() && has_finished;

        // Last, because no successor can serve these ports while this process lives.
        running.sockets.close_where(|address| address != generation.config.admin_listen).await;
        if !generation.exports.is_empty() {
            // Behind one address, an importer has no other replica to prefer, so connections come to the last.
            generation.exports.values().for_each(|export| export.stop_answering());
            let end = (Instant::now() + LAST_CONNECTIONS).min(deadline - reserve / 2);
            let _ = timeout_at(end, running.process.forwards.late.wait()).await;
        }
        generation.services.values().for_each(|service| service.close());
        generation.exports.values().for_each(|export| export.close());
        generation.importer.iter().for_each(|importer| importer.close());
        generation.service_importer.iter().for_each(|importer| importer.close());
        // The links stay until the other ends have all that was written to their streams.
        let close_export_links = || generation.exports.values().for_each(|export| export.acceptor.close());
        if timeout_at(deadline, running.process.forwards.all_ended(close_export_links)).await.is_err()
            || !has_finished
        {
            tracing::warn!("limits.drain_timeout ran out, so unfinished connections were closed");
        }
        generation.acceptors().for_each(|acceptor| acceptor.close());
        running.sockets.close_where(|_| true).await;
        credentials::flush(running.clone()).await;
        tracing::info!("stopped");
    }
}

impl Running {
    /// Closes each of a hub's ports once its relays have ended and had time to ask for their discharges.
    async fn close_site_ports(&self, generation: &Generation) {
        let close = generation.listeners.iter().map(async |(&configured, listener)| {
            let AcceptTarget::SitePort { site, name } = &listener.target else { return };
            if generation.sites[site].relays_ended(name).await {
                sleep(LAST_DISCHARGES).await;
            }
            self.sockets.close_where(|address| address == configured).await;
        });
        join_all(close).await;
    }
}
