//! Every limit at its edge: the last that is allowed passes, and the next is refused by name.

mod connections;
mod large;
mod messages;
mod rates;

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

const TRY_AGAIN: &str = "try again";

impl Scene {
    async fn with_limits(limits: &str) -> Self {
        Self::start(&format!("user_logins = true\n[limits]\n{limits}")).await
    }

    /// The gateway as the source 127.0.0.`host` dials it.
    fn seen_from(&self, host: u8) -> Remote {
        self.gateway.remote("prod").calling_from([127, 0, 0, host].into())
    }

    fn model_path(&self) -> String {
        format!("/model/{}/api", self.offer().model_uuid)
    }

    async fn stranger_from(&self, host: u8) -> Result<Connection, Fault> {
        let connection = self.seen_from(host).open(&self.model_path()).await?;
        connection.login("user-jujuanonymous", "", Value::Null).await?;
        Ok(connection)
    }

    async fn grantee_from(&self, host: u8, details: &Value) -> Connection {
        let connection = self.stranger_from(host).await.unwrap();
        connection.call_renewing("WatchOfferStatus", raw::offer_item(details)).await.unwrap();
        connection
    }

    /// The log, the status and the metrics all have `count` refusals for this reason, and none for another.
    async fn assert_refused(&self, reason: &str, count: usize) {
        self.gateway.refusal(reason).await;
        until("the log", || self.gateway.logged("refused").len() >= count).await;
        assert_eq!(self.gateway.refusal_counts().await, [(reason.to_owned(), count as u64)].into());
        let (metrics, sample) =
            (self.gateway.admin("/metrics").await.1, format!("reason=\"{reason}\"}} {count}\n"));
        assert!(metrics.contains(&sample), "{metrics}");
    }
}

#[track_caller]
fn assert_names(text: impl ToString, key: &str) {
    let text = text.to_string();
    assert!(text.contains(&format!("limits.{key};")), "{text}");
}

/// Bounds a wait for something that the gateway owes at once. It is shorter than any default timeout.
async fn soon<T>(outcome: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(9), outcome).await.unwrap()
}

async fn ping(connection: &Connection) -> Result<Value, Fault> {
    connection.call("Pinger", "Ping", json!({})).await
}
