//! Which credentials the operator means. Nothing is guessed, because a wrong match leaves the real one valid.

use anyhow::{anyhow, bail};

use crate::credentials::Record;
use crate::juju::canonical_user;

/// Fewer digits would let a slip of the hand match someone else's.
const SHORTEST_PREFIX: usize = 6;
const MOST_SHOWN: usize = 20;
const SEE_LIST: &str = "`cmr-gateway credentials` lists them";

/// A label may be used again, so those that need no change are no rivals.
pub fn by_label(
    records: &[Record],
    label: &str,
    needs_change: impl Fn(&Record) -> bool,
) -> anyhow::Result<Record> {
    let labelled = records.iter().filter(|record| has_label(record, label));
    let (live, ended): (Vec<_>, Vec<_>) = labelled.partition(|record| needs_change(record));
    match (&live[..], ended.first()) {
        ([only], _) | ([], Some(only)) => Ok((*only).clone()),
        ([], None) => bail!("nothing was changed: no credential has that label; {}", hint(records, label)),
        _ => Err(several(&live)),
    }
}

pub fn by_prefix(records: &[Record], typed: &str) -> anyhow::Result<Record> {
    let prefix = typed.to_ascii_lowercase();
    let is_label = records.iter().any(|record| has_label(record, typed));
    if is_label || !is_prefix(&prefix) {
        bail!(
            "nothing was changed: --id takes {SHORTEST_PREFIX} to 32 hexadecimal digits of an id; {}",
            hint(records, typed)
        );
    }
    match Vec::from_iter(records.iter().filter(|record| record.id.starts_with(&prefix)))[..] {
        [only] => Ok(only.clone()),
        [] => bail!("nothing was changed: no id starts with {prefix}; {SEE_LIST}"),
        ref all => Err(several(all)),
    }
}

/// A user with no credential may be revoked beforehand, unless the name looks like something else.
pub fn by_user<'r>(
    records: &'r [Record],
    typed: &str,
    controller: &str,
    is_elsewhere: impl Fn(&str) -> bool,
) -> anyhow::Result<Vec<&'r Record>> {
    let user = canonical_user(typed);
    let matched: Vec<_> = records
        .iter()
        .filter(|record| has_user(record, &user) && !record.name.as_deref().is_some_and(&is_elsewhere))
        .collect();
    let mistake = if !matched.is_empty() || typed.to_ascii_lowercase().ends_with("@local") {
        return Ok(matched);
    } else if let Some(name) = user.strip_prefix("user-") {
        format!("{user} is a tag, so write --user {name}")
    } else if let Some(elsewhere) =
        records.iter().find(|record| has_user(record, &user) && !user.contains('@'))
    {
        format!("{user} has none on {controller}, but has {}", elsewhere.summary())
    } else if uuid::Uuid::try_parse(&user).is_ok()
        || records.iter().any(|record| has_label(record, typed) || has_id(record, &user))
    {
        format!("no credential is of such a user; {}", hint(records, typed))
    } else {
        return Ok(matched);
    };
    let certain = if user.contains('@') {
        String::new()
    } else {
        format!("\nIf you do mean this user, write {user}@local.")
    };
    bail!("nothing was changed: {mistake}{certain}")
}

fn is_prefix(text: &str) -> bool {
    (SHORTEST_PREFIX..=32).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn has_id(record: &Record, prefix: &str) -> bool {
    is_prefix(prefix) && record.id.starts_with(prefix)
}

fn has_label(record: &Record, label: &str) -> bool {
    record.label.as_deref().map(str::trim) == Some(label)
}

fn has_user(record: &Record, canonical: &str) -> bool {
    record.user.as_deref().is_some_and(|user| canonical_user(user) == canonical)
}

/// What `typed` is instead. It is never quoted, because it may be a whole token.
fn hint(records: &[Record], typed: &str) -> String {
    let lower = typed.to_lowercase();
    let is_any = |test: &dyn Fn(&Record) -> bool| records.iter().any(test);
    let of_offer = records.iter().filter(|record| {
        [record.offer.map(String::from), record.offer_url.clone(), record.target()]
            .contains(&Some(lower.clone()))
    });
    match Vec::from_iter(of_offer) {
        _ if is_any(&|record| has_label(record, typed)) => "that is a label, so use --label".into(),
        _ if is_any(&|record| has_id(record, &lower)) => "that is an id, so use --id".into(),
        _ if is_any(&|record| has_user(record, &lower)) => "that is a user, so use --user".into(),
        _ if typed.starts_with("eyJ") => "that is a whole token, so save it and use --file".into(),
        all if !all.is_empty() => format!("that is what these give access to:{}", lines(&all)),
        _ => SEE_LIST.into(),
    }
}

fn several(records: &[&Record]) -> anyhow::Error {
    anyhow!(
        "nothing was changed, because {} credentials match; give --id for one:{}",
        records.len(),
        lines(records)
    )
}

fn lines(records: &[&Record]) -> String {
    records.iter().take(MOST_SHOWN).map(|record| format!("\n  {}", record.summary())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credentials::Kind;

    const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";

    fn records() -> Vec<Record> {
        let grant = |(id, label): (&str, &str)| Record {
            label: Some(label.into()),
            user: Some("alice".into()),
            offer: OFFER.parse().ok(),
            ..Record::new(Kind::Grant, &format!("{id:0<32}"), Some("prod"))
        };
        [
            ("aaaaaa1", "shop"),
            ("aaaaaa2", "twice"),
            ("bbbbbb", "twice"),
            ("facade", "x"),
            ("cccccc", "facade"),
        ]
        .map(grant)
        .into()
    }

    #[test]
    fn a_label_means_the_one_credential_that_still_works() {
        let (records, none) = (records(), |_: &Record| true);
        assert_eq!(by_label(&records, "shop", none).unwrap(), records[0]);
        assert!(by_label(&records, "twice", none).unwrap_err().to_string().contains(&records[2].id));
        let revoked = |record: &Record| !records[..2].contains(record);
        assert_eq!(by_label(&records, "twice", revoked).unwrap(), records[2]);
        assert_eq!(by_label(&records, "shop", revoked).unwrap(), records[0]);
        assert!(by_label(&records, "alice", none).unwrap_err().to_string().contains("--user"));
    }

    #[test]
    fn anything_but_the_start_of_one_id_fails_and_says_what_it_is() {
        assert_eq!(by_prefix(&records(), "AAAAAA2").unwrap(), records()[1]);
        for (typed, expected) in [
            ("aaaaaa", "2 credentials match"),
            ("dddddd", "no id starts"),
            ("bb", "6 to 32"),
            ("", "6 to 32"),
            ("shop", "--label"),
            ("facade", "--label"),
            (OFFER, "these give access"),
            ("eyJhbGc.secret", "--file"),
        ] {
            let error = by_prefix(&records(), typed).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("secret"), "{typed}: {error}");
        }
    }

    #[test]
    fn a_user_that_looks_like_something_else_must_be_insisted_on() {
        let records = records();
        for (typed, count) in [("Alice", 5), ("bob", 0), ("user-alice@local", 0), ("shop@local", 0)] {
            assert_eq!(by_user(&records, typed, "prod", |_| false).unwrap().len(), count, "{typed}");
        }
        for (typed, controller, expected) in [
            ("user-alice", "prod", "--user alice"),
            ("shop", "prod", "--label"),
            ("bbbbbb", "prod", "--id"),
            (OFFER, "prod", "these give access"),
            ("alice", "staging", "none on staging"),
        ] {
            let error =
                by_user(&records, typed, controller, |name| name != controller).unwrap_err().to_string();
            assert!(error.contains(expected), "{typed}: {error}");
        }
    }
}
