//! A name server on loopback, for tests.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use tokio::net::UdpSocket;

/// An IPv4 address, an error code, or silence.
pub type Says = Option<Result<[u8; 4], ResponseCode>>;

pub async fn name_server(delay: Duration, says: impl Fn(&str) -> Says + Send + 'static) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut packet = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut packet).await {
            let mut reply = Message::from_vec(&packet[..length]).unwrap().into_response();
            let question = reply.queries[0].clone();
            match says(&question.name().to_lowercase().to_ascii()) {
                None => continue,
                Some(Err(code)) => reply.metadata.response_code = code,
                Some(Ok(ip)) if question.query_type() == RecordType::A => {
                    reply.add_answer(Record::from_rdata(
                        question.name().clone(),
                        1,
                        RData::from(IpAddr::from(ip)),
                    ));
                }
                Some(Ok(_)) => {}
            }
            tokio::time::sleep(delay).await;
            socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
        }
    });
    address
}
