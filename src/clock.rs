//! Times as they are stored and reported.

/// Whole seconds since 1970, which is how status reports give times.
pub fn unix_seconds(time: std::time::SystemTime) -> u64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
