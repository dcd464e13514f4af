//! Streams of links whose two ends both write and never read, through a hub, an exporter and an importer.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::crowd;
use super::fixture::{FloodFixture, OPEN_FILES};
use crate::harness::*;

const STREAMS: u32 = 8_000;
/// An export never dials 127.0.0.0/8, so the script gives the private network's loopback this address too.
const WORKLOAD_IP: &str = "10.99.0.1";

/// For the link's other end, so that it is not the first to shed streams.
const ROOMY: &str = "[limits]\nmax_buffered = '4GiB'\n";

static PIECES_WRITTEN: AtomicU64 = AtomicU64::new(0);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn stalled_streams_at_a_hub() {
    let (port, (target, _workload)) = (reserve(), workload());
    let hub = format!(
        "[hub]\nlisten = '{0}'\nadvertise = ['{0}']\n[hub.sites.dc1.ports]\npg = '127.0.0.3:0'\n",
        port.address()
    );
    let fixture = FloodFixture::start_in(Folder::empty(), &hub, OPEN_FILES).await;
    let service = format!(
        "[links.public]\ninvitation = 'peer.invite'\n[services.pg]\ntargets = ['{target}']\n\
         advertise = 'pg.test:5432'\nallow_from = ['127.0.0.0/8']\nlinks = ['public']\n"
    );
    let _site = fixture.gateway.start_invited(&["dc1"], &(service + ROOMY)).await;
    let hub = &fixture.gateway;
    hub.await_status("the link", |it| it["hub"]["sites"][0]["links"][0]["responsive"] == true).await;
    flood(&fixture, hub.bound("127.0.0.3:0").unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn stalled_streams_at_an_exporter() {
    let ([export_port, import_port], (target, _workload)) = ([reserve(), reserve()], workload());
    let fixture = FloodFixture::start_in(Folder::empty(), &export(&export_port, target), OPEN_FILES).await;
    let importer = fixture.gateway.start_invited(&["--export=db"], &(import(&import_port) + ROOMY)).await;
    redirect_to(&importer, &import_port, target).await;
    flood(&fixture, target).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn stalled_streams_at_an_importer() {
    let ([export_port, import_port], (target, _workload)) = ([reserve(), reserve()], workload());
    let exporter = Gateway::start(&(export(&export_port, target) + ROOMY)).await;
    let folder = exporter.invite(&["--export=db"]).await;
    let fixture = FloodFixture::start_in(folder, &import(&import_port), OPEN_FILES).await;
    redirect_to(&fixture.gateway, &import_port, target).await;
    flood(&fixture, target).await;
}

fn reserve() -> Port {
    Port::reserve(Port::ANY_ON_LOOPBACK).unwrap()
}

fn export(listen: &Port, target: SocketAddr) -> String {
    let (listen, port) = (listen.address(), target.port());
    format!(
        "[exports.db]\nhosts = ['{WORKLOAD_IP}']\nports = [{port}]\nlisten = '{listen}'\nadvertise = ['{listen}']\n"
    )
}

fn import(listen: &Port) -> String {
    let listen = listen.address();
    format!(
        "[importer]\nlisten = '{listen}'\nallow_from = ['127.0.0.0/8']\n[imports.db]\ninvitation = 'peer.invite'\n"
    )
}

/// Sends the flood's connections to the importer, once that has its link. The exporter's own go straight.
async fn redirect_to(importer: &Gateway, listen: &Port, target: SocketAddr) {
    importer.await_status("the link", |it| it["imports"][0]["exporters"][0]["session"].is_object()).await;
    let rule = format!(
        "flush ruleset; add table ip flood; add chain ip flood out {{ type nat hook output priority -100; }}; \
         add rule ip flood out ip saddr 127.1.0.0/16 ip daddr {} meta l4proto tcp redirect to :{}",
        target.ip(),
        listen.address().port()
    );
    assert!(Command::new("nft").arg(rule).status().await.unwrap().success());
}

fn workload() -> (SocketAddr, AbortOnDropHandle<()>) {
    let listener = socket_at(WORKLOAD_IP.parse().unwrap()).listen(4096).unwrap();
    let address = listener.local_addr().unwrap();
    let task = tokio::spawn(async move {
        let mut writers = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            writers.spawn(write_and_never_read(stream));
        }
    });
    (address, AbortOnDropHandle::new(task))
}

/// With small buffers, so that what is written piles up in the gateways.
fn socket_at(ip: Ipv4Addr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.set_send_buffer_size(16 << 10).unwrap();
    socket.bind((ip, 0).into()).unwrap();
    socket
}

async fn write_and_never_read(mut stream: TcpStream) {
    static PIECE: [u8; 16 << 10] = [0; _];
    for _ in 0..4096 {
        if stream.write_all(&PIECE).await.is_err() {
            return;
        }
        PIECES_WRITTEN.fetch_add(1, Relaxed);
    }
}

async fn flood(fixture: &FloodFixture, address: SocketAddr) {
    let before = tcp_memory_mib();
    let load = async {
        let callers = crowd(STREAMS, async |number| {
            let stream = socket_at(Ipv4Addr::from_bits(0x7f01_0001 + number % 4)).connect(address).await?;
            Ok(AbortOnDropHandle::new(tokio::spawn(write_and_never_read(stream))))
        });
        let (callers, mut written) = (callers.await, 0);
        assert_eq!(callers.len(), STREAMS as usize);
        // On a busy machine the writes can pause long before the budget is full.
        let is_full = async {
            while !fixture.gateway.refusal_counts().await.contains_key("max_buffered") {
                sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), is_full).await.expect("no limit was reached");
        while std::mem::replace(&mut written, PIECES_WRITTEN.load(Relaxed)) != written {
            sleep(Duration::from_secs(1)).await;
        }
        // Near the kernel's own limit, any connection of the machine may stall or be reset.
        let is_bounded = async || (tcp_memory_mib() < before + 1024).then_some(());
        poll("the stalled streams' sockets to hold under 1 GiB", is_bounded).await;
        callers
    };
    fixture.endure(load, &["max_buffered"]).await;
}

/// For both gateways and the load: the kernel keeps one count for all network namespaces.
fn tcp_memory_mib() -> usize {
    let counts = std::fs::read_to_string("/proc/net/sockstat").unwrap();
    let pages = counts.lines().find(|line| line.starts_with("TCP:")).unwrap().rsplit(' ').next().unwrap();
    pages.parse::<usize>().unwrap() / 256
}
