//! Networking that knows nothing of Juju.

mod address;
pub mod connect;
pub mod copy;
pub mod proxy_header;
mod stream;

pub use address::{BadAddress, Host, HostPort, Networks};
pub use connect::Proxy;
pub use stream::{Io, Stream};
