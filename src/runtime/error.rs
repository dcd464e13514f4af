//! What can stop a start or a reload.

use std::io;
use std::net::SocketAddr;

use crate::config;
use crate::keys::KeysError;
use crate::keys::tls::TlsError;

/// Why a configuration cannot be put into force.
#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error(transparent)]
    Config(#[from] config::ConfigError),
    #[error(transparent)]
    Keys(#[from] KeysError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot listen on {address} for {role}: {cause}; {}", remedy(cause))]
    Listen { address: SocketAddr, role: String, cause: io::Error },
    #[error("the configuration file is empty; restore it, or stop the gateway if it is to serve nothing")]
    Emptied,
    #[error(
        "keys_dir now holds another CA, which no consumer trusts; restore the keys, or restart to use the new ones"
    )]
    OtherKeys,
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "stop what is using the port, or choose another",
        io::ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
        _ => "use an address of this machine, or 0.0.0.0",
    }
}
