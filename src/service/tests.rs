use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpSocket};

use super::*;
use crate::net::Networks;

/// A workload that greets with `name` and then echoes.
async fn workload(name: u8) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut input, mut output) = socket.split();
                output.write_u8(name).await?;
                tokio::io::copy(&mut input, &mut output).await
            });
        }
    });
    address
}

/// Holds a port on which nothing listens.
fn dead() -> (SocketAddr, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (socket.local_addr().unwrap(), socket)
}

fn configuration(targets: &[SocketAddr], allow_from: &str) -> Arc<config::Service> {
    Arc::new(config::Service {
        name: "pg".into(),
        targets: targets.iter().map(|&target| target.into()).collect(),
        advertise: crate::net::HostPort::parse("gw:5432", None).unwrap(),
        allow_from: Networks(vec![allow_from.parse().unwrap()]),
        entrances: config::Entrances::default(),
    })
}

fn start(targets: &[SocketAddr]) -> Arc<Service> {
    let config = configuration(targets, "192.0.2.0/24");
    Service::reconfigure(None, config, config::Health::default(), &Resolver::new(&[]))
}

/// Returns the caller's end and the workload's greeting.
async fn call(service: &Arc<Service>, from: &str) -> Option<(DuplexStream, u8)> {
    let (mut near, far) = tokio::io::duplex(64);
    let (service, peer) = (service.clone(), SocketAddr::new(from.parse().unwrap(), 1));
    tokio::spawn(
        async move { service.serve(Stream::Other(Box::new(far)), &Origin { peer, link: None }).await },
    );
    let greeting = near.read_u8().await.ok()?;
    Some((near, greeting))
}

async fn echoes(caller: &mut DuplexStream) -> bool {
    caller.write_u8(9).await.is_ok() && caller.read_u8().await.is_ok()
}

#[tokio::test]
async fn a_dead_target_costs_no_caller() {
    let (dead, _held) = dead();
    let service = start(&[dead, workload(1).await]);
    let mut open = Vec::new();
    for _ in 0..4 {
        open.push(call(&service, "::ffff:192.0.2.1").await.unwrap());
    }
    let status = service.status();
    assert_eq!((status.connections, status.connections_total, status.failures_total), (4, 4, 0));
    assert_eq!((status.bytes_to_callers, status.targets[0].state), (4, TargetState::Unhealthy));
}

#[tokio::test]
async fn refusals_have_their_reasons() {
    let (dead, _held) = dead();
    let service = start(&[dead]);
    for (from, reason) in [([198, 51, 100, 1], Reason::AllowFrom), ([192, 0, 2, 1], Reason::NoTarget)] {
        let (caller, origin) =
            (Stream::Other(Box::new(tokio::io::empty())), Origin { peer: (from, 1).into(), link: None });
        assert_eq!(service.serve(caller, &origin).await.unwrap_err().reason, reason);
    }
    assert_eq!((service.status().failures_total, service.status().healthy), (1, false));
}

#[tokio::test]
async fn a_reload_ends_only_the_connections_that_it_forbids_and_closing_ends_all() {
    let service = start(&[workload(1).await]);
    let (mut kept, _) = call(&service, "192.0.2.1").await.unwrap();
    let (mut forbidden, _) = call(&service, "192.0.2.200").await.unwrap();
    let narrower = configuration(&[workload(2).await], "192.0.2.0/25");
    Service::reconfigure(Some(service.clone()), narrower, config::Health::default(), &Resolver::new(&[]));
    assert!(forbidden.read_u8().await.is_err());
    assert!(echoes(&mut kept).await);
    assert_eq!(call(&service, "192.0.2.1").await.unwrap().1, 2);

    service.close();
    assert!(kept.read_u8().await.is_err());
    assert!(call(&service, "192.0.2.1").await.is_none());
}
