use std::cell::Cell;
use std::time::Duration;

use super::*;

const CONSUME: &str = "--model west:shop --as db --yes";

#[tokio::test]
async fn a_live_relation_moves_in_and_back_out() {
    let (prod, west) = (Offerer::start(1).unwrap(), consuming_controller());
    let observing = "auth = \"observe\"\nallow_from = [\"127.0.0.1\"]";
    let mut gateway = Gateway::start(&controller("prod", &prod, observing)).await;
    let (folder, routes, direct) = (gateway.folder.clone(), gateway.routes.clone(), prod.address(0));
    write_store(&folder, &[("prod", &prod), ("west", &west)]);

    // `west` is the consuming controller's API, and `consumer` its workers.
    let (consumer, details) = (gateway.consumer(), prod.consume_details(OFFER_URL, "alice").unwrap());
    let mut item = details["offer"].clone();
    item["macaroon"] = details["macaroon"].clone();
    west.history().saas.insert("db".into(), item);
    routes.allow(direct);
    let (saas, relation) = relate(&prod, &consumer, &details).await;
    let apply_wests_record = || {
        let record = west.history().external_controllers[&format!("controller-{}", prod.uuid())].clone();
        consumer.repoint(&json!({"external-controller": record})).unwrap();
    };

    let rounds = Cell::new(0);
    let traffic = async {
        for round in 1..100_000 {
            exchange(&prod, &relation, &round.to_string()).await;
            rounds.set(round);
        }
    };
    let still_flows = async || {
        prod.expire_macaroons();
        let target = rounds.get() + 2;
        until("more relation data", || rounds.get() >= target).await;
    };
    // As a restart of the consumer's agents does, this ends every connection that they hold.
    let reconnect = async || {
        prod.stop_node(0).await;
        prod.start_node(0).unwrap();
    };

    let moves = async {
        succeed(&folder, "grant prod:admin/db.pg --output in.offer").await;
        assert!(succeed(&folder, &format!("consume in.offer {CONSUME}")).await.contains("cmr-gateway admit"));
        apply_wests_record();
        still_flows().await;
        routes.remove(&direct.to_string());
        reconnect().await;
        still_flows().await;

        let fingerprint = admit_the_only_macaroon(&gateway).await;
        set_auth(&gateway, "enforce").await;
        still_flows().await;
        reconnect().await;
        still_flows().await;
        assert_eq!(saas.controller().unwrap().addresses, ["prod.test:17070"]);
        assert!(gateway.logged("grant used").iter().any(|line| line["grant"] == fingerprint));

        routes.allow(direct);
        succeed(&folder, "grant prod:admin/db.pg --direct --output out.offer").await;
        succeed(&folder, &format!("consume out.offer {CONSUME}")).await;
        apply_wests_record();
        still_flows().await;
        gateway.process.kill().await.unwrap();
        still_flows().await;
    };
    tokio::select! {
        () = traffic => panic!("the moves did not end"),
        () = moves => {}
    }

    assert_eq!(saas.controller().unwrap().ca_pem(), prod.ca_pem());
    assert_eq!(prod.history().relations.keys().collect::<Vec<_>>(), [relation.token()]);
    assert_eq!(west.history().saas.len(), 1);
    assert_unharmed(&consumer);
}

pub async fn set_auth(gateway: &Gateway, auth: &str) {
    gateway.folder.edit(|config| config["controllers"]["prod"]["auth"] = toml_edit::value(auth));
    gateway.reload().await.unwrap();
}

/// Waits for `status` to list it, and returns its fingerprint.
pub async fn admit_the_only_macaroon(gateway: &Gateway) -> String {
    for _ in 0..1000 {
        if let [listed] =
            &gateway.status().await["controllers"][0]["traffic"]["unadmitted"].as_array().unwrap()[..]
        {
            let fingerprint = listed["fingerprint"].as_str().unwrap();
            succeed(&gateway.folder, &format!("admit {fingerprint}")).await;
            return fingerprint.to_owned();
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("status does not list exactly one macaroon: {}", gateway.status().await);
}
