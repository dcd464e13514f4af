//! Relation data through the gateway: rewrites in both directions, and findings where one is missing.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::*;

/// A service, and a rule for the scene's first offer that `rule` completes.
async fn configure(scene: &Scene, workload: &Server, rule: &str) {
    let tables = format!(
        "[services.pg]\ntargets = [\"{}\"]\nlisten = \"127.0.0.2:0\"\nadvertise = \"pg.test:6432\"\n\
         allow_from = [\"127.0.0.0/8\"]\n[[rewrites]]\noffer = \"{}\"\n{rule}",
        workload.address(),
        scene.offer().uuid,
    );
    scene.gateway.folder.configure(&controller("prod", &scene.offerer, &tables));
    scene.gateway.reload().await.unwrap();
    scene.gateway.add_routes(&scene.gateway.routes);
}

const HOSTS: &str = r#"service = "pg"
keys = ["endpoints", "ingress-address", "private-address"]
from = ["10.0.0.0/24"]
"#;

fn workload() -> Server {
    Server::workload(Port::ANY_ON_LOOPBACK, "postgres").unwrap()
}

async fn findings(scene: &Scene) -> Vec<Value> {
    scene.gateway.status().await["findings"].as_array().unwrap().clone()
}

async fn kinds(scene: &Scene) -> Vec<String> {
    findings(scene).await.iter().map(|finding| finding["kind"].as_str().unwrap().to_owned()).collect()
}

async fn egress_becomes(scene: &Scene, relation: &Relation, unit: u64, expected: &str) {
    let arrived = |joined: &Joined| joined.data.get_unit(unit, "egress-subnets") == Some(expected);
    until(expected, || scene.offerer.history().relations.get(relation.token()).is_some_and(arrived)).await;
}

#[tokio::test]
async fn a_new_rule_reaches_its_offers_relations_and_disturbs_no_other() {
    let (scene, workload) = (Scene::start("").await, workload());
    scene.offerer.edit(|world| _ = world.add_offer("db", "cache"));
    let (_saas, relation) = scene.relate().await;
    let (bystander, details) =
        (scene.gateway.consumer(), scene.gateway.folder.grant("prod", "admin/db.cache", &[]).await);
    let (_other_saas, other) = relate(&scene.offerer, &bystander, &details).await;

    configure(&scene, &workload, HOSTS).await;
    until("the new address", || relation.view().data.get("endpoints") == Some("pg.test:6432")).await;
    assert_eq!(relation.view().data.get_unit(0, "ingress-address"), Some("pg.test"));
    assert_eq!(scene.gateway.routes.greeting("pg.test:6432").await.unwrap(), "postgres");

    exchange(&scene.offerer, &other, "after the reload").await;
    assert_eq!(
        (other.view().data.get("endpoints"), bystander.counts().restarts),
        (Some("10.0.0.20:5432"), 0)
    );
    let offers: Vec<_> = findings(&scene).await.iter().map(|finding| finding["offer"].clone()).collect();
    assert_eq!(offers, [details["offer"]["offer-uuid"].clone()]);
    assert_unharmed(&scene.consumer);
}

#[tokio::test]
async fn a_late_or_changed_egress_address_joins_the_rules() {
    let (scene, workload) = (Scene::start("").await, workload());
    configure(&scene, &workload, r#"egress = ["10.1.0.7/32", "source"]"#).await;
    let (_saas, relation) = scene.relate().await;
    relation.edit(|data| data.set_unit(1, "database", "app"));
    egress_becomes(&scene, &relation, 1, "10.1.0.7/32,127.0.0.1/32").await;
    for own in ["192.168.0.8/32", "192.168.0.9/32"] {
        relation.edit(|data| data.set_unit(1, "egress-subnets", own));
        egress_becomes(&scene, &relation, 1, &format!("{own},10.1.0.7/32,127.0.0.1/32")).await;
    }
    relation.publish_ingress(&["10.1.0.7/32"]).await.unwrap();
    assert_eq!(scene.offerer.history().relations[relation.token()].ingress, ["10.1.0.7/32", "127.0.0.1/32"]);
}

#[tokio::test]
async fn a_dry_run_is_in_the_status_and_once_in_the_log() {
    let (scene, workload) = (Scene::start("").await, workload());
    configure(&scene, &workload, &format!("{HOSTS}dry_run = true")).await;
    let (_saas, relation) = scene.relate().await;
    exchange(&scene.offerer, &relation, "again").await;
    assert_eq!(relation.view().data, scene.offer().data);

    let change = "10.0.0.20:5432 would become pg.test:6432";
    assert!(scene.gateway.folder.run(&["status"]).await.stdout.contains(change));
    let logged = scene.gateway.logged("dry run of a rewrite");
    assert_eq!(logged.iter().filter(|line| line["change"] == change).count(), 1);
}

#[tokio::test]
async fn findings_are_shown_everywhere_without_secrets_and_clear_themselves() {
    let scene = Scene::start("").await;
    let uri = format!("secret://{}/9m4e2mr0ui3e8a215n4g", scene.offer().model_uuid);
    let secret = Secret { revision: 1, data: [].into(), vault: Some("https://10.0.0.9:8200".into()) };
    scene.offerer.edit_offer("pg", |offer| {
        offer.data.set("uri", "pg://app:hunter2@pg-0.pg-endpoints.db.svc.cluster.local/app");
        offer.data.set("endpoints", "10.152.183.12:65535");
        offer.data.set("read-only-endpoints", "10.152.183.13:5432");
        offer.secrets.insert(uri.clone(), secret.clone());
    });
    let (_saas, relation) = scene.relate().await;
    relation.edit(|data| data.set_unit(1, "database", "app"));
    exchange(&scene.offerer, &relation, "with a new unit").await;
    relation.read_secret(&uri).await.unwrap();
    let all = [
        "cluster_internal_address",
        "private_address",
        "placeholder_port",
        "missing_egress_subnets",
        "unreachable_secret_backend",
    ];
    assert_eq!(kinds(&scene).await, all);

    let folder = &scene.gateway.folder;
    let brief = folder.run(&["status"]).await.stdout;
    assert!(brief.contains("status --snippets") && !brief.contains("[[rewrites]]"), "{brief}");
    assert!(brief.lines().all(|line| line.chars().count() <= 120), "{brief}");
    assert!(brief.find("\nFindings").unwrap() < brief.find("\nControllers").unwrap(), "{brief}");
    let page = scene.gateway.admin("/").await.1;
    assert!(page.contains("<details><summary>") && !page.contains('`'), "{page}");
    for shown in [
        folder.run(&["status", "--snippets"]).await.stdout,
        folder.run(&["doctor"]).await.stdout,
        scene.gateway.admin("/").await.1,
    ] {
        assert!(shown.contains("10.152.183.12:65535") && shown.contains("[[rewrites]]"), "{shown}");
        assert!(!shown.contains("hunter2") && !shown.contains("vault-token"));
    }
    assert!(!Value::from(scene.gateway.log()).to_string().contains("hunter2"));

    scene.offerer.edit_offer("pg", |offer| offer.data = Data::of_unit_at("203.0.113.20"));
    relation.edit(|data| _ = data.units.remove(&1));
    exchange(&scene.offerer, &relation, "mended").await;
    assert_eq!(kinds(&scene).await, ["unreachable_secret_backend"]);
}

#[tokio::test]
async fn a_secret_is_a_finding_until_a_rule_names_its_key() {
    let (scene, workload) = (Scene::start("").await, workload());
    let uri = format!("secret://{}/9m4e2mr0ui3e8a215n4g", scene.offer().model_uuid);
    let encoded = |address| BASE64_STANDARD.encode(format!("postgresql://app:hunter2@{address}/shop"));
    let secret =
        Secret { revision: 1, data: [("uris".into(), encoded("10.0.0.21:5432"))].into(), vault: None };
    scene.offerer.edit_offer("pg", |offer| {
        offer.data = Data::of_unit_at("10.0.0.20");
        offer.secrets.insert(uri.clone(), secret.clone());
    });
    let (_saas, relation) = scene.relate().await;
    relation.read_secret(&uri).await.unwrap();
    let found = findings(&scene).await;
    assert_eq!((found.len(), &found[0]["addresses"]), (1, &json!(["10.0.0.21:5432"])));
    assert!(!json!([found, scene.gateway.log()]).to_string().contains("hunter2"));

    configure(&scene, &workload, &HOSTS.replace("endpoints", "uris")).await;
    until("the reconnect", || relation.view().data.get_unit(0, "ingress-address") == Some("pg.test")).await;
    assert_eq!(relation.read_secret(&uri).await.unwrap()["content"]["data"]["uris"], encoded("pg.test:6432"));
    assert!(findings(&scene).await.is_empty());
}

#[tokio::test]
async fn offers_and_doctor_name_a_rule_whose_offer_is_gone() {
    const GONE: &str = "0ffe0ffe-0000-4000-8000-00000000dead";
    let (scene, workload) = (Scene::start("").await, workload());
    configure(&scene, &workload, &format!("{HOSTS}[[rewrites]]\noffer = '{GONE}'\negress = ['source']"))
        .await;
    let (folder, login) = (&scene.gateway.folder, ["--login=admin", "--password-file=password"]);
    folder.write("password", "admin-password\n");
    for command in [&["offers", "prod"][..], &["doctor", "--json"]] {
        let output = folder.run(&[command, &login].concat()).await;
        let said = output.stdout + &output.stderr;
        assert!(said.contains(&format!("rewrites[1] names offer {GONE}")), "{said}");
        assert!(!said.contains("rewrites[0]"), "{said}");
    }
    assert!(folder.run(&["doctor", "--json"]).await.stdout.contains("were not looked up"));
}
