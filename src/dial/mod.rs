//! Dialling.

pub mod dns;
pub mod lookup;
pub mod race;
pub mod semaphore;
pub mod streak;

use streak::jittered;
