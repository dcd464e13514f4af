//! A DNS server on loopback, so that no test asks the machine's own.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record};
use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio_util::task::AbortOnDropHandle;

pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Copy)]
pub enum Outage {
    Silent,
    ServerFailure,
}

#[derive(Default)]
struct Zone {
    /// With their TTLs.
    records: BTreeMap<String, (Vec<IpAddr>, u32)>,
    queries: BTreeMap<String, usize>,
    outage: Option<Outage>,
}

impl Dns {
    pub async fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let (address, zone) = (socket.local_addr().unwrap(), Arc::new(Mutex::new(Zone::default())));
        let served = zone.clone();
        let task = tokio::spawn(async move {
            let mut packet = [0; 4096];
            while let Ok((length, client)) = socket.recv_from(&mut packet).await {
                let reply =
                    Message::from_vec(&packet[..length]).ok().and_then(|query| served.lock().answer(query));
                if let Some(reply) = reply {
                    let _ = socket.send_to(&reply.to_vec().unwrap(), client).await;
                }
            }
        });
        Self { address, zone, _task: AbortOnDropHandle::new(task) }
    }

    /// The table that makes a gateway use this server.
    pub fn table(&self) -> String {
        format!("[dns]\nservers = [\"{}\"]\n", self.address)
    }

    /// With a TTL of one second. A name with no IPs does not exist.
    pub fn set(&self, name: &str, ips: &[&str]) {
        self.set_with_ttl(name, ips, 1);
    }

    pub fn set_with_ttl(&self, name: &str, ips: &[&str], ttl: u32) {
        let ips = ips.iter().map(|ip| ip.parse().unwrap()).collect();
        self.zone.lock().records.insert(name.to_owned(), (ips, ttl));
    }

    pub fn set_outage(&self, outage: Option<Outage>) {
        self.zone.lock().outage = outage;
    }

    pub fn queries_for(&self, name: &str) -> usize {
        self.zone.lock().queries.get(name).copied().unwrap_or(0)
    }
}

impl Zone {
    fn answer(&mut self, query: Message) -> Option<Message> {
        let question = query.queries.first()?.clone();
        let name = question.name().to_ascii().trim_end_matches('.').to_lowercase();
        *self.queries.entry(name.clone()).or_default() += 1;
        let (ips, ttl) = self.records.get(&name).cloned().unwrap_or_default();
        let mut reply = query.into_response();
        match self.outage {
            Some(Outage::Silent) => return None,
            Some(Outage::ServerFailure) => reply.metadata.response_code = ResponseCode::ServFail,
            None if ips.is_empty() => reply.metadata.response_code = ResponseCode::NXDomain,
            None => {
                let asked = ips
                    .into_iter()
                    .map(RData::from)
                    .filter(|data| data.record_type() == question.query_type());
                reply.add_answers(asked.map(|data| Record::from_rdata(question.name().clone(), ttl, data)));
            }
        }
        Some(reply)
    }
}
