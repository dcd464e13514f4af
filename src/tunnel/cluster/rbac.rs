//! The permissions that a configuration's exports and imports need, as manifests.
//!
//! There is no Namespace among them: applying a bare one over somebody else's would take its labels away.

use std::collections::BTreeMap;

use super::objects::{EVERY_NAMESPACE, Kind};
use super::{catalog, reconciler};
use crate::config::Config;

const READ: &str = "list, watch";
const WRITE: &str = "list, watch, create, update, delete";
const RBAC: &str = "rbac.authorization.k8s.io";
const USE: &str = "\
# This command applies these, and makes each of their namespaces that does not exist:
#   kubectl auth reconcile --remove-extra-permissions --remove-extra-subjects -f -
";

/// For a gateway that runs as `account` in `own`. Empty if it needs none.
pub fn manifests(config: &Config, own: &str, account: &str) -> String {
    let rule = |kind: Kind, verbs: &str| {
        format!(
            "  - apiGroups: [\"{}\"]\n    resources: [{}]\n    verbs: [{verbs}]\n",
            kind.group(),
            kind.resource()
        )
    };
    // By namespace and use.
    let mut roles = BTreeMap::new();
    if let Some(importer) = &config.service_importer {
        for namespace in reconciler::namespaces(&config.imports, &importer.cluster_domain) {
            roles.insert((namespace, "import"), Kind::OF_A_NAME.map(|kind| rule(kind, WRITE)).concat());
        }
        let rules = roles.entry((own.to_owned(), "import")).or_insert_with(|| rule(Kind::Service, WRITE));
        // Kubernetes cannot limit `create` to a name.
        *rules += &[rule(Kind::Pod, READ), rule(Kind::ConfigMap, "create")].concat();
        *rules += &rule(Kind::ConfigMap, "list, watch, update");
        *rules += &format!("    resourceNames: [{}]\n", reconciler::ledger_name(importer));
    }
    for (kubernetes, export) in
        config.kubernetes.iter().flat_map(|it| config.exports.values().map(move |e| (it, e)))
    {
        for namespace in catalog::namespaces(&export.destinations, &kubernetes.cluster_domain) {
            roles.insert(
                (namespace.to_owned(), "export"),
                catalog::KINDS.map(|kind| rule(kind, READ)).concat(),
            );
        }
    }
    let mut text = String::from(if roles.is_empty() { "" } else { USE });
    for ((namespace, purpose), rules) in roles {
        let name = format!("{own}-{account}-{purpose}");
        let (kind, place) = match namespace.as_str() {
            EVERY_NAMESPACE => ("ClusterRole", String::new()),
            _ => ("Role", format!("  namespace: \"{namespace}\"\n")),
        };
        let head =
            |kind| format!("---\napiVersion: {RBAC}/v1\nkind: {kind}\nmetadata:\n  name: {name}\n{place}");
        text += &format!("{}rules:\n{rules}{}", head(kind.to_owned()), head(format!("{kind}Binding")));
        text += &format!("roleRef:\n  apiGroup: {RBAC}\n  kind: {kind}\n  name: {name}\n");
        text += &format!(
            "subjects:\n  - kind: ServiceAccount\n    name: \"{account}\"\n    namespace: \"{own}\"\n"
        );
    }
    text
}
