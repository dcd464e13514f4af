//! What counts as one caller, and how often or how long it may do something.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use tokio::time::Instant;

const MINUTE: Duration = Duration::from_secs(60);
const MAX_SOURCES: usize = 100_000;

/// An IPv4 address or an IPv6 /64, since whoever has one address of a /64 has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientPrefix(IpAddr);

impl From<IpAddr> for ClientPrefix {
    fn from(ip: IpAddr) -> Self {
        Self(match ip.to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & !u128::from(u64::MAX)).into(),
            ip => ip,
        })
    }
}

/// An allowance per minute for each source, all of which may be spent at once.
///
/// Unlike the usual rate-limiting crates, this limiter can refund, which counting only failures needs.
pub struct RateLimiter<K = ClientPrefix> {
    /// When each source's allowance is whole again.
    whole_at: HashMap<K, Instant>,
    next_sweep: Option<Instant>,
}

impl<K> Default for RateLimiter<K> {
    fn default() -> Self {
        Self { whole_at: HashMap::new(), next_sweep: None }
    }
}

impl<K: Hash + Eq> RateLimiter<K> {
    pub fn spend(&mut self, source: K, per_minute: u32, now: Instant) -> bool {
        let Some(whole_at) = self.entry(source, now) else { return true };
        let after = (*whole_at).max(now) + cost(per_minute);
        let is_allowed = after <= now + MINUTE;
        if is_allowed {
            *whole_at = after;
        }
        is_allowed
    }

    pub fn refund(&mut self, source: K, per_minute: u32) {
        if let Some(whole_at) = self.whole_at.get_mut(&source) {
            *whole_at = whole_at.checked_sub(cost(per_minute)).unwrap_or(*whole_at);
        }
    }

    /// For what is paid for afterwards and never refused. Returns when the allowance is whole again, which is
    /// later for each charge, so those who wait for it take turns.
    pub fn charge(&mut self, source: K, cost: Duration, now: Instant) -> Instant {
        let Some(whole_at) = self.entry(source, now) else { return now + cost };
        *whole_at = ((*whole_at).max(now) + cost).min(now + MINUTE);
        *whole_at
    }

    /// `None` if the table is full. Refusing newcomers then would let a flood of sources lock everyone out.
    fn entry(&mut self, source: K, now: Instant) -> Option<&mut Instant> {
        if self.next_sweep.is_none_or(|sweep| now >= sweep) {
            self.whole_at.retain(|_, whole_at| *whole_at > now);
            self.whole_at.shrink_to_fit();
            self.next_sweep = Some(now + Duration::from_secs(10));
        }
        let has_room = self.whole_at.len() < MAX_SOURCES || self.whole_at.contains_key(&source);
        has_room.then(|| self.whole_at.entry(source).or_insert(now))
    }
}

fn cost(per_minute: u32) -> Duration {
    MINUTE / per_minute.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(text: &str) -> ClientPrefix {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn ipv6_counts_by_its_first_64_bits() {
        assert_eq!(source("2001:db8:0:1::1"), source("2001:db8:0:1:ffff::2"));
        assert_ne!(source("2001:db8:0:1::1"), source("2001:db8:0:2::1"));
        assert_eq!(source("::ffff:192.0.2.1"), source("192.0.2.1"));
        assert_ne!(source("::ffff:192.0.2.1"), source("::ffff:192.0.2.2"));
    }

    #[test]
    fn an_allowance_is_spent_refunded_and_regained() {
        let (mut rate_limiters, now, caller) = (RateLimiter::default(), Instant::now(), source("192.0.2.1"));
        assert_eq!((0..30).filter(|_| rate_limiters.spend(caller, 20, now)).count(), 20);
        assert!(rate_limiters.spend(source("192.0.2.2"), 20, now));
        rate_limiters.refund(caller, 20);
        assert_eq!((0..30).filter(|_| rate_limiters.spend(caller, 20, now)).count(), 1);
        assert_eq!((0..30).filter(|_| rate_limiters.spend(caller, 20, now + MINUTE / 2)).count(), 10);
    }

    #[test]
    fn sources_are_bounded_and_forgotten() {
        let (mut rate_limiters, now) = (RateLimiter::default(), Instant::now());
        for n in 0..MAX_SOURCES as u32 + 10 {
            assert!(rate_limiters.spend(IpAddr::V4(n.into()).into(), 20, now));
        }
        assert_eq!(rate_limiters.whole_at.len(), MAX_SOURCES);
        rate_limiters.spend(source("192.0.2.1"), 20, now + MINUTE);
        assert_eq!(rate_limiters.whole_at.len(), 1);
    }
}
