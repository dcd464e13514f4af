//! The gateway fetches a secret's value from a listed backend.

mod backend;

use backend::{Backend, Identity, identity};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::join;

use crate::harness::*;

const TOKEN: &str = "hvs.t0ken";
const VALUE: &str = "aHVudGVyMg==";
const BODY: &str = r#"{"data":{"password":"aHVudGVyMg=="}}"#;

struct Reader {
    scene: Scene,
    relation: Relation,
    uri: String,
}

impl Reader {
    async fn start(listed: &[&Backend]) -> Self {
        let listed: Vec<_> = listed.iter().map(|backend| backend.address.to_string()).collect();
        Self::listing(&format!("{listed:?}")).await
    }

    async fn listing(listed: &str) -> Self {
        let scene = Scene::start(&format!("secret_backends = {listed}")).await;
        let (_, relation) = scene.relate().await;
        Self { uri: format!("secret://{}/9m4e2mr0ui3e8a215n4g", scene.offer().model_uuid), scene, relation }
    }

    fn refer(&self, kind: &str, params: Value) {
        let secret =
            ExternalSecret { revision_id: "id-7".into(), config: json!({"type": kind, "params": params}) };
        self.scene
            .offerer
            .edit_offer("pg", |offer| _ = offer.external_secrets.insert(self.uri.clone(), secret.clone()));
    }

    async fn expect_value(&self) {
        let result = self.relation.read_secret(&self.uri).await.unwrap();
        assert_eq!(result, json!({"content": {"data": {"password": VALUE}}, "latest-revision": 1}));
    }

    async fn expect_try_again(&self) {
        let Fault { code, message, .. } = self.relation.read_secret(&self.uri).await.unwrap_err();
        assert_eq!(code, "try again");
        assert!(!message.contains("127.0.0.1"), "{message}");
    }

    /// Fetched, refused and failed. Neither the status nor the log may hold the token or the value.
    async fn counts(&self) -> [u64; 3] {
        let gateway = &self.scene.gateway;
        let traces = format!("{} {:?}", gateway.status().await, gateway.log());
        assert!(!traces.contains(TOKEN) && !traces.contains(VALUE), "{traces}");
        let (_, metrics) = gateway.admin("/metrics").await;
        ["fetched", "refused", "failed"].map(|result| {
            let series =
                format!(r#"cmr_gateway_secret_fetches_total{{controller="prod",result="{result}"}} "#);
            metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap()
        })
    }
}

fn vault(backend: &Backend, ca: &Identity) -> Value {
    json!({"endpoint": backend.url(), "token": TOKEN, "ca-cert": ca.cert.pem()})
}

#[tokio::test]
async fn each_read_is_fetched_with_the_replys_credentials_even_after_a_renewal() {
    let own = identity("127.0.0.1");
    let backend = Backend::start(&own, None).await;
    let reader = Reader::start(&[&backend]).await;
    // With a token, the administrator's certificate is not even read.
    let params = json!({
        "endpoint": backend.url(), "token": TOKEN, "namespace": "models", "ca-certs": [own.cert.pem()],
        "client-cert": "unreadable", "client-key": "unreadable",
    });
    reader.refer("kubernetes", params);
    for _ in 0..2 {
        let ((), head) = join!(reader.expect_value(), backend.answer("200 OK", BODY));
        assert!(head.starts_with("GET /api/v1/namespaces/models/secrets/id-7 HTTP/1.1\r\n"), "{head}");
        assert!(head.contains(&format!("authorization: Bearer {TOKEN}\r\n")), "{head}");
        reader.scene.offerer.expire_macaroons();
    }
    assert_eq!(reader.counts().await, [2, 0, 0]);
    let reads = || reader.scene.gateway.logged("secret read");
    until("two audit lines", || reads().len() == 2).await;
    for line in reads() {
        let fields = ["target", "controller", "uri", "revision", "offer_url", "user", "source", "result"];
        let expected = json!(["audit", "prod", reader.uri, 1, OFFER_URL, "alice", "127.0.0.1", "read"]);
        assert_eq!(json!(fields.map(|field| &line[field])), expected);
        assert_eq!(line["grant"], reader.scene.gateway.logged("grant used")[0]["grant"]);
    }
}

#[tokio::test]
async fn the_token_goes_only_to_a_verified_server_and_every_failure_is_try_again() {
    let own = identity("vault.test");
    let backend = Backend::start(&own, None).await;
    let reader = Reader::start(&[&backend]).await;
    let named = |ca| {
        let mut params = vault(&backend, ca);
        params["tls-server-name"] = "vault.test".into();
        params
    };
    let other = identity("vault.test");
    for params in [vault(&backend, &own), named(&other)] {
        reader.refer("vault", params);
        assert!(join!(reader.expect_try_again(), backend.accept()).1.is_none());
    }
    let detail = reader.scene.gateway.refusal("secret_fetch_failed").await["detail"].to_string();
    assert!(detail.contains(&format!("{}: tls", backend.address)), "{detail}");

    reader.refer("vault", named(&own));
    let too_long = format!("{BODY}{}", " ".repeat(2 << 20));
    for (status, body) in [
        ("404 No", "{}"),
        ("403 No\r\nRetry-After: 60", TOKEN),
        ("503 Sealed\r\nRetry-After: 60", BODY),
        ("200 OK", VALUE),
        ("200 OK", &too_long),
    ] {
        join!(reader.expect_try_again(), backend.answer(status, body));
    }
    join!(reader.expect_value(), backend.answer("200 OK", BODY));
    drop(backend);
    reader.expect_try_again().await;
    assert_eq!(reader.counts().await, [1, 2, 6]);
    assert_unharmed(&reader.scene.consumer);
}

#[tokio::test]
async fn one_redirect_is_followed_and_only_to_a_listed_backend() {
    let own = identity("127.0.0.1");
    let start = || Backend::start(&own, None);
    let (standby, active, unlisted) = join!(start(), start(), start());
    let reader = Reader::start(&[&standby, &active]).await;
    reader.refer("vault", vault(&standby, &own));
    let (to_standby, to_active) = (standby.url(), active.url());

    let ((), (), head) =
        join!(reader.expect_value(), standby.redirect(&to_active), active.answer("200 OK", BODY));
    assert!(head.starts_with("GET /elsewhere ") && head.contains(TOKEN), "{head}");
    join!(reader.expect_try_again(), standby.redirect(&to_active), active.redirect(&to_standby));
    for url in [unlisted.url(), format!("http://{}", active.address)] {
        join!(reader.expect_try_again(), standby.redirect(&url));
    }
    assert!(!standby.was_dialled() && !active.was_dialled() && !unlisted.was_dialled());
}

#[tokio::test]
async fn a_silent_backend_holds_up_no_other_call_on_the_connection() {
    let own = identity("127.0.0.1");
    let backend = Backend::start(&own, None).await;
    let reader = Reader::start(&[&backend]).await;
    reader.refer("vault", vault(&backend, &own));
    let (connection, relation) = (reader.scene.connect().await, &reader.relation);
    let item = json!({
        "application-token": relation.application_token(), "uri": reader.uri,
        "macaroons": [relation.macaroon()], "bakery-version": 3,
    });
    let read = || connection.call_renewing("GetSecretContentInfo", item.clone());
    let meanwhile = async {
        let unanswered = backend.accept().await;
        assert_eq!(
            join!(read(), backend.answer("200 OK", BODY)).0.unwrap()["content"]["data"]["password"],
            VALUE
        );
        assert_eq!(reader.counts().await, [1, 0, 0]);
        unanswered
    };
    let (silent, _unanswered) = join!(read(), meanwhile);
    assert_eq!(silent.unwrap_err().code, "try again");
}

#[tokio::test]
async fn a_drain_waits_for_a_fetch() {
    let own = identity("127.0.0.1");
    let backend = Backend::start(&own, None).await;
    let reader = Reader::start(&[&backend]).await;
    reader.refer("vault", vault(&backend, &own));
    join!(reader.expect_value(), async {
        let asked = backend.accept().await.unwrap();
        reader.scene.gateway.signal(Signal::TERM);
        until("the idle connection to be closed", || reader.scene.consumer.counts().restarts > 0).await;
        asked.answer("200 OK", BODY).await;
    });
}

#[tokio::test]
async fn what_jujus_clients_would_try_again_is_one_read() {
    let own = identity("127.0.0.1");
    let backend = Backend::start(&own, None).await;
    let reader = Reader::start(&[&backend]).await;
    reader.refer("vault", vault(&backend, &own));
    for statuses in [["401 No", "403 No", "412 Behind"], ["429 Slow\r\nRetry-After: 1", "500 No", "503 No"]] {
        join!(reader.expect_value(), async {
            drop(backend.accept().await);
            for status in statuses {
                backend.answer(status, "{}").await;
            }
            backend.answer("200 OK", BODY).await;
        });
    }
    assert_eq!(reader.counts().await, [2, 0, 0]);
}

#[tokio::test]
async fn an_endpoint_is_dialled_where_its_entry_says_and_keeps_its_name() {
    let (own, client) = (identity("vault.test"), identity("unit"));
    let backend = Backend::start(&own, Some(&client)).await;
    let reader =
        Reader::listing(&format!("[{{ endpoint = 'vault.test:443', dial = '{}' }}]", backend.address)).await;
    let params = json!({
        "endpoint": "https://vault.test", "token": TOKEN, "ca-cert": own.cert.pem(),
        "client-cert": client.cert.pem(), "client-key": client.signing_key.serialize_pem(),
    });
    reader.refer("vault", params);
    let ((), head) = join!(reader.expect_value(), backend.answer("200 OK", BODY));
    assert!(head.contains("host: vault.test\r\n"), "{head}");
}
