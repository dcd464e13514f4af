//! Relations under one random fault after another. `tests/soak/run` runs this.

mod cable;
mod estate;
mod faults;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::estate::{Estate, RELATIONS};
use self::faults::Trouble;
use crate::harness::usage::need_open_files;
use crate::harness::*;

/// The allocator keeps much of what the worst burst needed, and bursts differ.
const MEMORY_LEEWAY_MIB: f64 = 16.0;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/soak/run"]
async fn relations_outlive_random_faults() {
    let setting = |name| std::env::var(name).expect("run this with tests/soak/run").parse::<u64>().unwrap();
    let (length, seed) = (Duration::from_secs(setting("SOAK_SECONDS")), setting("SOAK_SEED"));
    need_open_files(10_000);
    let (start, estate) = (Instant::now(), Estate::start().await);
    let mut soak = Soak { estate, random: Rng::with_seed(seed), start, tallies: BTreeMap::new() };
    soak.estate.converge().await;
    println!("seed {seed}: {RELATIONS} relations joined in {:.0?}", start.elapsed());

    // First the burst that takes the most memory: one gateway holding every discharge request.
    soak.estate.stop_spare(rustix::process::Signal::TERM).await;
    soak.round(Trouble::ControllerCutOff, Some(150)).await;
    soak.estate.start_spare().await;
    let before = soak.estate.measure(Estate::DESCRIPTORS_AT_REST).await;

    let mut deck = Vec::new();
    while start.elapsed() < length || soak.tallies.len() < Trouble::ALL.len() {
        if deck.is_empty() {
            deck.extend(Trouble::ALL);
            soak.random.shuffle(&mut deck);
        }
        // A relation can be suspended only while it registers, so most faults strike then.
        let moment = (soak.random.u8(..4) > 0).then(|| soak.random.u64(1..2 * RELATIONS as u64));
        soak.round(deck.pop().unwrap(), moment).await;
    }
    let after = soak.estate.measure(Estate::DESCRIPTORS_AT_REST).await;

    let counts = soak.estate.consumer.counts();
    println!("after {:.0?}: {counts:?}", start.elapsed());
    soak.tallies.iter().for_each(|(trouble, tally)| println!("{trouble:?}: {tally:?}"));
    println!("before: {before:.1?}\nafter:  {after:.1?}");
    assert_eq!((counts.terminations, counts.losses), (0, 0), "terminations and losses");
    assert_eq!(counts.updaters_ended, 0, "the consumer no longer follows the gateway's addresses");
    assert!(after.resident_mib <= before.resident_mib + MEMORY_LEEWAY_MIB, "memory has grown");
    // A killed gateway takes the discharge requests that it holds with it, as a killed controller would.
    let excused = soak.tallies.remove(&Trouble::GatewayKilled).unwrap();
    assert_eq!(counts.suspensions, excused.suspensions, "suspensions that were not due to SIGKILL");
    assert!(soak.tallies.values().all(|tally| tally.failed_discharges == 0), "discharges have failed");
}

struct Soak {
    estate: Estate,
    random: Rng,
    start: Instant,
    tallies: BTreeMap<Trouble, Tally>,
}

#[derive(Debug, Default)]
struct Tally {
    rounds: u64,
    /// On the wrong call, each of these is a suspension.
    failed_discharges: u64,
    suspensions: u64,
}

impl Soak {
    /// Strikes so many discharges into a reconnection of every relation, or else while all is calm.
    async fn round(&mut self, trouble: Trouble, moment: Option<u64>) {
        let Counts { suspensions, .. } = self.estate.consumer.counts();
        if let Some(discharges) = moment {
            self.estate.start_reconnecting(discharges).await;
        }
        trouble.strike(&mut self.estate, &mut self.random).await;
        let mended = Instant::now();
        self.estate.converge().await;

        let suspensions = self.estate.consumer.counts().suspensions - suspensions;
        let when = if moment.is_some() { "while reconnecting" } else { "while calm" };
        println!(
            "{:4} s  {trouble:?} {when}: converged in {:.1?}, {suspensions} suspensions",
            self.start.elapsed().as_secs(),
            mended.elapsed(),
        );
        let tally = self.tallies.entry(trouble).or_default();
        tally.rounds += 1;
        tally.suspensions += suspensions;
        for (cause, count) in self.estate.consumer.take_failed_discharges() {
            println!("        {count} x {cause}");
            tally.failed_discharges += count;
        }
    }
}
