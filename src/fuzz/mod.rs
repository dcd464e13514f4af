//! The bodies of the targets in `fuzz/`. Each takes any bytes, and panics only if the gateway is wrong.
//!
//! They are no part of the binary. `cargo test` replays `fuzz/seeds/` through them.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a fuzz target reports")]

mod formats;
mod relation_data;
mod session;
mod streams;
mod tls;
mod tunnel;

pub use formats::{address, json, macaroon, offer_url};
pub use relation_data::rewrite;
pub use session::envelope;
pub use streams::{frames, link, proxy_header};
pub use tls::tls_records;
pub use tunnel::tunnel;

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    type FuzzTarget = fn(&[u8]);

    #[test]
    fn every_seed_passes_its_target() {
        let targets: [(&str, FuzzTarget); _] = [
            ("address", address),
            ("envelope", envelope),
            ("frames", frames),
            ("json", json),
            ("link", link),
            ("macaroon", macaroon),
            ("offer_url", offer_url),
            ("proxy_header", proxy_header),
            ("rewrite", rewrite),
            ("tls_records", tls_records),
            ("tunnel", tunnel),
        ];
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
        assert_eq!(seeds.read_dir().unwrap().count(), targets.len());
        for (name, target) in targets {
            for seed in seeds.join(name).read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                println!("{}", seed.display());
                target(&std::fs::read(seed).unwrap());
            }
        }
    }
}
