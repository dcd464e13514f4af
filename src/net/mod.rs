//! Networking that knows nothing of Juju.

mod address;
mod connections;
pub mod copy;
mod destinations;
mod forwards;
pub mod frames;
pub mod http;
mod listener;
pub mod proxy_header;
mod source;
mod stream;
mod tls;

pub use address::{BadAddress, Host, HostPort, Networks, Proxy, forbidden};
pub use connections::{Capacity, Slot, SlotTable};
pub use destinations::{Destinations, HostSet, PortRange};
pub use forwards::{Carrier, Forwards, WorkloadConnection};
pub use listener::{bind, bind_udp, close};
pub use source::{RateLimiter, Source};
pub use stream::{Io, Stream};
pub use tls::Tls;
#[cfg(any(test, fuzzing))]
pub use tls::records;
