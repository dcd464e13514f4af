use std::time::{Duration, UNIX_EPOCH};

use rcgen::KeyPair;

use super::*;
use crate::keys::authority::Authority;
use crate::secret::Secret;

const JUJU_CA: &str = include_str!("../../../tests/wire/ca-cert.pem");
const JUJU_CHAIN: &str = include_str!("../../../tests/wire/server-cert.pem");
const DAY: Duration = Duration::from_secs(86_400);

fn accepts(ca: &str, chain: &[CertificateDer<'_>], now: SystemTime) -> bool {
    let ca = pinned(ca).unwrap();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots(&ca).unwrap().into(), provider());
    let name = server_name(&ca, &Host::parse("203.0.113.1").unwrap());
    let now = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap());
    verifier.build().unwrap().verify_server_cert(&chain[0], &chain[1..], &name, &[], now).is_ok()
}

/// The chain that the client saw.
async fn handshake(server: Arc<ServerConfig>, ca: &str, name: &str) -> std::io::Result<Vec<Vec<u8>>> {
    let (near, far) = tokio::io::duplex(1 << 16);
    let connector = tokio_rustls::TlsConnector::from(client_config(&pinned(ca).unwrap()).unwrap());
    let (client, _server) = tokio::join!(
        connector.connect(ServerName::try_from(name.to_owned()).unwrap(), near),
        tokio_rustls::TlsAcceptor::from(server).accept(far)
    );
    Ok(client?.get_ref().1.peer_certificates().unwrap().iter().map(|der| der.to_vec()).collect())
}

#[test]
fn jujus_own_certificates_verify_despite_a_21_byte_serial() {
    let chain = certificates(JUJU_CHAIN, "").unwrap();
    assert_eq!(x509_parser::parse_x509_certificate(&chain[0]).unwrap().1.raw_serial().len(), 21);
    let end = expiry(&chain[0]).unwrap();
    assert_eq!(humantime::format_rfc3339(end).to_string(), "2036-12-25T04:24:47Z");
    assert!(accepts(JUJU_CA, &chain, end - DAY));
    assert!(!accepts(JUJU_CA, &chain, end + DAY));
    assert!(!accepts(Keys::generate().unwrap().ca_pem(), &chain, end - DAY));
    assert_eq!(
        fingerprint(&chain[1]),
        "89:B0:B1:FE:90:BF:B3:FC:F3:68:01:19:E8:F7:90:1C:23:9A:8B:BE:7E:A8:5E:E0:62:5D:FC:39:F9:F8:96:BD"
    );
}

#[tokio::test]
async fn the_gateway_serves_jujus_name_and_its_own_with_the_ca() {
    let keys = Arc::new(Keys::generate().unwrap());
    let hosts = ["gw.example.com", "203.0.113.1"].map(|host| Host::parse(host).unwrap());
    let server = server_config(&keys, &hosts).unwrap();
    for name in [SERVER_NAME, "gw.example.com", "203.0.113.1"] {
        let chain = handshake(server.clone(), keys.ca_pem(), name).await.unwrap();
        assert_eq!(chain[1..], [certificates(keys.ca_pem(), "").unwrap()[0].to_vec()]);
    }
    assert!(handshake(server.clone(), keys.ca_pem(), "other.example.com").await.is_err());
    assert!(handshake(server, JUJU_CA, SERVER_NAME).await.is_err());
}

#[tokio::test]
async fn among_thousands_of_names_a_caller_sees_only_the_one_it_sent() {
    let keys = Arc::new(Keys::generate().unwrap());
    let hosts = (0..5000).flat_map(|n| [format!("tenant-{n}.example.com"), format!("2001:db8::{n}")]);
    let hosts: Vec<Host> = hosts.map(|host| Host::parse(&host).unwrap()).collect();
    let server = server_config(&keys, &hosts).unwrap();
    let tenants_in = |leaf: &[u8]| memchr::memmem::find_iter(leaf, b"tenant-").count();
    for (name, tenants) in [(SERVER_NAME, 0), ("2001:db8::1", 0), ("Tenant-4999.example.com", 1)] {
        let chain = handshake(server.clone(), keys.ca_pem(), name).await.unwrap();
        assert_eq!(tenants_in(&chain[0]), tenants, "{name}");
    }

    let now = SystemTime::now();
    let leaves = Leaves::new(&keys, &hosts, now).unwrap();
    for (sni, tenants) in [(None, 0), (Some("unknown.example.com"), 0), (Some("tenant-7.example.com"), 1)] {
        let chain = &leaves.at(sni, now).unwrap().cert;
        assert!(accepts(keys.ca_pem(), chain, now) && tenants_in(&chain[0]) == tenants, "{sni:?}");
    }
}

#[test]
fn the_leaf_is_valid_whenever_it_is_served() {
    let (keys, start) = (Arc::new(Keys::generate().unwrap()), SystemTime::now());
    let leaves = Leaves::new(&keys, &[], start).unwrap();
    let leaf_at = |now| leaves.at(Some(SERVER_NAME), now).unwrap();
    assert!(Arc::ptr_eq(&leaf_at(start), &leaf_at(start + DAY * 14)));
    for days in [0, 14, 15, 29, 31, 400, 30_000, 2] {
        let now = start + DAY * days;
        for peers_clock in [now - DAY / 4, now + DAY * 14] {
            assert!(accepts(keys.ca_pem(), &leaf_at(now).cert, peers_clock), "day {days}");
        }
    }
}

#[test]
fn a_ca_certificate_made_again_serves_those_who_pinned_the_first() {
    let (key, now) = (Authority::generate_key().unwrap(), SystemTime::now());
    let first = Authority::self_signed(&key, now - DAY * 100).unwrap();
    let again = Authority::new(Authority::self_signed(&key, now).unwrap(), key).unwrap();
    assert!(accepts(&first, &again.issue(&[SERVER_NAME.into()], now).unwrap().0, now));
}

#[tokio::test]
async fn an_operators_certificate_is_served_or_its_flaw_named() {
    let ca_key = Authority::generate_key().unwrap();
    let ca = Authority::self_signed(&ca_key, SystemTime::now()).unwrap();
    let issuer = rcgen::Issuer::from_ca_cert_pem(&ca, ca_key).unwrap();
    let tls_for = |name: &str| {
        let key = KeyPair::generate().unwrap();
        let leaf = rcgen::CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &issuer);
        OperatorTls { cert: leaf.unwrap().pem(), key: Secret::new(key.serialize_pem()), ca: ca.clone() }
    };
    let good = tls_for(SERVER_NAME);
    assert_eq!(handshake(operator_server_config(&good).unwrap(), &ca, SERVER_NAME).await.unwrap().len(), 2);

    let flaw = |tls| operator_server_config(&tls).unwrap_err();
    assert!(matches!(flaw(tls_for("gw.example.com")), TlsError::WrongName));
    assert!(matches!(flaw(OperatorTls { ca: JUJU_CA.into(), ..good.clone() }), TlsError::WrongIssuer(_)));
    assert!(matches!(
        flaw(OperatorTls { key: good.key.clone(), ..tls_for(SERVER_NAME) }),
        TlsError::WrongKey
    ));
    assert!(matches!(flaw(OperatorTls { key: Secret::new(""), ..good }), TlsError::NoKey));
}

#[test]
fn with_system_roots_the_dialled_name_is_verified() {
    for host in ["juju.example.com", "203.0.113.1"] {
        assert_eq!(server_name(&CaCert::System, &Host::parse(host).unwrap()).to_str(), host);
    }
}

/// A CA's certificate, signed by `parent` or else by itself, and the means to sign with it.
fn authority(name: &str, parent: Option<&Signer>) -> (String, Signer) {
    let (mut params, key) = (rcgen::CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let certificate =
        parent.map_or_else(|| params.self_signed(&key), |parent| params.signed_by(&key, parent));
    (certificate.unwrap().pem(), rcgen::Issuer::new(params, key))
}

type Signer = rcgen::Issuer<'static, KeyPair>;

#[tokio::test]
async fn a_missing_intermediate_is_told_from_a_wrong_certificate() {
    let (root, signer) = authority("root", None);
    let (middle, signer) = authority("middle", Some(&signer));
    let key = KeyPair::generate().unwrap();
    let params = rcgen::CertificateParams::new([SERVER_NAME.to_owned()]).unwrap();
    let leaf = params.signed_by(&key, &signer).unwrap().pem();
    let (other, namesake) = (authority("other", None).0, authority("root", None).0);
    let configured = |cert: &str, ca: &str| {
        let key = Secret::new(key.serialize_pem());
        operator_server_config(&OperatorTls { cert: cert.into(), key, ca: ca.into() })
    };
    let dialled = async |cert: &str, ca: &str| {
        let key = PrivateKeyDer::from_pem_slice(key.serialize_pem().as_bytes()).unwrap();
        let served = CertifiedKey::from_der(certificates(cert, "").unwrap(), key, &provider()).unwrap();
        handshake(serving(Arc::new(SingleCertAndKey::from(served))).unwrap(), ca, SERVER_NAME).await
    };

    let whole = format!("{leaf}{root}{middle}");
    assert!(configured(&whole, &root).is_ok() && dialled(&whole, &root).await.is_ok());
    assert!(matches!(configured(&leaf, &format!("{root}{middle}")), Err(TlsError::IntermediateInCa)));
    for (cert, ca, expected) in [
        (&leaf, &root, BrokenChain::MissingIssuer("CN=middle".into())),
        (&format!("{leaf}{root}"), &root, BrokenChain::MissingIssuer("CN=middle".into())),
        (&whole, &other, BrokenChain::OtherRoot("CN=root".into())),
        (&format!("{leaf}{middle}"), &namesake, BrokenChain::OtherKey),
    ] {
        assert!(
            matches!(configured(cert, ca), Err(TlsError::WrongIssuer(why)) if why == expected),
            "{expected}"
        );
        let error = dialled(cert, ca).await.unwrap_err();
        assert_eq!(BrokenChain::behind(&error), Some(&expected));
    }
}

#[tokio::test]
async fn a_leaf_that_is_itself_pinned_passes_with_its_name_and_dates_checked() {
    let (root, signer) = authority("root", None);
    // `openssl req -x509` marks what it makes as a CA.
    let serve = |years: std::ops::Range<i32>, issuer: Option<&Signer>| {
        let mut params = rcgen::CertificateParams::new(["10.0.0.5".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        [params.not_before, params.not_after] =
            [years.start, years.end].map(|year| rcgen::date_time_ymd(year, 1, 1));
        let key = KeyPair::generate().unwrap();
        let leaf =
            issuer.map_or_else(|| params.self_signed(&key), |issuer| params.signed_by(&key, issuer)).unwrap();
        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        let served = CertifiedKey::from_der(vec![leaf.der().clone()], key, &provider()).unwrap();
        (serving(Arc::new(SingleCertAndKey::from(served))).unwrap(), leaf.pem())
    };
    for (years, issuer, name, flaw) in [
        (2000..3000, None, "10.0.0.5", None),
        (2000..3000, Some(&signer), "10.0.0.5", None),
        (2000..3000, None, "10.0.0.6", Some("not valid for name")),
        (2000..2001, None, "10.0.0.5", Some("Expired")),
        (2999..3000, None, "10.0.0.5", Some("NotValidYet")),
    ] {
        let (server, pem) = serve(years, issuer);
        match (handshake(server, &format!("{JUJU_CA}{pem}"), name).await, flaw) {
            (Err(error), Some(flaw)) => assert!(error.to_string().contains(flaw), "{error}"),
            (outcome, _) => assert!(outcome.is_ok() && flaw.is_none(), "{outcome:?}"),
        }
    }
    let error = handshake(serve(2000..3000, Some(&signer)).0, &root, "10.0.0.5").await.unwrap_err();
    assert_eq!(BrokenChain::behind(&error), Some(&BrokenChain::MarkedAsCa));
}

const VERSION_1: &str = "\
-----BEGIN CERTIFICATE-----
MIIBHDCBwwIUOQub+tBvCgj0/xbtEDMZwVSh19gwCgYIKoZIzj0EAwIwEDEOMAwG
A1UEAwwFYWRtaW4wIBcNMjYxMjMwMDA0NzAwWhgPMjEyNjEyMDYwMDQ3MDBaMBAx
DjAMBgNVBAMMBWFkbWluMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE5GaDfalA
0PhZN8kzUfrDso10a017gITMAMjKJ5NopSbtpdqAO/h75BodGgcMuEqxENA/sNhV
q895XjWkSN+IgjAKBggqhkjOPQQDAgNIADBFAiEArNb+O3JfKHCcU8Gdl3l7d6jw
t2sP/Xm01bdJqF0olxACIFv0ajpzwFYJmGZf9M6Wc3z6ILF4/KUuiAoihTqVg6QN
-----END CERTIFICATE-----
";

#[test]
fn a_backends_settings_are_read_as_go_reads_them() {
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    assert!(matches!(backend_config(damaged, None), Err(TlsError::NoCertificate(_))));
    let version =
        x509_parser::parse_x509_certificate(&certificates(VERSION_1, "").unwrap()[0]).unwrap().1.version();
    assert_eq!(version, x509_parser::x509::X509Version::V1);
    let key = KeyPair::generate().unwrap().serialize_pem();
    let config = backend_config(&format!("{damaged}{JUJU_CA}"), Some((VERSION_1, &key))).unwrap();
    assert!(config.client_auth_cert_resolver.has_certs());
}

#[tokio::test]
async fn a_consumer_that_rejects_the_certificate_is_told_from_a_scanner() {
    let server = server_config(&Arc::new(Keys::generate().unwrap()), &[]).unwrap();
    for name in [SERVER_NAME, "gw.example.com", "203.0.113.1"] {
        let (config, sni) = SniWitness::attach(&server);
        assert!(handshake(config, JUJU_CA, name).await.is_err());
        assert_eq!(sni.asked_for_juju(), name == SERVER_NAME);
    }
}
