use super::*;

const CONSUME: &str = "consume pg.offer --model west:shop";

/// A folder with two offer files and a store, and no gateway's configuration or keys.
async fn consumers_side() -> (Offerer, Folder) {
    let prod = offerer(1);
    prod.edit(|world| world.add_offer("db", "redis").egress.clear());
    let gateway = Folder::new(&controller("prod", &prod, "")).await;
    let (west, folder) = (consuming_controller(), Folder::empty());
    for name in ["pg", "redis"] {
        let file = gateway.grant("prod", &format!("admin/db.{name}"), &[]).await;
        folder.write(&format!("{name}.offer"), &file.to_string());
    }
    write_store(&folder, &[("west", &west)]);
    (west, folder)
}

#[tokio::test]
async fn it_shows_what_it_would_do_and_waits_for_consent() {
    let (west, folder) = consumers_side().await;
    let output = folder.run(&["consume", "pg.offer", "--model", "west:admin/shop"]).await;
    let tag = read_json(&folder, "pg.offer")["external-controller"]["controller-tag"].take();
    for shown in
        [&tag.as_str().unwrap()["controller-".len()..], "prod.test:17070", "CA SHA-256", "Every SAAS"]
    {
        assert!(output.stdout.contains(shown), "{shown}: {output:?}");
    }
    assert!(output.code == Some(2) && output.stderr.contains("--yes"), "{output:?}");
    assert!(west.history().calls_named("Application.Consume").is_empty());
}

#[tokio::test]
async fn a_saas_is_reused_only_for_the_same_offer() {
    let (west, folder) = consumers_side().await;
    assert!(succeed(&folder, &format!("{CONSUME} --as db --yes")).await.contains("juju integrate"));
    let saas = west.history().saas.clone();
    assert_eq!(saas["db"]["offer-url"], "prod:admin/db.pg");
    assert!(succeed(&folder, &format!("{CONSUME} --as db --yes")).await.contains("cmr-gateway admit"));
    fail(&folder, "consume redis.offer --model west:shop --as db --yes", 1, "choose another name").await;
    assert_eq!(west.history().calls_named("Application.Consume").len(), 2);
    assert_eq!(west.history().saas, saas);
}

#[tokio::test]
async fn the_model_comes_from_the_cache_unless_that_is_stale() {
    let (west, folder) = consumers_side().await;
    let shop = west.world().models.pop().unwrap().uuid;
    for (cached, listings) in [(shop.as_str(), 0), ("0de10de1-0000-4000-8000-000000000001", 1)] {
        let models = json!({"controllers": {"west": {"models": {"admin/shop": {"uuid": cached}}}}});
        folder.write("juju/models.yaml", &models.to_string());
        succeed(&folder, &format!("{CONSUME} --yes --move")).await;
        assert_eq!(west.history().calls_named("ModelManager.ListModels").len(), listings);
        assert_eq!(
            west.history().calls_named("Application.Consume").pop().unwrap().path,
            format!("/model/{shop}/api")
        );
    }
    fail(&folder, "consume pg.offer --model west:shoop --yes", 1, "admin/shop").await;
    fail(&folder, "consume pg.offer --model east:shop --yes", 1, "it knows: west").await;
}

#[tokio::test]
async fn a_bad_file_reaches_no_controller() {
    let (west, folder) = consumers_side().await;
    folder.write("pg.offer", &folder.read("pg.offer").replace("prod.test:17070", "a\\u001b[2J"));
    fail(&folder, &format!("{CONSUME} --yes"), 2, "`addrs`").await;
    assert!(west.history().calls.is_empty());
}

#[tokio::test]
async fn on_juju_4_a_second_name_for_an_offer_is_not_reported_as_added() {
    let (west, folder) = consumers_side().await;
    west.edit(|world| world.release = Release::V4_0);
    assert!(succeed(&folder, &format!("{CONSUME} --as db --yes")).await.contains("Added db"));
    fail(&folder, &format!("{CONSUME} --as db2 --yes --move"), 1, "has this one as db").await;
    assert!(succeed(&folder, &format!("{CONSUME} --as db --yes")).await.contains("keeps its relations"));
}

#[tokio::test]
async fn a_new_saas_that_would_cut_off_a_direct_one_needs_move() {
    let (prod, west) = (offerer(1), consuming_controller());
    prod.edit(|world| world.add_offer("db", "redis").egress.clear());
    let folder = Folder::new(&controller("prod", &prod, "")).await;
    for (name, flags) in [("redis", &["--direct"][..]), ("pg", &[])] {
        let file = folder.grant("prod", &format!("admin/db.{name}"), flags).await;
        folder.write(&format!("{name}.offer"), &file.to_string());
    }
    write_store(&folder, &[("west", &west)]);
    succeed(&folder, "consume redis.offer --model west:shop --yes").await;
    let direct = west.history().external_controllers.clone();

    fail(&folder, &format!("{CONSUME} --yes"), 1, "--move").await;
    assert_eq!(west.history().external_controllers, direct);
    assert!(succeed(&folder, &format!("{CONSUME} --yes --move")).await.contains("Added pg"));
    assert_ne!(west.history().external_controllers, direct);
}
