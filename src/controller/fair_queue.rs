//! Shares one server, a controller, its discharger or a secret backend, between grants.
//!
//! A request first gets a share: each grant has a few, and gets new ones at a rate. It then takes a turn at the
//! server, where the grant with the fewest requests goes first. So a flood waits only behind itself.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::dial::{LifoSemaphore, Patience, QueueTime};
use crate::inspect::Credential;
use crate::net::{ClientPrefix, RateLimiter};
use crate::telemetry::{Reason, Refusal};

/// One grant has at most this fraction of the requests in flight.
const SHARES: usize = 4;
/// The most requests of one grant that wait or are in flight.
const MAX_PENDING: usize = 2048;
/// 50 requests a second, which renew 9,000 relations, after a burst of 500.
const COST: Duration = Duration::from_millis(20);
const BURST: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Tenant {
    Grant(String),
    /// With no grant, nothing that a caller claims can be trusted to tell it from others.
    ClientPrefix(ClientPrefix),
}

impl Tenant {
    pub fn of(credential: Option<&Credential>, source: IpAddr) -> Self {
        credential
            .and_then(Credential::grant)
            .map_or(Self::ClientPrefix(source.into()), |grant| Self::Grant(grant.id.clone()))
    }
}

#[derive(Default)]
pub struct FairQueue<const IN_FLIGHT: usize> {
    turns: LifoSemaphore,
    /// Each of a tenant's pending requests holds a reference, so the count of references is its load.
    shares: Mutex<HashMap<Tenant, Arc<LifoSemaphore>>>,
    rates: Mutex<RateLimiter<Tenant>>,
    on_the_wire: AtomicUsize,
}

impl<const IN_FLIGHT: usize> FairQueue<IN_FLIGHT> {
    /// Waits for one of the tenant's shares, with no rate and no bound: for a request that must not fail.
    pub async fn share(&self, tenant: &Tenant) -> impl Send + use<IN_FLIGHT> {
        let shares = self.shares_of(tenant);
        (shares.take(self.limit() / SHARES, &QueueTime::default()).await, shares)
    }

    /// [`Self::share`] at the tenant's rate, or a refusal if its own requests keep this one waiting.
    pub async fn paced_share(
        &self,
        tenant: &Tenant,
        deadline: Instant,
    ) -> Result<impl Send + use<IN_FLIGHT>, Refusal> {
        let busy =
            || Refusal::new(Reason::GrantBusy, "this grant has too many renewals or secret reads under way");
        if self.load(tenant) >= MAX_PENDING {
            return Err(busy());
        }
        let paced = async {
            let (share, now) = (self.share(tenant).await, Instant::now());
            let paid_at = self.rates.lock().charge(tenant.clone(), COST, now);
            if paid_at > now + BURST {
                sleep_until(paid_at - BURST).await;
            }
            share
        };
        timeout_at(deadline, paced).await.map_err(|_| busy())
    }

    /// Waits until the server may be asked once, by a request that holds a share.
    pub async fn turn(&self, tenant: &Tenant) -> impl Send + use<IN_FLIGHT> {
        self.turns.take_ranked(self.limit(), self.rank(tenant), &QueueTime::default()).await
    }

    /// A share and a turn, for a request that never gives up. Such requests go in order of arrival.
    pub async fn patient_turn(&self, tenant: &Tenant) -> impl Send + use<IN_FLIGHT> {
        let (wait, shares) = (QueueTime::new(Patience::Patient), self.shares_of(tenant));
        let share = shares.take(self.limit() / SHARES, &wait).await;
        (self.turns.take_ranked(self.limit(), self.rank(tenant), &wait).await, share, shares)
    }

    /// Allows so many more in flight, because those on the wire to a far server cost it nothing.
    pub fn set_on_the_wire(&self, requests: usize) {
        self.on_the_wire.store(requests, Relaxed);
    }

    /// The requests that wait or are in flight.
    pub fn pending(&self) -> usize {
        self.shares.lock().values().map(|shares| Arc::strong_count(shares) - 1).sum()
    }

    fn shares_of(&self, tenant: &Tenant) -> Arc<LifoSemaphore> {
        let mut all = self.shares.lock();
        if all.len() == all.capacity() {
            all.retain(|_, shares| Arc::strong_count(shares) > 1);
            let in_use = all.len();
            all.reserve(in_use);
        }
        all.entry(tenant.clone()).or_default().clone()
    }

    fn limit(&self) -> usize {
        IN_FLIGHT + self.on_the_wire.load(Relaxed)
    }

    fn rank(&self, tenant: &Tenant) -> u32 {
        self.load(tenant).max(1).ilog2()
    }

    fn load(&self, tenant: &Tenant) -> usize {
        self.shares.lock().get(tenant).map_or(0, |shares| Arc::strong_count(shares) - 1)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// How long one request took, of which `work` at the server.
    async fn request(queue: &FairQueue<32>, grant: usize, work: Duration) -> Option<Duration> {
        let (tenant, start) = (Tenant::Grant(grant.to_string()), Instant::now());
        let _share = queue.paced_share(&tenant, start + 10 * SECOND).await.ok()?;
        let _turn = queue.turn(&tenant).await;
        sleep(work).await;
        Some(start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn one_flood_delays_nobody_and_many_by_one_answer() {
        for (floods, longest) in [(1, SECOND), (20, 2 * SECOND)] {
            let queue = &FairQueue::default();
            let flood = join_all((0..floods * 100).map(|number| request(queue, number % floods, SECOND)));
            let others = join_all((0..8).map(async |number| {
                sleep(SECOND * number + SECOND / 2).await;
                request(queue, 1000 + number as usize, SECOND).await.unwrap()
            }));
            let (flood, others) = tokio::join!(flood, others);
            assert!(flood.contains(&None) && others.iter().all(|took| *took <= longest), "{others:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_grant_keeps_to_its_rate_and_its_queue_is_bounded() {
        let queue = &FairQueue::default();
        let start = Instant::now();
        let timed = async |_| (request(queue, 0, SECOND / 1000).await, start.elapsed());
        let outcomes = join_all((0..3000).map(timed)).await;
        let served = outcomes.iter().filter(|(took, _)| took.is_some()).count();
        assert!((990..=1010).contains(&served), "{served}");
        assert_eq!(outcomes.iter().filter(|(_, ended)| ended.is_zero()).count(), 3000 - MAX_PENDING);
    }

    #[tokio::test(start_paused = true)]
    async fn patient_requests_go_in_order_of_arrival_and_a_burst_waits_behind_itself() {
        let (queue, start) = (&FairQueue::<32>::default(), Instant::now());
        let began = async |grant: usize| {
            let _turn = queue.patient_turn(&Tenant::Grant(grant.to_string())).await;
            let began = start.elapsed().as_secs();
            sleep(SECOND).await;
            began
        };
        // In one task and one at a time, so that they arrive in this order.
        let arrive = async |(number, grant): (usize, usize)| {
            sleep(Duration::from_millis(number as u64)).await;
            began(grant).await
        };
        let began = join_all([0; 400].into_iter().chain(1..=96).enumerate().map(arrive)).await;
        let (burst, others) = began.split_at(400);
        assert!(burst.is_sorted() && others.is_sorted() && others[95] <= 3, "{began:?}");
        assert_eq!(queue.pending(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn idle_grants_are_forgotten() {
        let queue = FairQueue::default();
        for grant in 0..1000 {
            request(&queue, grant, SECOND).await.unwrap();
        }
        assert!(queue.shares.lock().len() < 8);
    }
}
