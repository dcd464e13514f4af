//! Small formats: what is read must be written back to the same meaning.

use crate::juju::address::Server;
use crate::juju::json::{Json, oracle};
use crate::juju::macaroon::{Macaroon, declare};
use crate::juju::offer_url::OfferUrl;
use crate::net::{Host, HostPort};

pub fn address(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let server = serde_json::from_str::<Server>(&text).ok().and_then(|server| (&server).try_into().ok());
    for address in server.into_iter().chain(HostPort::parse(&text, Some(17070))) {
        let written = address.to_string();
        assert!(address.port != 0 && written.len() <= 259);
        assert!(written.bytes().all(|b| b.is_ascii_lowercase() || b"0123456789.-_:[]".contains(&b)));
        assert_eq!(HostPort::parse(&written, None).as_ref(), Ok(&address));
        assert_eq!(HostPort::try_from(&Server::from(&address)).as_ref(), Ok(&address));
        match address.host {
            Host::Ip(ip) => assert_eq!(ip, ip.to_canonical()),
            Host::Name(name) => assert!(name.parse::<std::net::IpAddr>().is_err()),
        }
    }
}

pub fn json(input: &[u8]) {
    oracle::assert_agreement(&String::from_utf8_lossy(input));
}

pub fn offer_url(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(url) = text.parse::<OfferUrl>() {
        assert_eq!(url.to_string(), text.trim());
        assert!(url.to_string().bytes().all(|byte| byte.is_ascii_graphic()));
        // This is what the controller is asked for.
        let local = OfferUrl { controller: None, ..url };
        assert_eq!(local.to_string().parse(), Ok(local));
    }
}

/// Declaring a key adds exactly that declaration, once.
pub fn macaroon(input: &[u8]) {
    const KEY: &str = "cmr-gateway-test";
    let Ok(text) = str::from_utf8(input) else { return };
    let Ok(mut json) = Json::parse(text) else { return };
    let outcome = declare(&mut json, KEY, "token");
    let written = json.to_string();
    serde_json::from_str::<serde::de::IgnoredAny>(&written).unwrap();
    let Ok(was_added) = outcome else { return };

    let (mut declarations, fingerprint) = read_macaroon(&mut Json::parse(text).unwrap()).unwrap();
    let mut reread = Json::parse(&written).unwrap();
    let Some(after) = read_macaroon(&mut reread) else {
        // The new caveat may be the one too many.
        return assert!(was_added && text.matches('{').count() > 64);
    };
    if was_added {
        declarations.push((KEY.into(), "token".into()));
    }
    assert_eq!(after.0, declarations);
    assert_eq!(after.1 != fingerprint, was_added);
    assert_eq!(declare(&mut reread, KEY, "another"), Ok(false));
}

type Declarations = Vec<(Vec<u8>, Vec<u8>)>;

fn read_macaroon(json: &mut Json<'_>) -> Option<(Declarations, String)> {
    if let Some(wrapped) = json.fields().ok()?.field("m").ok()? {
        return read_macaroon(wrapped);
    }
    let macaroon = Macaroon::read(json).ok()?;
    Some((
        macaroon.declarations().map(|(key, value)| (key.into(), value.into())).collect(),
        macaroon.fingerprint(),
    ))
}
