use std::os::unix::fs::PermissionsExt;

use super::*;

const GRANT: &str = "grant prod:admin/db.pg --output pg.offer";

async fn folder_for(prod: &Offerer, extra: &str) -> Folder {
    let folder = Folder::new(&controller("prod", prod, extra)).await;
    write_store(&folder, &[("named-otherwise", prod)]);
    folder
}

#[tokio::test]
async fn offers_lists_uuids_and_what_is_allowed() {
    let prod = offerer(1);
    prod.edit(|world| world.add_offer("db", "redis").endpoints = vec!["cache\u{1b}[2J".into()]);
    let [pg, redis] = [0, 1].map(|index| prod.world().offers[index].uuid.clone());
    let folder = folder_for(&prod, &format!("allow_offers = [{pg:?}]")).await;
    for release in RELEASES {
        prod.edit(|world| world.release = release);
        let listed: Value = serde_json::from_str(&succeed(&folder, "offers prod --json").await).unwrap();
        let rows =
            [0, 1].map(|index| &listed["offers"][index]).map(|o| json!([o["url"], o["uuid"], o["allowed"]]));
        assert_eq!(
            rows,
            [json!(["prod:admin/db.pg", pg, true]), json!(["prod:admin/db.redis", redis, false])]
        );
    }
    let table = succeed(&folder, "offers prod").await;
    assert!(table.contains(&redis) && !table.contains('\u{1b}'), "{table}");
}

#[tokio::test]
async fn an_offer_file_is_private_audited_and_free_of_the_controllers_addresses() {
    let prod = offerer(1);
    prod.edit(|world| {
        world.release = Release::V2_9;
        world.spaces.push(Space { name: "ha".into(), cidrs: vec!["10.10.0.0/24".into()] });
    });
    let folder = folder_for(&prod, "").await;
    let output =
        folder.run(&["grant", "prod:db.pg", "-o", "pg.offer", "--user", "alice", "--label", "shop"]).await;
    let (text, file) = (folder.read("pg.offer"), read_json(&folder, "pg.offer"));
    assert_eq!(folder.path("pg.offer").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(file["external-controller"]["addrs"], json!(["prod.test:17070"]));
    assert_eq!(file["external-controller"]["ca-cert"], folder.read("keys/ca.pem"));
    assert!(!text.contains("10.10.0.") && !text.contains("127.0.0.1"), "{text}");

    let id = output.stdout.split(' ').nth(1).unwrap();
    assert!(
        ["grant issued", id, "alice", "shop"].iter().all(|word| output.stderr.contains(word)),
        "{output:?}"
    );
    assert!(!format!("{output:?}").contains(&grant_in(&file["macaroon"]).unwrap()));

    fail(&folder, GRANT, 2, "--force").await;
    assert_eq!(folder.read("pg.offer"), text);
    succeed(&folder, &format!("{GRANT} --force")).await;
    assert_ne!(folder.read("pg.offer"), text);
}

#[tokio::test]
async fn what_could_not_be_consumed_is_not_granted() {
    let prod = offerer(1);
    prod.edit(|world| world.add_offer("db", "redis").consumers.clear());
    let policy = format!("allow_offers = [{:?}]\nrevoked_users = [\"alice\"]", prod.world().offers[0].uuid);
    let folder = folder_for(&prod, &policy).await;
    for (flags, code, cause) in [
        ("prod:admin/db.redis", 1, "allow_offers"),
        ("prod:admin/db.pg --user Alice@local", 1, "revoked_users"),
        ("prod:admin/db.pg --user bob", 1, "juju grant bob consume admin/db.pg"),
        ("prod:admin/db.pg --endpoint admin", 2, "no endpoint"),
        ("prod:admin/db.pg:db", 2, "ends with an endpoint"),
        ("admin/db.pg", 2, "name the controller"),
        ("east:admin/db.pg", 2, "it has prod"),
    ] {
        fail(&folder, &format!("grant {flags} --output pg.offer"), code, cause).await;
    }
    assert!(!folder.path("pg.offer").exists());
}

#[tokio::test]
async fn a_password_file_stands_in_for_the_store() {
    let prod = offerer(1);
    let folder = Folder::new(&controller("prod", &prod, "")).await;
    fail(&folder, "offers prod", 1, "--password-file").await;
    let line = "offers prod --login alice --password-file password";
    for text in ["alice-password", "\u{feff}alice-password\r\n", "\nalice-password\n\n"] {
        folder.write("password", text);
        assert!(succeed(&folder, line).await.contains(OFFER_URL));
    }
    for (text, code, cause) in
        [("", 2, "one line"), ("alice\nalice-password", 2, "one line"), ("wrong", 1, "refused")]
    {
        folder.write("password", text);
        fail(&folder, line, code, cause).await;
    }
}

#[tokio::test]
async fn a_direct_file_names_usable_addresses_and_needs_no_keys() {
    let prod = offerer(2);
    let folder = folder_for(&prod, "").await;
    std::fs::remove_dir_all(folder.path("keys")).unwrap();
    fail(&folder, GRANT, 1, "cmr-gateway init").await;

    succeed(&folder, &format!("{GRANT} --direct")).await;
    let file = read_json(&folder, "pg.offer");
    assert_eq!(file["external-controller"]["addrs"], json!(prod.addresses()));
    assert_eq!(file["external-controller"]["ca-cert"], prod.ca_pem());
    assert_eq!(grant_in(&file["macaroon"]), None);

    succeed(&folder, &format!("{GRANT} --direct --force --address vpn.test")).await;
    assert_eq!(read_json(&folder, "pg.offer")["external-controller"]["addrs"], json!(["vpn.test:17070"]));
}

#[tokio::test]
async fn a_file_for_a_user_who_may_not_consume_comes_with_a_warning() {
    let prod = offerer(1);
    prod.edit(|world| {
        world.release = Release::V4_0;
        world.add_user("carol");
    });
    let folder = folder_for(&prod, "").await;
    for (user, is_warned) in [("alice", false), ("carol", true)] {
        let output = folder.run(&["grant", "prod:admin/db.pg", "-o", user, "--user", user]).await;
        assert!(output.code == Some(0) && folder.path(user).exists(), "{output:?}");
        assert_eq!(output.stderr.contains("warning"), is_warned, "{output:?}");
        let remedy = "does not let carol consume the offer; run `juju grant carol consume admin/db.pg`";
        assert_eq!(output.stderr.contains(remedy), is_warned, "{output:?}");
    }
}

#[tokio::test]
async fn a_labelled_grant_can_be_repeated_until_its_terms_differ() {
    let prod = offerer(1);
    prod.edit(|world| _ = world.add_offer("db", "redis"));
    let folder = folder_for(&prod, "").await;
    let line = format!("{GRANT} --label shop --json");
    let mut first: Value = serde_json::from_str(&succeed(&folder, &line).await).unwrap();
    assert_eq!(
        json!([first["user"], first["offer"], first["offer_url"], first["file"], first["changed"]]),
        json!(["admin", prod.world().offers[0].uuid, OFFER_URL, "pg.offer", true])
    );
    let text = folder.read("pg.offer");
    first["changed"] = false.into();
    assert_eq!(serde_json::from_str::<Value>(&succeed(&folder, &line).await).unwrap(), first);
    assert_eq!(folder.path("issued").read_dir().unwrap().count(), 1);

    fail(&folder, &line.replace("shop", "billing"), 2, "another label").await;
    fail(&folder, &line.replace("db.pg", "db.redis"), 2, "another offer").await;
    fail(&folder, &format!("{line} --user alice"), 2, "another user").await;
    folder.edit(|config| config["controllers"]["prod"]["advertise"] = "moved.test".into());
    fail(&folder, &line, 2, "other addresses").await;
    succeed(&folder, "revoke --file pg.offer").await;
    fail(&folder, &line, 2, "is revoked").await;
    assert_eq!(folder.read("pg.offer"), text);
}
