//! What the two ends of a link say to each other, whichever dialled.
//!
//! The layers, from the socket up, are TLS, one [`hello`], HTTP/2 with the opening end as the client, and
//! [`record`]s inside each stream.

pub mod channel;
pub mod hello;
pub mod message;
pub mod meter;
pub mod opener;
pub mod queue;
pub mod record;
pub mod responder;
pub mod session;
pub mod window;
