mod handshake;
mod replicas;
mod silence;
mod streams;
mod version_1;
mod world;

/// Bytes in which a loss, a repeat or a swap shows.
fn pattern(length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(length / period.len() + 1);
    bytes.truncate(length);
    bytes
}
