use serde_json::{Value, json};

use super::*;

fn request(kind: &str, mut params: Value, revision_id: &str) -> Result<SecretRequest, JsonError> {
    params.as_object_mut().unwrap().entry("endpoint").or_insert("https://backend.test".into());
    let config = json!({"type": kind, "params": params});
    let backend =
        json!({"model-name": "db", "model-uuid": "4141e4a4-710ead1a365e", "config": config}).to_string();
    SecretRequest::new(Json::parse(&backend)?.fields()?, revision_id)
}

#[test]
fn kubernetes_is_asked_alike_in_both_versions() {
    let credential = json!({"auth-type": "oauth2", "Attributes": {"Token": "t0ken"}}).to_string();
    let first =
        request("kubernetes", json!({"credential": credential, "ca-certs": ["A", "B"]}), "id-7").unwrap();
    let params = json!({"token": "t0ken", "namespace": "db", "ca-certs": ["A", "B"], "username": "admin"});
    assert_eq!(first, request("kubernetes", params, "id-7").unwrap());
    assert_eq!(first.origin.address.to_string(), "backend.test:443");
    assert_eq!(first.path, "/api/v1/namespaces/db/secrets/id-7");
    assert_eq!(first.headers["authorization"], "Bearer t0ken");
    assert_eq!(first.tls.ca, "A\nB");
}

#[test]
fn kubernetes_takes_a_path_prefix_and_a_password() {
    let params = json!({"endpoint": "https://rancher.test/k8s/c-1/", "namespace": "n", "username": "a", "password": "b"});
    let request = request("kubernetes", params, "id-7").unwrap();
    assert_eq!(request.path, "/k8s/c-1/api/v1/namespaces/n/secrets/id-7");
    assert_eq!(request.headers["authorization"], "Basic YTpi");
}

#[test]
fn vault_takes_every_setting_and_prints_no_credential() {
    let params = json!({
        "token": "t0ken", "namespace": "org/team/", "mount-path": "/juju/prod/", "ca-cert": "CA",
        "tls-server-name": "vault.test", "client-cert": "CERT", "client-key": "k3y",
    });
    let request = request("vault", params, "id-7").unwrap();
    assert_eq!(request.path, "/v1/juju/prod/db-1a365e/id-7");
    assert_eq!(request.headers["x-vault-token"], "t0ken");
    assert_eq!(request.headers["x-vault-namespace"], "org/team");
    let client = Some(("CERT".to_owned(), Secret::new("k3y")));
    assert_eq!(
        request.tls,
        BackendTls { ca: "CA".into(), server_name: Host::parse("vault.test").ok(), client }
    );
    let printed = format!("{request:?}");
    assert!(!printed.contains("t0ken") && !printed.contains("k3y"), "{printed}");
}

#[test]
fn nothing_in_a_reply_leaves_its_place_in_the_request() {
    for text in ["..", "a/../b", "a?watch=1", "a#b", "%2e%2e", "a b", "a\r\nHost: b", "a\\b", "é"] {
        for kind in ["kubernetes", "vault"] {
            assert!(request(kind, json!({}), text).is_err(), "{text}");
            assert!(request(kind, json!({"namespace": text}), "id").is_err(), "{text}");
            let endpoint = format!("https://backend.test/{text}");
            assert!(request(kind, json!({"endpoint": endpoint}), "id").is_err(), "{text}");
        }
        assert!(request("vault", json!({"mount-path": text}), "id").is_err(), "{text}");
    }
    for kind in ["kubernetes", "vault"] {
        assert!(request(kind, json!({}), "id").is_ok());
        assert!(request(kind, json!({"token": "a\r\nHost: b"}), "id").is_err());
        // Either would read something other than one secret.
        assert!(request(kind, json!({}), "").is_err() && request(kind, json!({}), "a/b").is_err());
    }
}

#[test]
fn an_origin_is_the_host_that_a_client_would_dial() {
    let origin = |url| Origin::split(url).map(|(origin, _)| format!("{} {}", origin.address, origin.has_tls));
    assert_eq!(origin("HTTP://Vault.Test").unwrap(), "vault.test:80 false");
    assert_eq!(origin("[::1]:6443").unwrap(), "[::1]:6443 true");
    assert_eq!(origin("https://listed.test:1@other.test/").unwrap(), "other.test:443 true");
    assert_eq!(origin("https://other.test#@listed.test").unwrap(), "other.test:443 true");
    for url in ["", "/v1/relative", "unix:///run/vault", "https://a.test:0"] {
        assert_eq!(origin(url), None, "{url}");
    }
}

#[test]
fn only_keys_with_base64_values_are_data() {
    assert_eq!(data(br#"{"kind":"Secret","data":{"a":"dHdv"}}"#).unwrap()["a"], "dHdv");
    for body in ["{}", r#"{"data":{}}"#, r#"{"data":{"a":"?"}}"#, r#"{"data":{"data":{}}}"#, "<html>"] {
        assert_eq!(data(body.as_bytes()), None, "{body}");
    }
}
