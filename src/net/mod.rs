//! Networking that knows nothing of Juju.

mod address;
mod budget;
mod connections;
pub mod copy;
mod destinations;
mod entrance;
mod forwards;
pub mod frames;
pub mod http;
mod listener;
pub mod proxy_header;
mod source;
mod stream;
mod tls;

pub use address::{BadAddress, Host, HostPort, HttpProxy, Networks, forbidden};
pub use budget::{Held, MemoryBudget, MemoryShare, STREAM_ALLOWANCE};
pub use connections::{Capacity, Slot, SlotTable};
pub use destinations::{Destinations, HostSet, PortRange};
pub use entrance::{Entrance, Origin};
pub use forwards::{Carrier, Forwards, WorkloadConnection};
pub use listener::{bind, bind_udp, close};
pub use source::{ClientPrefix, RateLimiter};
pub use stream::{Io, LinkIo, Stream, limit_unsent};
pub use tls::Tls;
#[cfg(any(test, fuzzing))]
pub use tls::records;
