//! The revocations, admissions and records that a command reads and changes, in files or in a cluster.

use anyhow::anyhow;

use super::Usage;
use crate::access::{Access, Author, Edit, EditError, Files, Outcome, Store};
use crate::cluster_state::Snapshot;
use crate::config::Location;
use crate::credentials::{History, Record, issued};

pub struct State {
    pub location: Location,
    cluster: Option<Snapshot>,
}

impl State {
    pub async fn open(location: Location) -> anyhow::Result<Self> {
        let Some(name) = &location.kubernetes_state else { return Ok(Self { location, cluster: None }) };
        let cluster = Snapshot::read(name).await.map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
        cluster.access_warnings().iter().for_each(|warning| note!("warning: {warning}"));
        Ok(Self { location, cluster: Some(cluster) })
    }

    pub fn with_store<T>(&self, work: impl FnOnce(&dyn Store) -> T) -> T {
        match &self.cluster {
            Some(cluster) => cluster.with_journal(&self.location, |journal| work(&journal)),
            None => work(&Files(&self.location)),
        }
    }

    /// What a gateway that started now would enforce.
    pub fn access(&self) -> Access {
        self.with_store(Access::stored)
    }

    /// With a warning for each file or object that cannot be read.
    pub fn records(&self) -> (Vec<Record>, Vec<String>) {
        let mut all = issued::read(&self.location.issued_dir);
        match History::read(&self.location.state_dir) {
            Ok(seen) => all.records.extend(seen),
            Err(warning) => all.warnings.push(warning),
        }
        let shared = self.cluster.as_ref().map(Snapshot::records).unwrap_or_default();
        ([shared.records, all.records].concat(), [shared.warnings, all.warnings].concat())
    }

    pub async fn edit(&mut self, edits: &[Edit], is_dry_run: bool) -> anyhow::Result<Outcome> {
        let outcome = match &mut self.cluster {
            Some(cluster) => cluster.edit(&self.location, edits, &Author::now(), is_dry_run).await,
            None => Files(&self.location).edit(edits, &Author::now(), is_dry_run),
        };
        let outcome = outcome.map_err(|error| match error {
            EditError::Unreadable(invalid) => invalid.into(),
            EditError::Refused(mistake) => Usage(mistake.to_string()).into(),
            EditError::Unwritable { .. } | EditError::Cluster(_) => anyhow::Error::from(error),
        })?;
        outcome.warning.iter().for_each(|warning| note!("warning: {warning}"));
        Ok(outcome)
    }
}
