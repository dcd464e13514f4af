//! Networking that knows nothing of Juju.

mod address;
mod admission;
pub mod connect;
pub mod copy;
pub mod frames;
mod listener;
pub mod proxy_header;
mod source;
mod stream;
mod tls;

pub use address::{BadAddress, Host, HostPort, Networks};
pub use admission::{Admission, Capacity, Ticket};
pub use connect::Proxy;
pub use listener::{bind, close};
pub use source::{Allowances, Source};
pub use stream::{Io, Stream};
pub use tls::Tls;
