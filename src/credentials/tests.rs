use std::fs;

use super::history::MAX_RECORDS;
use super::*;

const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";

fn grant(number: usize, user: &str) -> Record {
    let record = Record::new(Kind::Grant, &format!("{number:032x}"), Some("prod"));
    Record { user: Some(user.into()), offer: OFFER.parse().ok(), ..record }
}

#[test]
fn a_damaged_record_is_named_and_the_others_are_read() {
    let dir = tempfile::tempdir().unwrap();
    let record = Record { label: Some("café".into()), issued: Some(7), ..grant(1, "bob") };
    issued::write(dir.path(), &record).unwrap();
    let path = dir.path().join(format!("{}.json", record.id));
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    for (name, text) in [
        ("cut.json", &text[..40]),
        ("id.json", &text.replace(&record.id, "shop")),
        ("newer.json", r#"{"version": 2}"#),
        ("README.md", "Ours."),
        ("._cut.json", "\0"),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let issued::Contents { records, warnings } = issued::read(dir.path());
    assert_eq!(records, [record]);
    let expected = ["cut.json is damaged", "id.json has no valid id", "newer.json is in a newer format"];
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    assert!(warnings.iter().zip(expected).all(|(warning, part)| warning.contains(part)), "{warnings:?}");
}

#[test]
fn grants_that_are_only_fetched_push_out_none_in_use() {
    let history = History::default();
    history.note_used(grant(0, "alice"), 1);
    (1..=MAX_RECORDS.get() + 5).for_each(|number| history.note_issued(grant(number, "mallory"), 2));
    let records = history.records();
    assert_eq!(records.len(), MAX_RECORDS.get() + 1);
    assert!(records.iter().any(|record| record.id == grant(0, "alice").id));
}

#[test]
fn news_is_saved_soon_and_a_later_use_seldom() {
    let (dir, history) = (tempfile::tempdir().unwrap(), History::default());
    history.note_issued(grant(1, "bob"), 100);
    history.note_used(grant(1, "bob"), 101);
    assert!(history.is_save_due(102));
    history.save(dir.path(), 102).unwrap();
    history.note_still_used(&grant(1, "bob").id, 160);
    assert!(!history.is_save_due(459) && history.is_save_due(460));
    history.save(dir.path(), 161).unwrap();

    let restarted = History::default();
    restarted.restore(History::read(dir.path()).unwrap());
    assert_eq!(restarted.records(), [Record { issued: Some(100), last_used: Some(160), ..grant(1, "bob") }]);
}

#[test]
fn the_list_merges_records_and_the_configuration_says_what_is_revoked() {
    let text = format!(
        "revoked_ids = ['{}']\n[controllers.prod]\nuuid = '{OFFER}'\naddresses = ['127.0.0.1:1']\n\
         ca_cert = 'system'\nadvertise = ['gw.example.com']\nlisten = '127.0.0.1:2'\nrevoked_users = ['eve']\n\
         admitted = [{{ fingerprint = '{}', model = '{OFFER}', offer = '{OFFER}', user = 'bob', label = 'old' }}]",
        grant(2, "").id,
        grant(4, "").id
    );
    let config = crate::config::parse(&text, "test.toml".as_ref()).unwrap();
    let records = [
        Record { issued: Some(5), offer_url: Some("admin/db.pg".into()), ..grant(1, "bob") },
        Record { last_used: Some(9), ..grant(1, "bob") },
        Record { last_used: Some(8), ..grant(1, "bob") },
        grant(2, "bob"),
        grant(3, "Eve@local"),
        Record { kind: Kind::Admitted, ..grant(5, "bob") },
    ];
    let listed = List::new(Some(&crate::access::Access::listed(&config)), records, Vec::new()).credentials;
    let states: Vec<_> = listed.iter().map(|c| (&c.record.id[31..], c.revoked)).collect();
    assert_eq!(states, [("1", false), ("4", false), ("2", true), ("3", true), ("5", true)]);
    assert_eq!((listed[0].record.issued, listed[0].record.last_used), (Some(5), Some(9)));
    assert!(listed[1].record.summary().ends_with("labelled \"old\", of user bob, for prod:admin/db.pg"));
}

#[test]
fn a_grant_that_one_replica_still_lets_in_is_not_revoked() {
    let answers = [(1, true), (1, false), (2, true), (2, true)];
    let answers = answers.map(|(number, revoked)| Listed { record: grant(number, "bob"), revoked });
    let listed = List::with_answers(None, [], answers.into(), Vec::new()).credentials;
    assert_eq!(
        Vec::from_iter(listed.iter().map(|c| (&c.record.id[31..], c.revoked))),
        [("1", false), ("2", true)]
    );
}
