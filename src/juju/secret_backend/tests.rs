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
    assert_eq!(first.url.address.to_string(), "backend.test:443");
    assert_eq!(first.url.path, "/api/v1/namespaces/db/secrets/id-7");
    assert_eq!(first.headers["authorization"], "Bearer t0ken");
    assert_eq!(first.tls.ca, "A\nB");
}

#[test]
fn kubernetes_takes_a_path_prefix_and_a_password() {
    let params = json!({"endpoint": "https://rancher.test/k8s/c-1/", "namespace": "n", "username": "a", "password": "b"});
    let request = request("kubernetes", params, "id-7").unwrap();
    assert_eq!(request.url.path, "/k8s/c-1/api/v1/namespaces/n/secrets/id-7");
    assert_eq!(request.headers["authorization"], "Basic YTpi");
}

#[test]
fn vault_takes_every_setting_and_prints_no_credential() {
    let params = json!({
        "token": "t0ken", "namespace": "org/team/", "mount-path": "/juju/prod/", "ca-cert": "CA",
        "tls-server-name": "vault.test", "client-cert": "CERT", "client-key": "k3y",
    });
    let request = request("vault", params, "id-7").unwrap();
    assert_eq!(request.url.path, "/v1/juju/prod/db-1a365e/id-7");
    assert_eq!(request.headers["x-vault-token"], "t0ken");
    assert_eq!(request.headers["x-vault-namespace"], "org/team/");
    assert_eq!(request.headers["x-vault-request"], "true");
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
    for text in ["..", "a/../b"] {
        assert!(request("kubernetes", json!({"namespace": text}), "id").is_err(), "{text}");
        assert!(request("vault", json!({"mount-path": text}), "id").is_err(), "{text}");
        assert!(request("vault", json!({}), text).is_err(), "{text}");
        let endpoint = format!("https://backend.test/{}", text.replace('.', "%2e"));
        assert!(request("vault", json!({"endpoint": endpoint}), "id").is_err(), "{text}");
    }
    for (text, escaped) in [
        ("team@prod", "team@prod"),
        ("a?watch=1#b", "a%3Fwatch%3D1%23b"),
        ("%2e%2e", "%252e%252e"),
        ("a\r\nHost: b", "a%0D%0AHost:%20b"),
        ("é\\", "%C3%A9%5C"),
    ] {
        let path = request("vault", json!({"mount-path": format!("./{text}")}), text).unwrap().url.path;
        assert_eq!(path, format!("/v1/{escaped}/db-1a365e/{escaped}"));
        let path = request("kubernetes", json!({"namespace": text}), "id").unwrap().url.path;
        assert_eq!(path, format!("/api/v1/namespaces/{escaped}/secrets/id"));
    }
    assert!(request("vault", json!({"namespace": "a\r\nHost: b"}), "id").is_err());
    for kind in ["kubernetes", "vault"] {
        assert!(request(kind, json!({}), "id").is_ok());
        assert!(request(kind, json!({"token": "a\r\nHost: b"}), "id").is_err());
        // Either would read something other than one secret.
        assert!(request(kind, json!({}), "").is_err() && request(kind, json!({}), "a/b").is_err());
    }
}

#[test]
fn an_origin_is_the_host_that_a_client_would_dial() {
    let origin = |url| Url::parse(url).map(|origin| format!("{} {}", origin.address, origin.has_tls));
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
    let lenient = data(br#"{"data":{"a":"eHh4\r\neHh4\n","b":"eB==","c":null}}"#).unwrap();
    assert_eq!(json!(lenient), json!({"a": "eHh4eHh4", "b": "eA==", "c": ""}));
    for body in ["{}", r#"{"data":{}}"#, r#"{"data":{"a":"?"}}"#, r#"{"data":{"data":{}}}"#, "<html>"] {
        assert_eq!(data(body.as_bytes()), None, "{body}");
    }
}

#[test]
fn kubernetes_gets_the_administrators_certificate_only_when_there_is_no_token() {
    for token in ["", "t0ken"] {
        let attributes = json!({"Token": token, "ClientCertificateData": "CERT", "ClientKeyData": "k3y"});
        for params in [
            json!({"token": token, "client-cert": "CERT", "client-key": "k3y"}),
            json!({"credential": json!({"Attributes": attributes}).to_string()}),
        ] {
            assert_eq!(request("kubernetes", params, "id").unwrap().tls.client.is_some(), token.is_empty());
        }
    }
}

#[test]
fn an_endpoint_is_read_as_go_reads_it() {
    let vault =
        request("vault", json!({"endpoint": "https://a:b%40@Vault.test:/x y/%7Ez/?q#f"}), "id").unwrap();
    assert_eq!((&*vault.url.host, vault.url.path.as_str()), ("Vault.test", "/x%20y/~z/v1/db-1a365e/id"));
    assert_eq!(vault.headers["authorization"], "Basic YTpiQA==");
    for (ca, has_tls) in [("CA", true), ("", false)] {
        let bare = request("kubernetes", json!({"endpoint": "k8s.test:8001", "ca-cert": ca}), "id").unwrap();
        assert_eq!((bare.url.has_tls, &*bare.tls.ca), (has_tls, ca));
    }
    for (location, expected) in [("/b?c", "https://Vault.test/b?c"), ("//b.test/c", "https://b.test/c")] {
        assert_eq!(vault.url.join(location), Url::parse(expected));
    }
    assert_eq!(vault.url.join("b.test"), None);
}
