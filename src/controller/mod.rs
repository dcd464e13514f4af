//! Controller traffic: TLS, the HTTP routes, and the WebSocket relay around `inspect`.

mod backend;
mod bakery;
mod connection;
mod dials;
mod exchange;
mod fair_queue;
pub mod findings;
mod forwarder;
mod lockout;
mod logins;
mod migration;
mod port;
mod recorder;
mod relay;
mod routes;
mod secrets;
mod shared;
mod subrequests;
mod throttle;
mod traffic;
mod upgrade;
pub mod upstream;

use backend::BackendState;
pub use backend::{Backend, Phase};
pub use bakery::Outcome as DischargeOutcome;
pub use port::Caller;
pub use port::ControllerPort;
use shared::Rate;
pub use shared::Shared;
pub use traffic::{ConsumerStatus, TrafficStatus, UnadmittedStatus};
