//! Pods and commands on an API server in memory, with a paused clock.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::object::{ACCESS, ALL, Contents, MAX_BYTES, RECORDS, index_of_record, name, size};
use super::*;
use crate::access::{Access, AuditEvent, Author, Edit, Entries, Follower};
use crate::config::{Admitted, Location, Subject};
use crate::credentials::{Kind, Record};

const STATE: &str = "state";
const UUID: &str = "c0c0c0c0-0000-4000-8000-000000000001";

#[derive(Default)]
struct Server {
    objects: BTreeMap<String, Object>,
    writes: u64,
    is_hung: bool,
}

#[derive(Clone, Default)]
struct Fake(watch::Sender<Server>);

impl Fake {
    fn object(&self, name: &str) -> Object {
        self.0.borrow().objects.get(name).cloned().unwrap_or_default()
    }

    fn set(&self, name: &str, data: Data) {
        self.0.send_modify(|server| {
            server.writes += 1;
            server.objects.insert(name.into(), Object { revision: Some(server.writes.to_string()), data });
        });
    }

    fn delete(&self, index: usize) {
        self.0.send_modify(|server| _ = server.objects.remove(&name(STATE, index)));
    }

    async fn answer(&self) {
        tokio::task::yield_now().await;
        self.0.subscribe().wait_for(|server| !server.is_hung).await.unwrap();
    }

    fn holder_of(&self, text: &str) -> usize {
        ACCESS
            .into_iter()
            .find(|&index| self.object(&name(STATE, index)).data["entries"].contains(text))
            .unwrap()
    }
}

impl Objects for Fake {
    fn namespace(&self) -> &str {
        "test"
    }

    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Object, String>> {
        self.answer().map(|()| Ok(self.object(name))).boxed()
    }

    fn put<'a>(&'a self, name: &'a str, object: Object) -> BoxFuture<'a, Result<bool, String>> {
        assert!(object.data.values().map(String::len).sum::<usize>() < 1 << 20);
        let write = move |()| {
            Ok((self.object(name).revision == object.revision).then(|| self.set(name, object.data)).is_some())
        };
        self.answer().map(write).boxed()
    }

    fn watch(&self, name: &str) -> BoxStream<'static, Result<Object, String>> {
        let next = async |(fake, name, last): (Self, String, Option<Option<String>>)| {
            let revision = |server: &Server| server.objects.get(&name).and_then(|it| it.revision.clone());
            fake.0
                .subscribe()
                .wait_for(|server| !server.is_hung && Some(revision(server)) != last)
                .await
                .unwrap();
            let object = fake.object(&name);
            Some((Ok(object.clone()), (fake, name, Some(object.revision))))
        };
        stream::unfold((self.clone(), name.to_owned(), None), next).boxed()
    }
}

struct Cluster {
    fake: Fake,
    location: Location,
    _dir: tempfile::TempDir,
}

struct Pod {
    followed: Arc<Followed>,
    follower: Follower,
    _task: AbortOnDropHandle<()>,
}

/// Lets every task run until it has nothing left to do.
async fn settle() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}

impl Cluster {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let text = format!("[controllers.prod]\nuuid = '{UUID}'\n");
        let location = Location::parse(&text, &dir.path().join("gw.toml")).unwrap();
        std::fs::write(&location.path, text).unwrap();
        Self { fake: Fake::default(), location, _dir: dir }
    }

    async fn pod(&self) -> Pod {
        let (followed, fake) = (Followed::new(STATE), Arc::new(self.fake.clone()));
        let following = followed.clone();
        let task = AbortOnDropHandle::new(tokio::spawn(async move { following.follow_on(fake).await }));
        settle().await;
        Pod { followed, follower: Follower::default(), _task: task }
    }

    async fn snapshot(&self) -> Result<Snapshot, String> {
        Snapshot::read_on(Arc::new(self.fake.clone()), STATE).await
    }

    async fn edit(&self, edits: &[Edit]) -> Result<Vec<bool>, String> {
        let author = Author {
            by: "ann@cmr-gateway-5d8f7c9b6d-x2x9z".into(),
            at: format!("{:027}", fastrand::u64(..)),
        };
        let outcome = self.snapshot().await?.edit(&self.location, edits, &author, false).await;
        outcome.map(|outcome| outcome.is_new).map_err(|error| error.to_string())
    }

    /// What the pod enforces and audits, once it has caught up and saved its memory.
    async fn refresh(&self, pod: &mut Pod) -> (Arc<Access>, Vec<AuditEvent>) {
        let mut audited = Vec::new();
        settle().await;
        pod.followed.with_journal(&self.location, |journal| {
            pod.follower.refresh(journal, Entries::default(), |_, events| audited = events);
        });
        settle().await;
        (pod.follower.access.clone(), audited)
    }

    async fn in_new_pod(&self) -> Arc<Access> {
        self.refresh(&mut self.pod().await).await.0
    }
}

fn revoke(id: &str) -> Edit {
    Edit::Revoke(Subject::id(id))
}

fn lift(id: &str) -> Edit {
    Edit::Lift(Subject::id(id), BTreeSet::new())
}

fn fetched(number: u64) -> Record {
    let text = |text: &str| Some(text.to_owned());
    Record {
        label: text("the shop's database, in staging"),
        user: text("bob"),
        offer: UUID.parse().ok(),
        offer_url: text("admin/databases.postgresql"),
        issued: Some(1_800_000_000 + number),
        issuer: text("Bob@local"),
        key: text("0123456789abcdef"),
        digest: Some("d".repeat(32)),
        ..Record::new(Kind::Grant, &format!("{number:032x}"), Some("prod"))
    }
}

#[tokio::test(start_paused = true)]
async fn edits_at_once_all_land_are_audited_once_and_outlive_every_pod() {
    let cluster = Cluster::new();
    assert!(cluster.edit(&[revoke("a")]).await.unwrap_err().contains("namespace test has no such state"));
    let (mut pod, ids) = (cluster.pod().await, Vec::from_iter((0..16).map(|id| id.to_string())));
    let outcomes = join_all(ids.iter().map(async |id| cluster.edit(&[revoke(id)]).await)).await;
    assert_eq!(outcomes, vec![Ok(vec![true]); 16]);
    assert_eq!(cluster.edit(&[revoke("0")]).await, Ok(vec![false]));
    let (access, audited) = cluster.refresh(&mut pod).await;
    assert!(audited.len() == 16 && audited.iter().all(|event| event.by.starts_with("ann@")));
    assert!(ids.iter().all(|id| access.is_revoked(id)));
    drop(pod);
    let (new, audited) = cluster.refresh(&mut cluster.pod().await).await;
    assert_eq!((new.digest(), audited), (access.digest(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn migrations_and_revocations_that_left_the_configuration_outlive_every_pod() {
    let (cluster, other) = (Cluster::new(), UUID.replace('1', "2").parse().unwrap());
    let text = std::fs::read_to_string(&cluster.location.path).unwrap();
    std::fs::write(&cluster.location.path, format!("revoked_ids = ['aa']\n{text}revoked_users = ['bob']"))
        .unwrap();
    let mut pod = cluster.pod().await;
    pod.follower.access.note_move(UUID.parse().unwrap(), UUID.parse().unwrap());
    cluster.refresh(&mut pod).await;
    assert!(cluster.edit(&[lift("aa")]).await.unwrap_err().contains("the configuration lists"));
    drop(pod);
    std::fs::write(&cluster.location.path, text).unwrap();
    let access = cluster.in_new_pod().await;
    assert!(access.is_revoked("aa") && access.check_user("bob", other, UUID.parse().ok()).is_err());
    cluster.edit(&[lift("aa")]).await.unwrap();
    assert!(!cluster.in_new_pod().await.is_revoked("aa"));
}

#[tokio::test(start_paused = true)]
async fn a_later_admission_corrects_an_earlier_one_and_none_passes_a_revocation() {
    let (cluster, id) = (Cluster::new(), "f".repeat(32));
    let admit = |user: &str| {
        let claims = Admitted {
            model: UUID.parse().unwrap(),
            offer: UUID.parse().unwrap(),
            user: user.into(),
            label: None,
        };
        [Edit::Admit { controller: UUID.parse().unwrap(), fingerprint: id.clone(), claims }]
    };
    cluster.pod().await;
    for (user, is_new) in [("ann", true), ("bob", true), ("bob", false), ("ann", true)] {
        assert_eq!(cluster.edit(&admit(user)).await, Ok(vec![is_new]));
        assert_eq!(cluster.in_new_pod().await.standing(&Subject::id(&id)).admitted[0].user, user);
    }
    cluster.edit(&[revoke(&id)]).await.unwrap();
    assert!(cluster.edit(&admit("eve")).await.unwrap_err().contains("is revoked"));
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_lost_with_every_pod_keeps_new_pods_closed_until_it_is_given_up() {
    let cluster = Cluster::new();
    cluster.pod().await;
    cluster.edit(&[revoke("aa")]).await.unwrap();
    let index = cluster.fake.holder_of("aa");
    cluster.fake.delete(index);
    let mut pod = cluster.pod().await;
    assert!(!cluster.refresh(&mut pod).await.0.is_known);
    assert!(pod.followed.problems()[1].contains("--from-literal=forget=revocations"));
    cluster.fake.set(&name(STATE, index), [("forget".into(), "revocations".into())].into());
    assert!(cluster.refresh(&mut pod).await.0.is_known && pod.followed.problems().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_edited_or_newer_object_lifts_nothing_and_is_never_overwritten() {
    for (key, from, to, expected) in
        [("entries", "aa", "ab", "edited by hand"), ("version", "1", "2", "newer format")]
    {
        let cluster = Cluster::new();
        let mut pod = cluster.pod().await;
        cluster.edit(&[revoke("aa")]).await.unwrap();
        cluster.refresh(&mut pod).await;
        let index = cluster.fake.holder_of("revoked");
        let mut data = cluster.fake.object(&name(STATE, index)).data;
        data.insert(key.into(), data[key].replace(from, to));
        cluster.fake.set(&name(STATE, index), data.clone());
        cluster.edit(&[revoke("bb")]).await.unwrap();
        let (access, _) = cluster.refresh(&mut pod).await;
        assert!(
            access.is_revoked("aa")
                && access.is_revoked("bb")
                && pod.followed.problems()[0].contains(expected)
        );
        assert!(!cluster.in_new_pod().await.is_known);
        assert_eq!(cluster.fake.object(&name(STATE, index)).data, data);
        cluster.fake.delete(index);
        assert!(cluster.in_new_pod().await.is_revoked("aa"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_hangs_is_a_problem_until_it_answers_and_loses_nothing() {
    let cluster = Cluster::new();
    let mut pod = cluster.pod().await;
    cluster.edit(&[revoke("aa")]).await.unwrap();
    settle().await;
    cluster.fake.0.send_modify(|server| server.is_hung = true);
    pod.followed.add_records(vec![fetched(1)], false);
    assert!(cluster.edit(&[revoke("bb")]).await.unwrap_err().contains("did not answer"));
    assert!(!cluster.in_new_pod().await.is_known);
    assert!(cluster.refresh(&mut pod).await.0.is_revoked("aa"));
    assert!(pod.followed.problems()[0].contains("enforces what it last read"));
    cluster.fake.0.send_modify(|server| server.is_hung = false);
    tokio::time::sleep(CALL_TIMEOUT).await;
    assert_eq!(pod.followed.problems(), [""; 0]);
    assert_eq!(cluster.snapshot().await.unwrap().records().records, [fetched(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_first_use_is_written_and_the_next_uses_are_not() {
    let (cluster, used) = (Cluster::new(), |time| vec![Record { last_used: Some(time), ..fetched(1) }]);
    let pods = [cluster.pod().await, cluster.pod().await];
    snapshot::record_on(&cluster.fake, STATE, Record { digest: None, ..fetched(1) }).await.unwrap();
    let before = cluster.fake.0.borrow().writes;
    for time in 1000..1100 {
        pods[time as usize % 2].followed.add_records(used(time), false);
        settle().await;
    }
    assert_eq!(cluster.fake.0.borrow().writes, before + 1);
    cluster.fake.delete(index_of_record(&fetched(1).id));
    settle().await;
    assert_eq!(cluster.snapshot().await.unwrap().records().records, used(1000));
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_records_and_as_many_revocations_fit() {
    let (cluster, records) = (Cluster::new(), Vec::from_iter((0..10_000).map(fetched)));
    let mut pod = cluster.pod().await;
    for records in records.chunks(2_500) {
        cluster.edit(&Vec::from_iter(records.iter().map(|record| revoke(&record.id)))).await.unwrap();
    }
    pod.followed.add_records(records.clone(), false);
    let (access, _) = cluster.refresh(&mut pod).await;
    assert!(records.iter().all(|record| access.is_revoked(&record.id)) && pod.followed.problems().is_empty());
    let stored = cluster.snapshot().await.unwrap().records();
    assert_eq!((stored.records.len(), stored.warnings.len()), (10_000, 0));
}

#[test]
fn grants_that_are_only_fetched_push_out_no_other_record() {
    let (issued, used) =
        (Record { issuer: Some("ann@gw".into()), ..fetched(0) }, Record { last_used: Some(1), ..fetched(1) });
    let mut contents = Contents::default();
    contents.add_records([issued, used].into_iter().chain((2..4_000).map(fetched)));
    assert!(size(&contents) <= MAX_BYTES + 100);
    assert_eq!(
        [0, 1, 2, 3_999].map(|it| contents.records.contains_key(&fetched(it).id)),
        [true, true, false, true]
    );
}

#[test]
fn version_1_is_read() {
    let change =
        |action| format!(r#"{{"action":"{action}","subject":{{"id":"aa"}},"by":"ann","at":"t","lifts":[]}}"#);
    let claims = format!(r#"{{"model":"{UUID}","offer":"{UUID}","user":"bob","label":null}}"#);
    let text = format!(
        r#"{{"access":[{{"change":{}}},{{"admission":{{"change":{},"controller":"{UUID}","claims":{claims}}}}},
            {{"remembered":[{{"user":"bob","controller":"{UUID}"}},""]}},{{"moved":["{UUID}","{UUID}"]}},{{"logged":"t aa"}}],
            "records":{{"aa":{{"id":"aa","kind":"site"}}}}}}"#,
        change("revoked"),
        change("admitted")
    );
    let contents: Contents = serde_json::from_str(&text).unwrap();
    assert_eq!((contents.access.len(), contents.records.len()), (5, 1));
    assert_eq!(Contents::decode(&contents.encode()), Ok(contents));
    // The first byte of SHA-256("abc") is 0xba.
    assert_eq!(name(STATE, index_of_record("abc")), "state-records-2");
}

#[derive(Clone, Debug)]
enum Step {
    Revoke(u8),
    Undo(u8),
    Delete(usize),
    DeleteAll,
    /// Every object is put back as it was after an earlier step.
    RollBack(prop::sample::Index),
    Restart(usize),
    RestartBoth,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..3u8).prop_map(Step::Revoke),
        3 => (0..3u8).prop_map(Step::Undo),
        2 => (0..RECORDS.end).prop_map(Step::Delete),
        1 => Just(Step::DeleteAll),
        2 => any::<prop::sample::Index>().prop_map(Step::RollBack),
        2 => (0..2usize).prop_map(Step::Restart),
        1 => Just(Step::RestartBoth),
    ];
    prop::collection::vec(step, 1..16)
}

async fn check_two_pods(steps: Vec<Step>) {
    let (cluster, mut revoked) = (Cluster::new(), BTreeSet::new());
    let (a, b) = tokio::join!(cluster.pod(), cluster.pod());
    let (mut pods, mut backups) = ([a, b], Vec::new());
    for step in steps {
        backups.push(cluster.fake.0.borrow().objects.clone());
        match step {
            Step::Revoke(id) => {
                assert_eq!(cluster.edit(&[revoke(&id.to_string())]).await, Ok(vec![revoked.insert(id)]))
            }
            Step::Undo(id) => {
                assert_eq!(cluster.edit(&[lift(&id.to_string())]).await, Ok(vec![revoked.remove(&id)]))
            }
            Step::Delete(index) => cluster.fake.delete(index),
            Step::DeleteAll => ALL.for_each(|index| cluster.fake.delete(index)),
            Step::RollBack(to) => {
                to.get(&backups).iter().for_each(|(name, it)| cluster.fake.set(name, it.data.clone()))
            }
            Step::Restart(which) => pods[which] = cluster.pod().await,
            Step::RestartBoth => {
                drop(pods);
                pods = [cluster.pod().await, cluster.pod().await];
            }
        }
        for pod in &mut pods {
            let (access, _) = cluster.refresh(pod).await;
            assert_eq!(
                BTreeSet::from_iter((0..3).filter(|id: &u8| access.is_revoked(&id.to_string()))),
                revoked
            );
            assert!(
                access.is_known
                    && pod.followed.problems().is_empty()
                    && pod.follower.status.problems.is_empty()
            );
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..Config::default() })]

    #[test]
    fn two_pods_refuse_exactly_what_was_revoked_and_nobody_has_undone(steps in steps()) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(check_two_pods(steps));
    }
}
