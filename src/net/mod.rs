//! Networking that knows nothing of Juju.

mod address;
pub mod connect;
mod connections;
pub mod copy;
pub mod frames;
mod listener;
pub mod proxy_header;
mod source;
mod stream;
mod tls;

pub use address::{BadAddress, Host, HostPort, Networks};
pub use connect::Proxy;
pub use connections::{Capacity, Slot, SlotTable};
pub use listener::{bind, close};
pub use source::{RateLimiter, Source};
pub use stream::{Io, Stream};
pub use tls::Tls;
#[cfg(any(test, fuzzing))]
pub use tls::records;
