//! Who listens where, so that a clash is found before anything is bound.

use std::net::SocketAddr;

use super::reader::Field;
use super::{OperatorTls, values};
use crate::net::{HostPort, Networks};

#[derive(Default)]
pub struct Sockets(Vec<Claim>);

struct Claim {
    address: SocketAddr,
    /// Where it was made, for the message about a later one.
    place: String,
    user: User,
}

pub enum User {
    /// Controllers can share a socket, because `Host` tells them apart.
    Controller(SharedSettings),
    /// So can exports, because the token does. This is their `proxy_protocol_from`.
    Export(Networks),
    Other,
}

pub struct SharedSettings {
    pub hosts: Vec<HostPort>,
    pub proxy_protocol_from: Networks,
    pub tls: Option<OperatorTls>,
}

impl Sockets {
    /// Reads a listening address and reports its first clash with an earlier one.
    pub fn claim(&mut self, field: &Field, user: User) -> Option<SocketAddr> {
        let address = field.parse(values::listen)?;
        let place = field.line.map_or(field.key.clone(), |line| format!("{} (line {line})", field.key));
        let new = Claim { address, place, user };
        if let Some((message, remedy)) = self.0.iter().find_map(|old| clash(old, &new)) {
            field.error(message, remedy);
        }
        self.0.push(new);
        Some(address)
    }

    /// Where the first socket on one of `ports` was claimed.
    pub fn place_within(&self, ports: &std::ops::RangeInclusive<u16>) -> Option<&str> {
        self.0.iter().find(|claim| ports.contains(&claim.address.port())).map(|claim| claim.place.as_str())
    }

    pub fn claim_default(&mut self, key: &str, address: SocketAddr) -> SocketAddr {
        self.0.push(Claim { address, place: format!("the default {key}"), user: User::Other });
        address
    }
}

fn clash(old: &Claim, new: &Claim) -> Option<(String, &'static str)> {
    let (address, place) = (new.address, &old.place);
    if let (User::Controller(first), User::Controller(second)) = (&old.user, &new.user)
        && old.address == address
    {
        let (difference, remedy) =
            if let Some(host) = first.hosts.iter().find(|host| second.hosts.contains(host)) {
                (
                    format!("both answer to {host}"),
                    "give each its own name in `advertise` and `aliases`, or its own port",
                )
            } else if !same_networks(&first.proxy_protocol_from, &second.proxy_protocol_from) {
                ("their `proxy_protocol_from` differs".into(), "make it the same, or use another port")
            } else if first.tls != second.tls {
                ("their `tls` differs".into(), "make it the same, or use another port")
            } else {
                return None;
            };
        return Some((format!("{address} is shared with {place}, but {difference}"), remedy));
    }
    if let (User::Export(first), User::Export(second)) = (&old.user, &new.user)
        && old.address == address
    {
        let message = format!("{address} is shared with {place}, but their `proxy_protocol_from` differs");
        return (!same_networks(first, second)).then_some((message, "make it the same, or use another port"));
    }
    if address.port() == 0 {
        // The system picks a free port for each address, but one address is still one socket.
        let remedy = "give each its own port, or its own IP address, such as 127.0.0.2:0";
        return (address == old.address)
            .then(|| (format!("{address} is also the socket of {place}"), remedy));
    }
    let overlaps = address.port() == old.address.port()
        && (covers(old.address, address) || covers(address, old.address));
    overlaps.then(|| (format!("{address} clashes with {} of {place}", old.address), "use another port"))
}

/// `[::]` takes IPv4 connections too.
pub fn covers(wide: SocketAddr, narrow: SocketAddr) -> bool {
    wide == narrow || wide.ip().is_unspecified() && (wide.is_ipv6() || narrow.is_ipv4())
}

fn same_networks(a: &Networks, b: &Networks) -> bool {
    a.0.len() == b.0.len() && a.0.iter().all(|network| b.0.contains(network))
}
