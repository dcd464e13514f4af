//! What `doctor` learns from one look at one thing.

use std::net::SocketAddr;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// The last stage that was tried.
    pub stage: CheckStage,
    /// What was dialled or asked for, as configured.
    pub subject: String,
    /// Where `subject` led.
    pub address: Option<SocketAddr>,
    /// `None` if the check passed.
    pub fault: Option<Fault>,
    pub detail: Option<String>,
    pub remedy: Option<String>,
    /// The release of the gateway that answered, and what it says that the token reaches.
    pub answer: Option<(String, Vec<String>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckStage {
    Dns,
    Proxy,
    Tcp,
    Tls,
    Hello,
    /// All of the above, for an import.
    Link,
    Token,
    Export,
    Redirect,
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Unresolved,
    Unreachable,
    /// By this gateway, or by the one that answered.
    Refused,
    /// Something answers that is not what was meant.
    Elsewhere,
    /// A Kubernetes Service that does not forward the port to its pods.
    PlaceholderPort,
    ApplicationDown,
}

impl Check {
    pub fn new(stage: CheckStage, subject: impl ToString) -> Self {
        Self {
            stage,
            subject: subject.to_string(),
            address: None,
            fault: None,
            detail: None,
            remedy: None,
            answer: None,
        }
    }

    pub fn failed(self, fault: Fault, detail: impl ToString) -> Self {
        Self { fault: Some(fault), detail: Some(detail.to_string()), ..self }
    }

    pub fn with_remedy(self, remedy: impl ToString) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn has_passed(&self) -> bool {
        self.fault.is_none()
    }

    /// The subject, with the IP that a name led to.
    pub fn label(&self) -> String {
        match self.address.filter(|address| address.to_string() != self.subject) {
            Some(address) => format!("{} ({})", self.subject, address.ip()),
            None => self.subject.clone(),
        }
    }
}

impl std::fmt::Display for CheckStage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
