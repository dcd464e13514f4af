//! Who may read what on the admin listener.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::{AUTHORIZATION, HOST};

use crate::access::Access;
use crate::keys::{AdminToken, Keys, LabelledClaims};
use crate::net::{Host, HostPort};

pub fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// A web page can point its own name at 127.0.0.1 and read what answers there, but its `Host` gives it away.
pub fn names_this_machine(headers: &HeaderMap) -> bool {
    headers.get_all(HOST).iter().all(|header| {
        match header
            .to_str()
            .ok()
            .and_then(|text| HostPort::parse(text, Some(80)).ok())
            .map(|address| address.host)
        {
            Some(Host::Ip(ip)) => ip.is_loopback(),
            Some(Host::Name(name)) => name == "localhost",
            None => false,
        }
    })
}

/// The request's token with its text, or why it is no good.
pub fn check_token(
    headers: &HeaderMap,
    keys: &Keys,
    access: &Access,
) -> Result<(LabelledClaims<AdminToken>, String), String> {
    let text = token_in(headers).ok_or("an admin token is required")?;
    let token: LabelledClaims<AdminToken> =
        keys.verify(&text).map_err(|error| format!("the admin token is refused: {error}"))?;
    if access.is_revoked(&token.claims.id) {
        return Err("the admin token is revoked".into());
    }
    Ok((token, text))
}

/// A browser cannot be told to send a bearer token, so the token may also be a password.
fn token_in(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().to_owned()),
        "basic" => {
            let pair = String::from_utf8(STANDARD.decode(value.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.trim().to_owned())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::SiteToken;

    fn header(name: http::HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn only_loopback_names_are_this_machine() {
        for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:17080", "127.1.2.3", "[::1]:17080"] {
            assert!(names_this_machine(&header(HOST, host)), "{host}");
        }
        for host in ["example.com", "localhost.example.com", "127.0.0.1.example.com:17080", "0.0.0.0", ""] {
            assert!(!names_this_machine(&header(HOST, host)), "{host}");
        }
    }

    #[test]
    fn only_a_live_admin_token_of_this_gateway_passes() {
        let (keys, revoked) = (Keys::generate().unwrap(), Access::revoking(&["gone"]));
        let admin =
            |keys: &Keys, id: &str, expires| keys.sign(&AdminToken { id: id.into(), expires }).unwrap();
        let check = |value: String| check_token(&header(AUTHORIZATION, &value), &keys, &revoked).map(drop);
        let good = admin(&keys, "a", None);
        assert_eq!(check(format!("bearer {good}")), Ok(()));
        assert_eq!(check(format!("Basic {}", STANDARD.encode(format!("anyone:{good}")))), Ok(()));
        for bad in [
            admin(&keys, "gone", None),
            admin(&keys, "a", Some(1)),
            admin(&Keys::generate().unwrap(), "a", None),
            keys.sign(&SiteToken { id: "a".into(), site: "dc1".into() }).unwrap(),
        ] {
            assert!(!check(format!("Bearer {bad}")).unwrap_err().contains(&bad));
        }
        assert!(check_token(&HeaderMap::new(), &keys, &revoked).is_err());
    }
}
