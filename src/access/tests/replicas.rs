//! Two replicas under random mishaps, against a model that numbers every revocation.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Two grants' ids, and the user bob.
const SUBJECTS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Revoke(usize),
    Undo(usize),
    /// The other replica's access file is copied to this one.
    Copy,
    /// Any earlier access file of either replica is.
    StaleCopy(prop::sample::Index),
    /// The gateway is stopped while it revokes and the file is rolled back.
    RevokeAndRollBack(usize),
    /// Each is followed by `init`, as the gateway advises.
    LoseAccessFile,
    LoseConfiguration,
    LoseMemory,
    /// The model moves from prod to next, and this replica sees the redirect.
    Migrate,
    Restart,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let step = prop_oneof![
        4 => (0..SUBJECTS).prop_map(Step::Revoke),
        3 => (0..SUBJECTS).prop_map(Step::Undo),
        3 => Just(Step::Copy),
        4 => any::<prop::sample::Index>().prop_map(Step::StaleCopy),
        1 => (0..SUBJECTS).prop_map(Step::RevokeAndRollBack),
        1 => Just(Step::LoseAccessFile),
        1 => Just(Step::LoseConfiguration),
        1 => Just(Step::LoseMemory),
        1 => Just(Step::Migrate),
        3 => Just(Step::Restart),
    ];
    prop::collection::vec((0..2usize, step), 1..30)
}

/// Revocations, each as its subject and its number.
type Numbered = BTreeSet<(usize, usize)>;

/// What an access file says.
#[derive(Clone, Default)]
struct Said {
    revoked: Numbered,
    undone: Numbered,
}

struct Modelled {
    replica: Replica,
    file: Said,
    /// What it has been told of, and has seen no undo of since.
    told: Numbered,
    saw_redirect: bool,
}

fn subject(index: usize) -> Subject {
    if index == 0 { user("bob") } else { Subject::id(&index.to_string()) }
}

impl Modelled {
    fn revoke(&mut self, index: usize, number: usize) {
        if self.replica.edit(&[Edit::Revoke(subject(index))]).unwrap() == [true] {
            self.file.revoked.insert((index, number));
        }
        self.told.extend(&self.file.revoked);
    }

    fn receive(&mut self, (text, said): (String, Said)) {
        self.replica.write("access.toml", &text);
        self.file = said;
    }

    fn snapshot(&self) -> (String, Said) {
        (self.replica.read("access.toml"), self.file.clone())
    }

    /// `init` writes back, as new revocations, those that the file lacks.
    fn init(&mut self, number: usize) {
        self.replica.restore(false).unwrap();
        let is_listed = |index: usize| self.file.revoked.iter().any(|(listed, _)| *listed == index);
        let carried: Vec<_> = self
            .told
            .iter()
            .filter(|(index, _)| !is_listed(*index))
            .map(|(index, _)| (*index, number))
            .collect();
        self.file.revoked.extend(carried);
    }

    fn check(&mut self) -> Result<(), TestCaseError> {
        self.replica.refresh();
        self.told = &(&self.told | &self.file.revoked) - &self.file.undone;
        let is_revoked = |index| self.told.iter().any(|(told, _)| *told == index);
        let lets_in = |id, user, issuer, on| self.replica.lets_in(&grant(id, user, issuer), on);
        for (index, id) in [(1, "1"), (2, "2")] {
            prop_assert_eq!([PROD, NEXT].map(|on| lets_in(id, "alice", None, on)), [!is_revoked(index); 2]);
        }
        prop_assert_eq!(lets_in("3", "bob", None, PROD), !is_revoked(0));
        prop_assert_eq!(lets_in("3", "bob", Some(PROD), NEXT), !is_revoked(0));
        prop_assert_eq!(lets_in("3", "bob", None, NEXT), !(is_revoked(0) && self.saw_redirect));
        let is_missing =
            |index: &usize| is_revoked(*index) && !self.file.revoked.iter().any(|(it, _)| it == index);
        prop_assert_eq!(self.replica.follower.status.missing, (0..SUBJECTS).filter(is_missing).count());
        Ok(())
    }
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_replica_refuses_exactly_what_it_was_told_of_and_nobody_has_undone(steps in steps()) {
        let mut both = [(); 2].map(|()| {
            Modelled { replica: Replica::with_access_file(), file: Said::default(), told: Numbered::new(), saw_redirect: false }
        });
        let mut copies = vec![both[0].snapshot()];
        for (number, (which, step)) in steps.into_iter().enumerate() {
            let (other, this) = (both[1 - which].snapshot(), &mut both[which]);
            match step {
                Step::Revoke(index) => this.revoke(index, number),
                Step::Undo(index) => {
                    this.replica.edit(&[lift(subject(index))]).unwrap();
                    this.file.undone.extend(this.told.iter().filter(|(told, _)| *told == index));
                    this.file.revoked.retain(|(listed, _)| *listed != index);
                }
                Step::Copy => this.receive(other),
                Step::StaleCopy(copy) => this.receive(copy.get(&copies).clone()),
                Step::RevokeAndRollBack(index) => {
                    let before = this.snapshot();
                    this.revoke(index, number);
                    this.receive(before);
                    this.replica.restart();
                }
                Step::LoseAccessFile => {
                    fs::remove_file(this.replica.path("access.toml")).unwrap();
                    this.file = Said::default();
                    this.replica.restart();
                    this.init(number);
                }
                Step::LoseConfiguration => {
                    let (path, text) = (this.replica.path("gw.toml"), this.replica.read("gw.toml"));
                    fs::remove_file(&path).unwrap();
                    let location = Location::parse(&text, &path).unwrap();
                    this.replica.follower.refresh(&Files(&location), Entries::default(), |_, _| {});
                    this.replica.write("gw.toml", &text);
                    this.init(number);
                    this.replica.restart();
                }
                Step::LoseMemory => fs::remove_dir_all(this.replica.path("state")).unwrap(),
                Step::Migrate => {
                    this.replica.follower.access.note_move(uuid(MODEL), uuid(PROD));
                    this.saw_redirect = true;
                }
                Step::Restart => drop(this.replica.restart()),
            }
            this.check()?;
            copies.push(this.snapshot());
        }
    }
}
