//! `doctor`, with and without a running gateway.

use serde_json::Value;

use crate::harness::*;

async fn report(folder: &Folder, code: i32) -> Value {
    let output = folder.run(&["doctor", "--json"]).await;
    assert_eq!(output.code, Some(code), "{}{}", output.stdout, output.stderr);
    serde_json::from_str(&output.stdout).unwrap()
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap_or("-")).collect()
}

#[tokio::test]
async fn every_candidate_gets_a_verdict_a_stage_and_a_remedy_with_no_gateway() {
    let (dns, offerer, stranger) = (Dns::start().await, offerer(2), offerer(1));
    let plain = Server::workload(Port::ANY_ON_LOOPBACK, "this is not TLS").unwrap();
    let closed = Port::reserve(Port::ANY_ON_LOOPBACK).unwrap();
    let sockets = [offerer.address(0), closed.address(), stranger.address(0), plain.address()];
    let addresses: Vec<String> =
        sockets.iter().map(ToString::to_string).chain(["gone.test".into()]).collect();
    let extra = format!("spaces.ha = {{ cidrs = [\"10.10.0.2/32\"], use = \"never\" }}\n{}", dns.table());
    let folder = Folder::new(&controller_at("prod", &offerer, &addresses, &extra)).await;
    folder.edit(|config| config["controllers"]["prod"]["advertise"][0] = closed.address().to_string().into());

    let found = report(&folder, 0).await;
    let candidates = &found["controllers"][0]["candidates"];
    assert_eq!(column(candidates, "failed_stage"), ["-", "tcp", "tls", "tls", "dns", "-", "-", "-", "-"]);
    assert_eq!(
        column(candidates, "verdict")[3..],
        ["eligible", "skipped", "never", "never", "never", "never"]
    );
    assert_eq!((&candidates[6]["space"], &candidates[6]["scope"]), (&"ha".into(), &"local-cloud".into()));
    assert!(candidates[0]["round_trip_ms"].is_number() && candidates[0]["certificate_expires"].is_number());
    assert!(column(candidates, "remedy")[2].contains("ca_cert"));
    assert_eq!(column(&found["advertised"], "outcome"), ["no_answer"]);
    assert!(found["notes"].to_string().contains("as expected while no gateway runs"));
    assert!(!folder.path(&format!("state/addresses-{}.json", offerer.uuid())).exists());

    let output = folder.run(&["doctor"]).await;
    assert!(output.stderr.contains("[1/1] controller prod"), "{}", output.stderr);
    for words in [
        "failed at tcp",
        "never: cluster-internal name",
        "Nothing listens there",
        "the gateway's CA",
        "0 problems",
    ] {
        assert!(output.stdout.contains(words), "no {words:?} in:\n{}", output.stdout);
    }
}

#[tokio::test]
async fn a_controller_with_no_usable_address_exits_with_1_and_bad_usage_with_2() {
    let (good, bad) = (offerer(1), offerer(1));
    let folder = Folder::new(&(controller("good", &good, "") + &controller("bad", &bad, ""))).await;
    let dns = Dns::start().await;
    folder.edit(|config| {
        config["controllers"]["bad"]["uuid"] = "c0ffee00-0000-4000-8000-000000000001".into();
        config["dns"]["servers"][0] = dns.address.to_string().into();
    });
    let found = report(&folder, 1).await;
    assert_eq!(found["problems"], serde_json::json!(["controller bad has no healthy address"]));
    assert_eq!(column(&found["controllers"][0]["candidates"], "failed_stage"), ["identity"]);
    assert_eq!(column(&found["advertised"], "outcome"), ["unresolved", "unresolved"]);

    folder.succeed(&["doctor", "good"]).await;
    let output = folder.run(&["doctor", "god"]).await;
    assert!(output.code == Some(2) && output.stderr.contains("bad, good"), "{output:?}");
}

#[tokio::test]
async fn an_advertised_address_must_reach_this_gateway_and_the_right_controller() {
    let (dns, offerer, other) = (Dns::start().await, offerer(1), offerer(1));
    let config = controller("prod", &offerer, "") + &controller("other", &other, "listen = \"127.0.0.2:0\"");
    let gateway = Gateway::start(&(config + &dns.table())).await;
    let (own, others) = (gateway.bound("127.0.0.1:0").unwrap(), gateway.bound("127.0.0.2:0").unwrap());
    let closed = Port::reserve(Port::ANY_ON_LOOPBACK).unwrap();
    dns.set("gw.test", &["127.0.0.1"]);

    for (advertise, outcome, code) in [
        (format!("gw.test:{}", own.port()), "reached", 0),
        (closed.address().to_string(), "no_answer", 0),
        (others.to_string(), "elsewhere", 1),
        (other.address(0).to_string(), "elsewhere", 1),
    ] {
        gateway.folder.edit(|config| config["controllers"]["prod"]["advertise"][0] = (&advertise).into());
        let found = report(&gateway.folder, code).await;
        assert_eq!(found["advertised"][1]["outcome"], outcome, "{advertise}");
        assert_eq!(found["warnings"].to_string().contains("check `listen`"), outcome == "no_answer");
    }
}

#[tokio::test]
async fn a_refusal_by_allow_from_is_not_blamed_on_a_firewall() {
    let offerer = offerer(1);
    let gateway = Gateway::start(&controller("prod", &offerer, "allow_from = [\"198.51.100.0/24\"]")).await;
    let (own, closed) =
        (gateway.bound("127.0.0.1:0").unwrap(), Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    for (advertise, is_refused) in [(own, true), (closed.address(), false)] {
        gateway
            .folder
            .edit(|config| config["controllers"]["prod"]["advertise"][0] = advertise.to_string().into());
        let found = report(&gateway.folder, 0).await;
        let row = &found["advertised"][0];
        assert_eq!(row["outcome"], if is_refused { "not_allowed" } else { "no_answer" });
        assert_eq!(row["detail"].to_string().contains("127.0.0.1 is not in"), is_refused);
        assert_eq!(found["notes"].to_string().contains("`allow_from`"), is_refused);
        assert_eq!(found["warnings"].to_string().contains("firewall"), !is_refused);
    }
}

#[tokio::test]
async fn a_running_gateway_adds_its_findings_and_the_macaroons_to_admit() {
    let dns = Dns::start().await;
    let scene =
        Scene::start(&format!("auth = \"observe\"\nallow_from = [\"127.0.0.0/8\"]\n{}", dns.table())).await;
    scene.offerer.edit_offer("pg", |offer| offer.data.set("endpoints", "pg.db.svc.cluster.local:5432"));
    let mut details = scene.grant().await;
    details["macaroon"] = scene.offerer.consume_details(OFFER_URL, "alice").unwrap()["macaroon"].take();
    let _related = relate(&scene.offerer, &scene.consumer, &details).await;

    let found = report(&scene.gateway.folder, 0).await["gateways"][0].take();
    assert!(column(&found["findings"], "kind").contains(&"cluster_internal_address"), "{found:#}");
    assert_eq!(column(&found["unadmitted"], "user"), ["alice"]);
    let text = scene.gateway.folder.succeed(&["doctor"]).await;
    assert!(text.contains(found["unadmitted"][0]["fingerprint"].as_str().unwrap()), "{text}");
    assert!(text.contains("pg.db.svc.cluster.local"), "{text}");
}

#[tokio::test]
async fn hubs_links_and_services_are_examined_too() {
    let (dns, port) = (Dns::start().await, Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    let address = port.address();
    let hub = format!(
        "[hub]\nlisten = \"{address}\"\nadvertise = [\"{address}\"]\nsites.dc1.ports.pg = \"127.0.0.1:0\"\n"
    );
    let hub = Gateway::start(&hub).await;
    assert_eq!(column(&report(&hub.folder, 0).await["advertised"], "outcome"), ["reached"]);
    hub.folder.succeed(&["invite", "dc1", "--output", "dc1.invite"]).await;

    let workload = Server::workload(Port::ANY_ON_LOOPBACK, "hello").unwrap();
    let closed = Port::reserve(Port::ANY_ON_LOOPBACK).unwrap();
    let service = |name: &str, target| {
        format!(
            "[services.{name}]\ntargets = [\"{target}\"]\nadvertise = \"{name}.test:5432\"\n\
             allow_from = [\"127.0.0.0/8\"]\nlinks = [\"public\"]\n"
        )
    };
    let link = format!("[links.public]\ninvitation = {:?}\n", hub.folder.path("dc1.invite"));
    let config = [link, service("pg", workload.address()), service("down", closed.address()), dns.table()];
    let site = Folder::new(&config.concat()).await;
    let found = report(&site, 1).await;
    assert_eq!(found["problems"], serde_json::json!(["service down has no healthy target"]));
    assert_eq!(found["links"][0]["without_port"], serde_json::json!(["down"]));

    let mut hub = hub;
    hub.process.kill().await.unwrap();
    let output = site.run(&["doctor", "public"]).await;
    assert!(output.code == Some(1) && output.stdout.contains("link public is down"), "{output:?}");
}

#[tokio::test]
async fn allow_from_does_not_excuse_an_export_that_leads_to_another_gateway() {
    let export = |allowed: &str| {
        format!(
            "[exports.db]\nhosts = ['db.test']\nports = [5432]\nlisten = '127.0.0.1:0'\n\
             advertise = ['db.test:1']\nallow_from = ['{allowed}']\n"
        )
    };
    let other = Gateway::start(&export("127.0.0.0/8")).await;
    for (allowed, at_own_port) in [("127.0.0.0/8", "reached"), ("198.51.100.0/24", "not_allowed")] {
        let gateway = Gateway::start(&export(allowed)).await;
        for (answerer, outcome, code) in [(&gateway, at_own_port, 0), (&other, "elsewhere", 1)] {
            let address = answerer.bound("127.0.0.1:0").unwrap().to_string();
            gateway.folder.edit(|config| config["exports"]["db"]["advertise"][0] = (&address).into());
            assert_eq!(column(&report(&gateway.folder, code).await["advertised"], "outcome"), [outcome]);
        }
    }
}
