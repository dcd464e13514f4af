//! A command's side: reads every object once, and writes only to one that is sound.
//!
//! A command never makes an object. In the wrong namespace it would revoke nothing, and report success.

use futures_util::future::try_join_all;

use super::mirror::Mirror;
use super::object::{self, ACCESS, ALL, Contents, MAX_BYTES, RECORDS, index_of_record, size};
use super::{Connection, Objects, connect, in_time, update};
use crate::access::{Author, Edit, EditError, Journal, Outcome, Store};
use crate::config::Location;
use crate::credentials::{Record, issued};

pub struct Snapshot {
    state: String,
    connection: Connection,
    mirror: Mirror,
}

impl Snapshot {
    pub async fn read(state: &str) -> Result<Self, String> {
        Self::read_on(in_time(connect(state)).await?, state).await
    }

    pub(super) async fn read_on(connection: Connection, state: &str) -> Result<Self, String> {
        let mut mirror = Mirror::new(state);
        let get = async |index| in_time(connection.get(&object::name(state, index))).await;
        let objects = try_join_all(ALL.map(get)).await?;
        objects.iter().enumerate().for_each(|(index, object)| mirror.observe(index, object));
        if !mirror.is_started() {
            return Err(format!(
                "namespace {} has no such state; start the gateway's pods first, or name their namespace in the \
                 kubeconfig's context",
                connection.namespace()
            ));
        }
        Ok(Self { state: state.to_owned(), connection, mirror })
    }

    pub fn place(&self) -> String {
        format!("the cluster's {}/{}", self.connection.namespace(), self.state)
    }

    /// Why a revocation may be unknown.
    pub fn access_warnings(&self) -> Vec<String> {
        ACCESS.filter_map(|index| self.mirror.problem(index)).collect()
    }

    pub fn with_journal<T>(&self, location: &Location, work: impl FnOnce(Journal) -> T) -> T {
        with_journal(&self.mirror, location, work)
    }

    pub fn records(&self) -> issued::Contents {
        let mut contents = self.mirror.records();
        contents.warnings.extend(RECORDS.filter_map(|index| self.mirror.problem(index)));
        contents
    }

    /// All of the edits go to one object, so either all are made or none is.
    pub async fn edit(
        &mut self,
        location: &Location,
        edits: &[Edit],
        author: &Author,
        is_dry_run: bool,
    ) -> Result<Outcome, EditError> {
        let index = self.mirror.emptiest().ok_or_else(|| "no access object is sound".to_owned())?;
        let (name, mut is_new) = (self.mirror.name(index), Vec::new());
        update(&*self.connection, &name, |object| {
            self.mirror.observe(index, object);
            let mut contents = Contents::decode(&object.data).map_err(|_| unsound(&name))?;
            let added = with_journal(&self.mirror, location, |journal| {
                is_new = journal.edit(edits, author, is_dry_run)?.is_new;
                Ok::<_, EditError>(journal.into_added())
            })?;
            if added.is_empty() {
                return Ok(None);
            }
            contents.access.extend(added);
            if size(&contents) > MAX_BYTES {
                let remedy = "list the entry in the configuration instead";
                return Err(EditError::from(format!("even ConfigMap {name} has no room; {remedy}")));
            }
            Ok(Some(contents.encode()))
        })
        .await?;
        Ok(Outcome { place: self.place(), is_new, snippet: String::new(), warning: None })
    }

    /// Reads no object but the record's own.
    pub async fn record(state: &str, record: Record) -> Result<(), String> {
        record_on(&*in_time(connect(state)).await?, state, record).await
    }
}

pub(super) async fn record_on(objects: &dyn Objects, state: &str, record: Record) -> Result<(), String> {
    let name = object::name(state, index_of_record(&record.id));
    update(objects, &name, |object| {
        let stored = Contents::decode(&object.data).map_err(|_| unsound(&name))?;
        let mut contents = stored.clone();
        contents.add_records([record.clone()]);
        Ok((contents != stored).then(|| contents.encode()))
    })
    .await
}

fn with_journal<T>(mirror: &Mirror, location: &Location, work: impl FnOnce(Journal) -> T) -> T {
    let objects = mirror.access();
    work(Journal::new(location, objects.iter().flat_map(|contents| &contents.access)))
}

fn unsound(name: &str) -> String {
    format!("ConfigMap {name} is missing or damaged; see `cmr-gateway status` in a pod")
}
