use serde_json::json;
use tempfile::TempDir;

use super::*;

const UUID: &str = "c0c0c0c0-0000-4000-8000-00000000000a";
const MODEL: &str = "0de10de1-0000-4000-8000-00000000000b";

const CLEAN: &str = "\
controllers:
  east:
    uuid: c0c0c0c0-0000-4000-8000-00000000000a
    api-endpoints: ['203.0.113.10:17070', '[2001:db8::1]:17070']
    dns-cache: {juju.example.com: [203.0.113.10]}
    ca-cert: |
      -----BEGIN CERTIFICATE-----
      AAAA
      -----END CERTIFICATE-----
    machine-count: 3
  k8s:
    uuid: c0c0c0c0-0000-4000-8000-00000000000c
    api-endpoints: ['10.152.183.5:17070']
    ca-cert: ''
    proxy-config:
      type: kubernetes-port-forward
      config: {namespace: controller-k8s, remote-port: '17070'}
current-controller: east
";

fn store_of(files: &[(&str, &str)]) -> (Store, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("cookies")).unwrap();
    for (name, text) in [(CONTROLLERS, CLEAN)].iter().chain(files) {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    (Store::open(dir.path().into()).unwrap(), dir)
}

fn credentials(account: &str, cookies: &str) -> Result<Credentials, StoreError> {
    let accounts = format!("controllers:\n  east:\n    {account}\n");
    let (store, _dir) = store_of(&[("accounts.yaml", &accounts), ("cookies/east.json", cookies)]);
    store.credentials(&store.controller("east").unwrap())
}

#[test]
fn controllers_are_found_by_name_and_uuid() {
    let (store, _dir) = store_of(&[]);
    let (east, k8s) = (store.controller("east").unwrap(), store.controller("k8s").unwrap());
    assert_eq!(east.endpoints[1], "[2001:db8::1]:17070");
    assert_eq!((east.is_port_forwarded, k8s.is_port_forwarded, k8s.ca_pem), (false, true, None));
    assert_eq!(store.names_of(UUID.parse().unwrap()), ["east"]);
    assert_eq!(store.current_controller(), Some("east"));
    assert!(store.controller("west").unwrap_err().to_string().ends_with("it knows: east, k8s"));
}

#[test]
fn a_store_edited_by_hand_reads_like_a_clean_one() {
    let edited = format!("\u{feff}{CLEAN}").replace(UUID, &UUID.to_uppercase()).replace('\n', "\r\n");
    let east = |text| store_of(&[(CONTROLLERS, text)]).0.controller("east").unwrap();
    assert_eq!(east(&edited), east(CLEAN));
}

#[test]
fn a_password_is_text_whatever_it_looks_like() {
    for text in ["0123", "12e4", "true", "0x1f"] {
        let found = credentials(&format!("{{user: admin, password: {text}}}"), "null");
        assert!(matches!(found, Ok(Credentials::Password { password, .. }) if password.expose() == text));
    }
}

#[test]
fn without_a_password_only_the_controllers_own_cookies_are_sent() {
    let cookie = |name: &str, domain: &str, id: &str| {
        let value = base64::engine::general_purpose::STANDARD.encode(json!([{"i": id}]).to_string());
        json!({"Name": name, "Value": value, "Domain": domain, "Secure": true})
    };
    let jar = json!([
        cookie("macaroon-1", UUID, "ours"),
        cookie("macaroon-2", "login.example.com", "foreign"),
        cookie("session", UUID, "other"),
    ]);
    let Ok(Credentials::Macaroons { user, macaroons }) = credentials("user: bob", &jar.to_string()) else {
        panic!("no cookie login")
    };
    assert_eq!((user.as_str(), macaroons), ("bob", vec![json!([{"i": "ours"}])]));
    assert!(matches!(credentials("user: bob", "null"), Err(StoreError::LoggedOut(_))));
    assert!(matches!(credentials("type: oauth2-device", ""), Err(StoreError::BrowserLogin(_))));
}

#[test]
fn a_broken_file_is_located_but_not_quoted() {
    let error = credentials("password: [hunter2]", "").err().unwrap().to_string();
    assert!(error.contains("accounts.yaml: line 3") && !error.contains("hunter2"), "{error}");
}

#[test]
fn the_model_cache_knows_owners() {
    let models = format!("controllers:\n  east:\n    models:\n      admin@local/app: {{uuid: {MODEL}}}\n");
    let (store, _dir) = store_of(&[("models.yaml", &models)]);
    assert_eq!(Vec::from_iter(store.cached_models("east")), [("admin/app".into(), MODEL.parse().unwrap())]);
    assert_eq!(store.cached_models("k8s").count(), 0);
}

#[test]
fn a_browser_login_is_known_by_its_controller() {
    let controllers = CLEAN.replace("  east:\n", "  east:\n    oidc-login: true\n");
    for accounts in ["controllers: {east: {user: ann@example.com, access-token: abc}}", "controllers: {}"] {
        let (store, _dir) = store_of(&[(CONTROLLERS, &controllers), ("accounts.yaml", accounts)]);
        let found = store.credentials(&store.controller("east").unwrap());
        assert!(matches!(found, Err(StoreError::BrowserLogin(_))), "{accounts}");
    }
}
