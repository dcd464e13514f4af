//! What `status` calls a problem, and what it does not.

use serde_json::Value;

use crate::harness::*;

async fn problems(folder: &Folder, gateways: &[&Gateway]) -> String {
    let flags: Vec<_> =
        gateways.iter().map(|gateway| format!("--admin={}", gateway.admin_address())).collect();
    let args: Vec<_> = ["status", "--json"].into_iter().chain(flags.iter().map(String::as_str)).collect();
    let output = folder.run(&args).await;
    let all: Value = serde_json::from_str(&output.stdout).unwrap();
    let problems = all["gateways"].as_array().unwrap().iter().flat_map(|g| g["problems"].as_array().unwrap());
    let problems = problems.map(|problem| problem.as_str().unwrap()).collect::<Vec<_>>().join("\n");
    assert_eq!(output.code, Some(i32::from(!problems.is_empty())), "{problems}");
    assert_eq!(all["healthy"], problems.is_empty());
    problems
}

#[tokio::test]
async fn consumers_that_keep_failing_are_a_problem_unless_one_is_in() {
    let (stale, ungranted, working) = tokio::join!(Scene::start(""), Scene::start(""), Scene::start(""));
    let _relation = working.relate().await;
    let bare = ungranted.offerer.consume_details(OFFER_URL, "alice").unwrap();
    let is_locked_out = async |scene: &Scene| {
        scene.gateway.admin("/metrics").await.1.contains("consumers_locked_out{controller=\"prod\"} 1")
    };
    let attempt = async || {
        for Scene { gateway, offerer, .. } in [&working, &stale] {
            let other_ca = Remote::new(&gateway.routes, vec!["prod.test:17070".into()], offerer.ca_pem());
            assert!(other_ca.unwrap().tls().await.is_err());
        }
        ungranted.assert_watch_refused(&bare["macaroon"]).await;
        // Consumers pause between attempts.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    };
    // A lock-out is defined by 20 s of failures, so those are no part of the wait for it.
    for _ in 0..40 {
        attempt().await;
    }
    poll("both lock-outs", async || {
        attempt().await;
        (is_locked_out(&stale).await && is_locked_out(&ungranted).await).then_some(())
    })
    .await;

    assert_eq!(problems(&working.gateway.folder, &[]).await, "");
    for (scene, cause) in [(&stale, "rejecting the gateway's certificate"), (&ungranted, "with no grant")] {
        let found = problems(&scene.gateway.folder, &[]).await;
        assert!(found.contains("no consumer gets in to controller prod") && found.contains(cause), "{found}");
        let _relation = scene.relate().await;
        assert_eq!(problems(&scene.gateway.folder, &[]).await, "");
    }
}

#[tokio::test]
async fn replicas_that_differ_are_a_problem() {
    let offerer = offerer(1);
    let config = controller("prod", &offerer, "");
    let (first, mut second) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
    let unrelated = Gateway::start("").await;
    for gateway in [&first, &second] {
        gateway.await_route("/readyz/prod", 200).await;
    }
    let compare = async |second: &Gateway| problems(&first.folder, &[&unrelated, &first, second]).await;
    assert!(compare(&second).await.contains("have different gateway ids, signing keys, CAs"));
    for file in ["ca.pem", "ca.key", "signing-1.key", "keys.json"].map(|name| format!("keys/{name}")) {
        second.folder.write(&file, &first.folder.read(&file));
    }
    second.process.kill().await.unwrap();
    let second = Gateway::start_in(second.folder.clone(), "info").await;
    second.await_route("/readyz/prod", 200).await;
    assert_eq!(compare(&second).await, "");

    let Offer { uuid, model_uuid, .. } = offerer.world().offers.remove(0);
    let admit = format!("admit {:032} --controller=prod --model={model_uuid} --offer={uuid} --user=bob", 1);
    let revoke_id = format!("revoke --id={:032}", 2);
    for change in [&admit, &revoke_id, "revoke --user=alice --controller=prod"] {
        for (gateway, differs) in [(&first, true), (&second, false)] {
            gateway.folder.succeed(&change.split(' ').collect::<Vec<_>>()).await;
            gateway.reload().await.unwrap();
            assert_eq!(
                compare(&second).await.contains("different revocations or admissions"),
                differs,
                "{change}"
            );
        }
    }
}

#[tokio::test]
async fn a_wrong_admin_token_is_logged_and_asking_without_one_is_not() {
    let gateway = Gateway::start("[admin]\nlisten = \"0.0.0.0:0\"").await;
    let admin = format!("--admin={}", gateway.admin_address());
    gateway.folder.succeed(&["status", &admin]).await;
    gateway.folder.write("token", "not-the-token");
    assert_eq!(gateway.folder.run(&["status", &admin, "--token-file=token"]).await.code, Some(1));
    let line = gateway.refusal("admin_token").await;
    assert!(line["source"] == "127.0.0.1" && !line.to_string().contains("not-the-token"), "{line}");
    assert_eq!(gateway.logged("refused").len(), 1);
}

#[tokio::test]
async fn missing_keys_are_to_be_restored_before_they_are_made() {
    let folder = Folder::empty();
    folder.configure("");
    let error = folder.run(&["run"]).await.stderr;
    assert!(error.find("restore").unwrap() < error.find("cmr-gateway init").unwrap(), "{error}");
}

#[tokio::test]
async fn a_missed_saas_is_admitted_without_letting_anything_else_in() {
    let scene = Scene::start("allow_from = ['127.0.0.1']").await;
    let (gateway, missed) = (&scene.gateway, scene.offerer.consume_details(OFFER_URL, "alice").unwrap());
    let (_saas, relation) = scene.relate().await;
    let enforcing = gateway.folder.config();
    gateway.folder.edit(|config| {
        config["controllers"]["prod"]["auth"] = toml_edit::value("observe");
        config["controllers"]["prod"]["allow_offers"] = toml_edit::value(toml_edit::Array::new());
    });
    gateway.reload().await.unwrap();
    scene.assert_watch_refused(&missed["macaroon"]).await;
    let status = gateway.status().await;
    let fingerprint = status["controllers"][0]["traffic"]["unadmitted"][0]["fingerprint"].as_str().unwrap();
    gateway.folder.edit(|config| *config = enforcing);
    gateway.reload().await.unwrap();

    gateway.folder.succeed(&["admit", fingerprint]).await;
    gateway.reload().await.unwrap();
    scene.watch_offer(&missed["macaroon"]).await.unwrap();
    exchange(&scene.offerer, &relation, "resumed").await;
    assert_unharmed(&scene.consumer);
}
