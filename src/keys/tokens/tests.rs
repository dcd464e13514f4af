use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::*;
use crate::keys::{AdminToken, Grant, Keys, SiteToken};

fn grant() -> Grant {
    Grant {
        id: "00112233445566778899aabbccddeeff".into(),
        model: "0de10de1-0000-4000-8000-000000000001".parse().unwrap(),
        offer: "0ffe0ffe-0000-4000-8000-000000000001".parse().unwrap(),
        user: "alice".into(),
        label: Some("shop".into()),
        endpoints: vec!["db".into()],
        admitted: true,
        offer_url: None,
        replaces: None,
        controller: None,
    }
}

fn part(token: &str, index: usize) -> &str {
    token.split('.').nth(index).unwrap()
}

/// OpenSSL signed this grant. Consumers hold ones like it for ever, so never change the file.
#[test]
fn a_version_1_grant_is_valid_for_ever() {
    let frozen: Value = serde_json::from_str(include_str!("grant-v1.json")).unwrap();
    let key = PublicKey::new(&hex::decode(frozen["public_key"].as_str().unwrap()).unwrap());
    let token = frozen["token"].as_str().unwrap();
    let in_2200 = UNIX_EPOCH + Duration::from_secs(230 * 365 * 86_400);
    assert_eq!(verify::<Grant>(&[key], token, in_2200), Ok(grant()));
    assert_eq!(part(&Keys::generate().unwrap().sign(&grant()).unwrap(), 1), part(token, 1));
}

#[test]
fn signing_is_deterministic_and_compact() {
    let keys = Keys::generate().unwrap();
    let plain = Grant { label: None, endpoints: vec![], admitted: false, ..grant() };
    let token = keys.sign(&plain).unwrap();
    assert_eq!(keys.sign(&plain).unwrap(), token);
    assert_eq!(keys.verify(&token), Ok(plain));
    assert!(token.len() < 400, "{} bytes", token.len());
    let huge = Grant { label: Some("x".repeat(MAX_TOKEN_BYTES)), ..grant() };
    assert!(matches!(keys.sign(&huge), Err(SignError::TooLong)));
}

#[test]
fn a_token_serves_one_purpose_on_one_gateway() {
    let keys = Keys::generate().unwrap();
    let token = keys.sign(&grant()).unwrap();
    assert_eq!(keys.verify::<SiteToken>(&token), Err(TokenError::WrongPurpose));
    assert_eq!(keys.verify::<AdminToken>(&token), Err(TokenError::WrongPurpose));
    assert_eq!(Keys::generate().unwrap().verify::<Grant>(&token), Err(TokenError::UnknownKey));
}

#[test]
fn altered_tokens_are_refused() {
    let keys = Keys::generate().unwrap();
    let token = keys.sign(&grant()).unwrap();
    let other = keys.sign(&Grant { user: "admin".into(), ..grant() }).unwrap();
    let spliced = [part(&token, 0), part(&other, 1), part(&token, 2)].join(".");
    assert_eq!(keys.verify::<Grant>(&spliced), Err(TokenError::BadSignature));

    let public = keys.active.public();
    let mut header = Header::new(Algorithm::HS256);
    header.kid = Some(public.kid.clone());
    let payload = Payload { v: VERSION, aud: Grant::PURPOSE.into(), claims: grant() };
    let secret = EncodingKey::from_secret(&public.bytes).unwrap();
    let hmac = jsonwebtoken::encode(&header, &payload, &secret).unwrap();
    assert_eq!(keys.verify::<Grant>(&hmac), Err(TokenError::BadSignature));

    let none = URL_SAFE_NO_PAD.encode(json!({"alg": "none", "kid": public.kid}).to_string());
    for text in ["", "..", "a.b.c", &format!("{none}.{}.", part(&token, 1)), &format!("{token}=")] {
        assert_eq!(keys.verify::<Grant>(text), Err(TokenError::Malformed), "{text}");
    }
}

#[test]
fn new_claims_are_ignored_and_new_versions_refused() {
    let keys = Keys::generate().unwrap();
    let verify_version = |v: u32| {
        let mut header = Header::new(Algorithm::EdDSA);
        header.kid = Some(keys.active.public.kid.clone());
        let payload = json!({"v": v, "aud": "site", "jti": "1", "sub": "dc1", "later": [1]});
        keys.verify::<SiteToken>(&jsonwebtoken::encode(&header, &payload, &keys.active.private).unwrap())
    };
    assert_eq!(verify_version(1), Ok(SiteToken { id: "1".into(), site: "dc1".into() }));
    assert_eq!(verify_version(2), Err(TokenError::Malformed));
}

#[test]
fn an_admin_token_expires_on_the_second() {
    let keys = Keys::generate().unwrap();
    let claims = AdminToken { id: "1".into(), expires: Some(1000) };
    let token = keys.sign(&claims).unwrap();
    let at = |seconds| verify(&keys.public, &token, UNIX_EPOCH + Duration::from_secs(seconds));
    assert_eq!(at(999), Ok(claims));
    assert_eq!(at(1000), Err(TokenError::Expired));
}

#[test]
fn a_described_token_is_also_a_plain_one_and_the_reverse() {
    let (keys, claims) = (Keys::generate().unwrap(), AdminToken { id: "1".into(), expires: Some(u64::MAX) });
    let described = crate::keys::LabelledClaims {
        claims: claims.clone(),
        label: Some("ci".into()),
        issued: Some(7),
        is_own: false,
    };
    let token = keys.sign(&described).unwrap();
    assert_eq!(keys.verify(&token), Ok(claims.clone()));
    assert_eq!(keys.verify(&token), Ok(described));
    assert_eq!(unverified_id(&token).as_deref(), Some("1"));
    let plain = keys.sign(&claims).unwrap();
    assert_eq!(
        keys.verify(&plain),
        Ok(crate::keys::LabelledClaims { claims, label: None, issued: None, is_own: false })
    );
}
