//! Relations under one random fault after another. `tests/system/soak/run` runs this.

mod faults;
mod fleet;
mod models;
mod proxy;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::faults::Trouble;
use self::fleet::{Fleet, RELATIONS, Role};
use crate::harness::usage::need_open_files;

/// The allocator keeps much of what the worst burst needed, and bursts differ.
const MEMORY_LEEWAY_MIB: f64 = 16.0;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/soak/run"]
async fn relations_outlive_random_faults() {
    let setting =
        |name| std::env::var(name).expect("run this with tests/system/soak/run").parse::<u64>().unwrap();
    let (length, seed) = (Duration::from_secs(setting("SOAK_SECONDS")), setting("SOAK_SEED"));
    need_open_files(10_000);
    let (start, fleet) = (Instant::now(), Fleet::start().await);
    let mut soak = Soak { fleet, random: Rng::with_seed(seed), start, rounds: BTreeMap::new() };
    soak.fleet.converge().await;
    println!("seed {seed}: {RELATIONS} relations joined in {:.0?}", start.elapsed());

    // First the burst that takes the most memory: one gateway with every renewal of its consumer under way.
    soak.fleet.stop(Role::Spare, rustix::process::Signal::TERM).await;
    soak.round(Trouble::ControllerCutOff, Some(150)).await;
    soak.fleet.restart(Role::Spare).await;
    let before = soak.fleet.measure(Fleet::DESCRIPTORS_AT_REST).await;

    let mut deck = Vec::new();
    while start.elapsed() < length || soak.rounds.len() < Trouble::ALL.len() {
        if deck.is_empty() {
            deck.extend(Trouble::ALL);
            soak.random.shuffle(&mut deck);
        }
        // A relation can be suspended only while it registers, so each fault strikes then at first, and mostly later.
        let trouble = deck.pop().unwrap();
        let is_calm = soak.rounds.contains_key(&trouble) && soak.random.u8(..4) == 0;
        let moment = (!is_calm).then(|| soak.random.u64(1..RELATIONS as u64 / 2));
        soak.round(trouble, moment).await;
    }
    let after = soak.fleet.measure(Fleet::DESCRIPTORS_AT_REST).await;

    let [direct, linked] = soak.fleet.counts();
    println!("after {:.0?}, and {} discharges:", start.elapsed(), soak.fleet.offerer.history().discharges);
    println!("direct: {direct:?}\nlinked: {linked:?}\nrounds: {:?}", soak.rounds);
    println!("before: {before:.1?}\nafter:  {after:.1?}");
    soak.fleet.assert_unharmed();
    assert!(after.resident_mib <= before.resident_mib + MEMORY_LEEWAY_MIB, "memory has grown");
}

struct Soak {
    fleet: Fleet,
    random: Rng,
    start: Instant,
    rounds: BTreeMap<Trouble, u64>,
}

impl Soak {
    /// Strikes so many discharges into a reconnection of every relation, or else while all is calm.
    async fn round(&mut self, trouble: Trouble, moment: Option<u64>) {
        let when = if moment.is_some() { "while reconnecting" } else { "while calm" };
        print!("{:4} s  {trouble:?} {when}: ", self.start.elapsed().as_secs());
        if let Some(discharges) = moment {
            self.fleet.start_reconnecting(discharges).await;
        }
        trouble.strike(&mut self.fleet, &mut self.random).await;
        let mended = Instant::now();
        self.fleet.converge().await;
        self.fleet.assert_unharmed();
        println!("converged in {:.1?}", mended.elapsed());
        *self.rounds.entry(trouble).or_default() += 1;
    }
}
