//! The traffic of full Juju controllers, in `tests/wire/full`, played through the binary under `auth = "enforce"`.
//! `tests/wire/README.md` says how to play it through another build.

mod controller;
mod recording;
mod stage;

use serde_json::{Value, json};

use self::recording::Recording;
use self::stage::{Stage, identity};
use crate::harness::*;

/// Each recording is played twice: as it was, and with the gateway doing the consumer's discharges.
macro_rules! replays {
    ($($test:ident: $file:literal has $challenges:literal,)*) => {$(
        mod $test {
            #[tokio::test]
            async fn with_the_consumer_renewing() {
                super::pass_challenges_on($file, $challenges).await;
            }

            #[tokio::test]
            async fn with_the_gateway_renewing() {
                super::renew($file, $challenges).await;
            }
        }
    )*};
}

replays! {
    consumer_2_9: "2.9-consumer-relation" has 5,
    offerer_2_9: "2.9-controller-relation" has 3,
    offerer_3_6: "3.6-controller-relation" has 3,
    egress_3_6: "3.6-consumer-egress-v1" has 1,
    ingress_3_6: "3.6-consumer-ingress-expired" has 1,
    secrets_3_6: "3.6-controller-secrets" has 1,
    consumer_4_0: "4.0-consumer-relation" has 7,
    offerer_4_0: "4.0-controller-relation" has 5,
}

async fn pass_challenges_on(file: &str, challenges: usize) {
    let (mut stage, recording) = Stage::granted(file, "renew = false").await;
    for line in &recording.lines {
        if line.is_request {
            assert_eq!(stage.request(line).await, line.text);
        } else {
            stage.reply(line, line.id()).await;
        }
    }
    assert_eq!(recording.lines.iter().filter_map(|line| line.challenge()).count(), challenges);
    stage.finish().await;
}

/// The consumer is shown no challenge, so it does not make its second tries.
async fn renew(file: &str, challenges: usize) {
    let (mut stage, recording) = Stage::granted(file, "").await;
    let (lines, mut played, mut renewals) = (&recording.lines, Vec::new(), 0);
    for (index, line) in lines.iter().enumerate() {
        if played.contains(&index) {
            continue;
        }
        if !line.is_request {
            stage.reply(line, line.id()).await;
            continue;
        }
        // Before the recorded macaroons' expiry, the gateway may send a pair that it has kept.
        Stage::assert_same_call(&stage.request(line).await, line);
        let Some(reply) = recording.reply_to(index) else { continue };
        if let Some(challenge) = lines[reply].challenge() {
            let retry = recording.retry_after(challenge);
            let answer = recording.reply_to(retry).unwrap();
            stage.renew(line, &lines[reply], &lines[retry], &lines[answer]).await;
            played.extend([reply, retry, answer]);
            renewals += 1;
        }
    }
    assert_eq!(renewals, challenges);
    stage.finish().await;
}

/// Plays the login at a migrated model, and returns the reply as recorded and as it arrives.
async fn redirect(knows_the_target: bool) -> (Value, Value, Gateway) {
    let Recording { lines } = Recording::load("3.6-controller-redirect");
    let recorded = lines[1].json.clone();
    let target = identity(&recorded["error-info"]);
    let target =
        Offerer::start_with(target.clone(), World::empty(&target.uuid), [].into(), &[Port::ANY_ON_LOOPBACK]);
    let target = target.unwrap();
    let extra = if knows_the_target { controller("north", &target, "") } else { String::new() };

    let model = uuid::Uuid::new_v4().to_string();
    let mut stage = Stage::start(&Identity::generate().unwrap(), "prod.test:17070", &model, &extra).await;
    let arrived = stage.log_in(&lines[0], &lines[1]).await;
    let ca = recorded["error-info"]["ca-cert"].as_str().unwrap();
    assert!(!arrived.contains("10.77.1.30") && !arrived.contains(ca.lines().nth(1).unwrap()), "{arrived}");
    (recorded, serde_json::from_str(&arrived).unwrap(), stage.gateway)
}

#[tokio::test]
async fn a_redirect_leads_to_the_gateway_again() {
    let (mut expected, arrived, gateway) = redirect(true).await;
    expected["error-info"]["ca-cert"] = gateway.folder.read("keys/ca.pem").into();
    let server = &arrived["error-info"]["servers"][0][0];
    assert_eq!((&server["value"], &server["port"]), (&json!("north.test"), &json!(17070)));
    expected["error-info"]["servers"] = json!([[server]]);
    assert_eq!(arrived, expected);
}

#[tokio::test]
async fn a_redirect_to_an_unknown_controller_is_held_back() {
    let (_, arrived, _) = redirect(false).await;
    assert_eq!((&arrived["error-code"], &arrived["error-info"]), (&json!("try again"), &Value::Null));
}
