//! The client of the cluster's API, and its errors in an operator's words.

#[cfg(test)]
pub mod fake;

use kube::{Client, Error};

/// With the service account in a pod, and the kubeconfig's current context elsewhere.
pub async fn client() -> Result<Client, String> {
    Client::try_default().await.map_err(|error| {
        format!(
            "there is no way to a Kubernetes cluster: {error}. In a pod, set automountServiceAccountToken: true; \
             elsewhere, set KUBECONFIG"
        )
    })
}

/// Why `verb` on `resource` failed, and the remedy.
pub fn explain(error: &Error, verb: &str, resource: &str) -> String {
    match error {
        Error::Api(status) if status.code == 403 => {
            format!("no permission to {verb} {resource}: add it to the Role ({})", status.message)
        }
        Error::Api(status) => format!("the API server refused to {verb} {resource}: {}", status.message),
        other => format!("the API server cannot be asked to {verb} {resource}: {other}"),
    }
}
