//! An API server on loopback, whose every answer a test gives.

use std::time::Duration;

use kube::{Client, Config};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

pub struct Server(TcpListener);

/// A request that waits for its answer. Dropping it ends the answer.
pub struct Call(BufReader<TcpStream>);

fn object(name: &str) -> Value {
    let metadata = json!({"namespace": "db", "name": name, "resourceVersion": "7"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"name": name}})
}

fn failure(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "message": "no", "code": code})
}

impl Server {
    pub async fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn client(&self) -> Client {
        let url = format!("http://{}", self.0.local_addr().unwrap());
        Client::try_from(Config::new(url.parse().unwrap())).unwrap()
    }

    /// The next request that has `part`. Others get no answer.
    pub async fn expect(&self, part: &str) -> Call {
        let find = async {
            loop {
                let (mut socket, mut head) =
                    (BufReader::new(self.0.accept().await.unwrap().0), String::new());
                while !head.ends_with("\r\n\r\n") && socket.read_line(&mut head).await.is_ok_and(|n| n > 0) {}
                if head.contains(part) {
                    return Call(socket);
                }
            }
        };
        timeout(Duration::from_secs(15), find).await.unwrap_or_else(|_| panic!("no request has {part}"))
    }
}

impl Call {
    async fn answer(&mut self, code: u16, body: Value) {
        let text = format!("HTTP/1.1 {code} Fake\r\nconnection: close\r\n\r\n{body}\n");
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// `next` is the token for the next page, or empty.
    pub async fn list(mut self, names: &[&str], next: &str) {
        let items = Vec::from_iter(names.iter().copied().map(object));
        self.answer(200, json!({"metadata": {"resourceVersion": "7", "continue": next}, "items": items}))
            .await;
    }

    pub async fn refuse(mut self, code: u16) {
        self.answer(code, failure(code)).await;
    }

    /// The first event of a watch, which stays open.
    pub async fn event(&mut self, kind: &str, name: &str) {
        self.answer(200, json!({"type": kind, "object": object(name)})).await;
    }

    pub async fn expire(mut self) {
        self.answer(200, json!({"type": "ERROR", "object": failure(410)})).await;
    }
}
