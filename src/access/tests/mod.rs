mod edits;
mod replicas;

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::config::{self, Action, Location};
use crate::juju::ModelUuid;
use crate::keys::Grant;

const PROD: &str = "c0c0c0c0-0000-4000-8000-000000000001";
const NEXT: &str = "c0c0c0c0-0000-4000-8000-000000000002";
const MODEL: &str = "11111111-1111-4111-8111-111111111111";
const FINGERPRINT: &str = "0123456789abcdef0123456789abcdef";

fn table(name: &str, uuid: &str) -> String {
    format!(
        "[controllers.{name}]\nuuid = '{uuid}'\naddresses = ['127.0.0.1:1']\nca_cert = 'system'\n\
         advertise = ['{name}.test']\nlisten = '127.0.0.1:2'\n"
    )
}

fn uuid<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn user(name: &str) -> Subject {
    Subject::User { user: name.into(), controller: uuid(PROD) }
}

fn revoke(id: &str) -> Edit {
    Edit::Revoke(Subject::id(id))
}

fn lift(subject: Subject) -> Edit {
    Edit::Lift(subject, BTreeSet::new())
}

fn admit(user: &str) -> Edit {
    let claims = Admitted { model: uuid(MODEL), offer: uuid(MODEL), user: user.into(), label: None };
    Edit::Admit { controller: uuid(PROD), fingerprint: FINGERPRINT.into(), claims }
}

fn grant(id: &str, user: &str, controller: Option<&str>) -> Grant {
    Grant {
        id: id.into(),
        model: uuid::<ModelUuid>(MODEL),
        offer: uuid(MODEL),
        user: user.into(),
        label: None,
        endpoints: Vec::new(),
        admitted: false,
        offer_url: None,
        replaces: None,
        controller: controller.map(uuid),
    }
}

/// Each is at an earlier time than the one before, since nothing may depend on the replicas' clocks.
fn author() -> Author {
    thread_local!(static CLOCK: Cell<u32> = const { Cell::new(u32::MAX) });
    Author { by: "ann".into(), at: format!("t{}", CLOCK.replace(CLOCK.get() - 1)) }
}

/// A gateway's folder, and the part of the gateway that follows it.
struct Replica {
    dir: TempDir,
    follower: Follower,
}

impl Replica {
    fn new(configuration: &str) -> Self {
        let replica = Self { dir: tempfile::tempdir().unwrap(), follower: Follower::default() };
        replica.write("gw.toml", configuration);
        replica
    }

    /// With the controllers prod and next.
    fn with_access_file() -> Self {
        let mut replica = Self::new(&format!(
            "access_file = 'access.toml'\n{}{}",
            table("prod", PROD),
            table("next", NEXT)
        ));
        replica.restore(true).unwrap();
        replica.refresh();
        replica
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn location(&self) -> Location {
        Location::read(&self.path("gw.toml")).unwrap()
    }

    fn edit(&self, edits: &[Edit]) -> Result<Vec<bool>, EditError> {
        Files(&self.location()).edit(edits, &author(), false).map(|outcome| outcome.is_new)
    }

    fn restore(&self, may_be_empty: bool) -> anyhow::Result<usize> {
        Files(&self.location()).restore(may_be_empty, &author())
    }

    fn refresh(&mut self) -> Vec<(Action, Subject, String)> {
        let (location, mut seen) = (self.location(), Vec::new());
        self.follower.refresh(&Files(&location), Entries::default(), |_, events| seen = events);
        seen.into_iter().map(|event| (event.action, event.subject, event.by)).collect()
    }

    fn restart(&mut self) -> Vec<(Action, Subject, String)> {
        self.follower = Follower::default();
        self.refresh()
    }

    fn lets_in(&self, grant: &Grant, controller: &str) -> bool {
        self.follower.access.check_grant(grant, uuid(controller)).is_ok()
    }
}

#[test]
fn each_change_is_audited_once_with_its_author_even_if_the_gateway_was_stopped() {
    let mut replica = Replica::with_access_file();
    replica.edit(&[revoke("aa"), admit("bob")]).unwrap();
    let by_ann = |action, id| (action, Subject::id(id), "ann".to_owned());
    assert_eq!(replica.restart(), [by_ann(Action::Revoked, "aa"), by_ann(Action::Admitted, FINGERPRINT)]);
    assert_eq!((replica.refresh(), replica.restart()), (vec![], vec![]));

    replica.edit(&[lift(Subject::id("aa"))]).unwrap();
    replica.write("gw.toml", &format!("revoked_ids = ['bb']\n{}", replica.read("gw.toml")));
    let events = replica.refresh();
    assert_eq!((events.len(), &events[0]), (2, &by_ann(Action::Lifted, "aa")));
    assert!(events[1].1 == Subject::id("bb") && events[1].2.contains("by hand"));
}

#[test]
fn a_revocation_applies_beside_any_mistake_in_a_file_that_is_toml() {
    for mistake in ["colour = 1", "revoked_ids = ['not an id']", "version = 2", "access_changes = 5"] {
        let mut replica = Replica::with_access_file();
        replica.write("access.toml", &format!("{mistake}\n[controllers.typo]\nrevoked_users = ['x']\n"));
        replica.write("gw.toml", &(replica.read("gw.toml") + "[unfinished"));
        replica.edit(&[revoke("aa"), Edit::Revoke(user("bob"))]).unwrap();
        replica.refresh();
        assert!(!replica.lets_in(&grant("aa", "alice", None), PROD), "{mistake}");
        assert!(!replica.lets_in(&grant("bb", "Bob@local", None), PROD), "{mistake}");
        assert!(replica.lets_in(&grant("bb", "alice", None), PROD), "{mistake}");
    }
}

#[test]
fn a_users_tag_revokes_that_user_until_it_is_undone() {
    let mut replica =
        Replica::new(&(table("prod", PROD) + "revoked_users = ['user-alice', 'user-bob@local']"));
    replica.refresh();
    let let_in = |replica: &Replica| {
        ["alice", "user-alice", "bob", "user-bob"].map(|it| replica.lets_in(&grant("a", it, None), PROD))
    };
    assert_eq!(let_in(&replica), [false, false, true, false]);
    replica.edit(&[lift(user("alice"))]).unwrap();
    replica.refresh();
    assert_eq!((let_in(&replica), replica.follower.status.missing), ([true, true, true, false], 0));
    replica.edit(&[Edit::Revoke(user("bob"))]).unwrap();
    replica.edit(&[lift(user("bob"))]).unwrap();
    replica.refresh();
    assert_eq!(let_in(&replica), [true, true, true, false]);
}

#[test]
fn a_user_stays_out_when_the_old_controller_leaves_the_configuration() {
    let mut replica = Replica::new(&(table("prod", PROD) + &table("next", NEXT)));
    replica.edit(&[Edit::Revoke(user("bob"))]).unwrap();
    replica.refresh();
    replica.write("gw.toml", &table("next", NEXT));
    replica.restart();
    assert!(replica.follower.status.problems[0].contains(&format!("--user bob --controller {PROD}")));
    replica.edit(&[Edit::Revoke(user("bob"))]).unwrap();
    fs::remove_dir_all(replica.path("state")).unwrap();
    replica.restart();
    assert_eq!(replica.follower.status.problems, [""; 0]);
    assert!(!replica.lets_in(&grant("a", "bob", Some(PROD)), NEXT));
    assert!(replica.lets_in(&grant("a", "bob", Some(NEXT)), NEXT));
}

#[test]
fn an_admission_follows_its_model_and_outlives_a_broken_file() {
    let mut replica = Replica::with_access_file();
    replica.edit(&[admit("bob")]).unwrap();
    replica.refresh();
    let admitted = Grant { admitted: true, ..grant(FINGERPRINT, "bob", None) };
    let other_model = Grant { model: uuid(NEXT), ..admitted.clone() };
    assert!(replica.lets_in(&admitted, NEXT) && !replica.lets_in(&other_model, NEXT));
    let sound = replica.read("access.toml");
    replica.write("access.toml", "[unfinished");
    replica.refresh();
    assert!(replica.lets_in(&admitted, NEXT));
    replica.write("access.toml", &sound);
    replica.edit(&[Edit::Revoke(user("bob"))]).unwrap();
    replica.refresh();
    assert!(!replica.lets_in(&admitted, NEXT));
}

#[test]
fn a_memory_that_cannot_be_read_is_a_problem_and_is_never_overwritten() {
    let mut replica = Replica::with_access_file();
    replica.write("state/access.json", r#"{"version": 2}"#);
    replica.edit(&[revoke("aa")]).unwrap();
    replica.restart();
    assert!(
        replica.follower.access.is_revoked("aa")
            && replica.follower.status.problems[0].contains("newer format")
    );
    assert_eq!(replica.read("state/access.json"), r#"{"version": 2}"#);
    fs::remove_file(replica.path("access.toml")).unwrap();
    assert!(replica.restore(false).unwrap_err().to_string().contains("--forget-revocations"));
    assert!(!replica.path("access.toml").exists());
}

#[test]
fn version_1_of_the_memory_is_read() {
    let mut replica = Replica::with_access_file();
    let text = format!(
        r#"{{"version":1,"revoked":[[{{"id":"aa"}},[""]],[{{"user":"bob","controller":"{PROD}"}},["t1"]]],
            "moves":{{"{MODEL}":["{PROD}"]}},"logged":[]}}"#
    );
    replica.write("state/access.json", &text);
    replica.restart();
    assert!(replica.follower.access.is_revoked("aa") && !replica.lets_in(&grant("bb", "bob", None), NEXT));
}
