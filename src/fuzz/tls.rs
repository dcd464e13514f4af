//! The TLS record driver: a client and a server, with the input as a script for the network between them.

use std::sync::{Arc, LazyLock};

use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ServerConfig};

use crate::juju::SERVER_NAME;
use crate::keys::{Keys, tls};
use crate::net::records::{MAX_UNFINISHED, Records};

const MAX_STEPS: usize = 64;

/// Both versions, each with whole and with fragmented handshake messages.
static CONFIGS: LazyLock<[(Arc<ClientConfig>, Arc<ServerConfig>); 4]> = LazyLock::new(|| {
    let keys = Arc::new(Keys::generate().unwrap());
    [(&TLS13, None), (&TLS12, None), (&TLS13, Some(64)), (&TLS12, Some(64))].map(|(version, fragment)| {
        let mut server = Arc::unwrap_or_clone(tls::server_config(&keys, &[]).unwrap());
        let mut client = ClientConfig::builder_with_provider(server.crypto_provider().clone())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(tls::roots(&tls::pinned(keys.ca_pem()).unwrap()).unwrap())
            .with_no_client_auth();
        (client.max_fragment_size, server.max_fragment_size) = (fragment, fragment);
        (client.into(), server.into())
    })
});

struct Peer {
    records: Records,
    sent: Vec<u8>,
    received: Vec<u8>,
    has_closed: bool,
    has_failed: bool,
}

/// The first byte picks the configuration. Each step is then an operation, whose lowest bit picks the peer,
/// and a number. However the ciphertext is cut or damaged, a peer gets only a prefix of what the other sent.
pub fn tls_records(input: &[u8]) {
    if let Some((&config, script)) = input.split_first() {
        play(config, script);
    }
}

/// Returns the client and the server.
fn play(config: u8, mut script: &[u8]) -> [Peer; 2] {
    let (client, server) = CONFIGS[usize::from(config % 4)].clone();
    let [mut client, mut server] =
        [Records::client(client, SERVER_NAME.try_into().unwrap()), Records::server(server)].map(|records| {
            Peer {
                records: records.unwrap(),
                sent: vec![],
                received: vec![],
                has_closed: false,
                has_failed: false,
            }
        });
    let mut is_damaged = false;
    for _ in 0..MAX_STEPS {
        let Some(&[operation, number]) = script.split_off(..2) else { break };
        let (from, to) =
            if operation % 2 == 0 { (&mut client, &mut server) } else { (&mut server, &mut client) };
        let (number, waiting) = (usize::from(number), from.records.output.len());
        let is_open = !(from.records.state().is_handshaking() || from.has_closed || from.has_failed);
        match operation / 2 % 6 {
            0 => deliver(from, to, waiting, 1 + number + waiting / 256),
            1 => deliver(from, to, number.min(waiting), usize::MAX),
            2 if is_open => {
                let data: Vec<u8> =
                    (from.sent.len()..).take(1 + number * 80).map(|n| (n % 251) as u8).collect();
                assert!(from.records.encrypt(&data).is_ok() || is_damaged);
                from.sent.extend(data);
            }
            3 if is_open => {
                assert!(from.records.close().is_ok() || is_damaged);
                from.has_closed = true;
            }
            4 if waiting > 0 => {
                from.records.output[number * waiting / 256] ^= operation;
                is_damaged = true;
            }
            5 => {
                from.records.output.extend(script.split_off(..number.min(script.len())).unwrap());
                is_damaged = true;
            }
            _ => {}
        }
    }
    for _ in 0..3 {
        deliver(&mut client, &mut server, usize::MAX, usize::MAX);
        deliver(&mut server, &mut client, usize::MAX, usize::MAX);
    }
    for (from, to) in [(&client, &server), (&server, &client)] {
        assert!(from.sent.starts_with(&to.received));
        if !is_damaged {
            assert!(!to.has_failed && !to.records.state().is_handshaking() && to.received == from.sent);
            assert_eq!(to.records.has_peer_closed(), from.has_closed);
        }
    }
    [client, server]
}

/// Passes on at most `length` bytes, in reads of `piece`.
fn deliver(from: &mut Peer, to: &mut Peer, length: usize, piece: usize) {
    let length = length.min(from.records.output.len());
    for arrived in from.records.output.drain(..length).as_slice().chunks(piece) {
        if to.records.has_peer_closed() {
            return;
        }
        let mut input = [&vec![0; to.records.unfinished_len()], arrived].concat();
        let outcome = to.records.decrypt(&mut input, &mut |plaintext| {
            assert!(!to.has_failed);
            to.received.extend(plaintext);
        });
        assert!((outcome.is_err() || !to.has_failed) && to.records.unfinished_len() <= MAX_UNFINISHED);
        to.has_failed = outcome.is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_bring_a_damaged_record_to_a_peer_that_has_closed() {
        for name in ["damage-after-close", "close-after-damage"] {
            let seed = std::fs::read(format!("{}/fuzz/seeds/tls_records/{name}", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
            let [client, _] = play(seed[0], &seed[1..]);
            assert!(client.has_closed && client.has_failed && client.received.is_empty());
        }
    }
}
