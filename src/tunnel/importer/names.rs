//! The address table, kept in `state_dir` so that an address still leads to its name after a kill.
//!
//! The file is JSON lines: a header with the version, then one line for each assignment. A later line
//! replaces an earlier one, so a new name costs one small write.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::table::AddressTable;
use crate::files;
use crate::net::Host;
use crate::telemetry::{Reason, Refusal};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Line {
    address: Ipv4Addr,
    name: String,
}

pub struct Names {
    path: PathBuf,
    table: Mutex<AddressTable>,
    loaded: OnceCell<()>,
    /// Held from choosing an address until it is on disk. `None` until the file has been written anew.
    file: Arc<tokio::sync::Mutex<Option<File>>>,
    damage: Mutex<Option<String>>,
    /// Why the latest new name got no address.
    error: Mutex<Option<String>>,
}

impl Names {
    /// Named after the pool, so that replicas can share a folder.
    pub fn new(state_dir: &Path, pool: Ipv4Net) -> Arc<Self> {
        Arc::new(Self {
            path: state_dir.join(format!("importer-{}-{}.jsonl", pool.network(), pool.prefix_len())),
            table: Mutex::new(AddressTable::new(pool)),
            loaded: OnceCell::new(),
            file: Arc::default(),
            damage: Mutex::default(),
            error: Mutex::default(),
        })
    }

    pub async fn address_of(self: &Arc<Self>, name: &str) -> Option<Ipv4Addr> {
        self.load().await;
        self.table.lock().address_of(name, Instant::now())
    }

    pub async fn name_at(self: &Arc<Self>, address: Ipv4Addr) -> Option<Arc<str>> {
        self.load().await;
        self.table.lock().name_at(address, Instant::now())
    }

    /// Returns only once the address is on disk.
    pub async fn assign(self: &Arc<Self>, name: &str) -> Result<Ipv4Addr, Refusal> {
        if let Some(known) = self.address_of(name).await {
            return Ok(known);
        }
        let (mut file, this, name) = (self.file.clone().lock_owned().await, self.clone(), name.to_owned());
        // A task of its own, so that the file and the table agree even if the caller gives up.
        let assigned = spawn_blocking(move || this.assign_blocking(&mut file, name)).await;
        let assigned =
            assigned.unwrap_or_else(|_| Err(Refusal::new(Reason::Draining, "this gateway is shutting down")));
        *self.error.lock() = assigned.as_ref().err().map(ToString::to_string);
        assigned
    }

    fn assign_blocking(&self, file: &mut Option<File>, name: String) -> Result<Ipv4Addr, Refusal> {
        let (mut table, now) = (self.table.lock(), Instant::now());
        if let Some(known) = table.address_of(&name, now) {
            return Ok(known);
        }
        let full = || Refusal::new(Reason::PoolFull, "every address of importer.pool is in use; widen it");
        let line = Line { address: table.choose(&name, now).ok_or_else(full)?, name };
        table.remove(line.address);
        drop(table);

        self.append(file, &line).map_err(|error| {
            let detail = format!("cannot write {}: {error}; make state_dir writable", self.path.display());
            Refusal::new(Reason::StateUnwritable, detail)
        })?;
        self.table.lock().insert(line.address, &line.name, now);
        Ok(line.address)
    }

    /// The first write, and the first after a failure, drops replaced and torn lines.
    fn append(&self, kept: &mut Option<File>, line: &Line) -> io::Result<()> {
        let mut file = match kept.take().filter(|_| self.path.exists()) {
            Some(file) => file,
            None => {
                let entry = |(address, name): (_, &str)| Line { address, name: name.to_owned() };
                let lines: Vec<Line> = self.table.lock().entries().map(entry).collect();
                let mut text = json_line(&Header { version: VERSION })?;
                lines.iter().try_for_each(|line| json_line(line).map(|line| text.extend(line)))?;
                fs::create_dir_all(files::folder_of(&self.path))?;
                files::replace(&self.path, &text, files::PUBLIC)?;
                File::options().append(true).open(&self.path)?
            }
        };
        file.write_all(&json_line(line)?)?;
        file.sync_data()?;
        *kept = Some(file);
        Ok(())
    }

    pub async fn load(self: &Arc<Self>) {
        let this = self.clone();
        self.loaded.get_or_init(async || drop(spawn_blocking(move || this.load_blocking()).await)).await;
    }

    /// Older first, this pool's among them. Those of other pools keep a changed pool's addresses with their names.
    fn load_blocking(&self) {
        let entries = fs::read_dir(files::folder_of(&self.path)).into_iter().flatten().flatten();
        let is_table = |name: &str| name.starts_with("importer-") && name.ends_with(".jsonl");
        let tables = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_table));
        let mut tables = Vec::from_iter(
            tables.map(|entry| (entry.metadata().and_then(|file| file.modified()).ok(), entry.path())),
        );
        tables.sort();
        for (_, path) in tables {
            self.load_file(&path);
        }
    }

    fn load_file(&self, path: &Path) {
        let read = match fs::read(path) {
            Ok(bytes) => read_into(&mut self.table.lock(), &bytes, Instant::now()).map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        };
        if let Err(error) = read
            && path.file_name() == self.path.file_name()
        {
            let damage = format!(
                "{} cannot be read whole: {error}; a name that it lost gets an address again when it is asked for",
                self.path.display()
            );
            tracing::warn!("{damage}");
            *self.damage.lock() = Some(damage);
        }
    }

    /// How many names have an address, and how many could.
    pub fn usage(&self) -> (u64, u64) {
        let table = self.table.lock();
        (table.len() as u64, table.capacity().into())
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.lock().clone()
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.path == other.path
    }

    pub fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }
}

fn json_line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// Keeps every line that can be read. One with no end was cut by a kill, before its answer was sent.
fn read_into(table: &mut AddressTable, bytes: &[u8], now: Instant) -> Result<(), String> {
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    match lines.next().map(serde_json::from_slice) {
        Some(Ok(Header { version: VERSION })) => {}
        Some(Ok(Header { version })) => return Err(format!("its format is version {version}")),
        _ => return Err("it has no header".to_owned()),
    }
    let mut outcome = Ok(());
    for (line, number) in lines.zip(2..) {
        match serde_json::from_slice::<Line>(line).map(|line| (line.address, Host::parse(&line.name))) {
            Ok((address, Ok(Host::Name(name)))) => table.insert(address, &name, now),
            _ => outcome = Err(format!("line {number} is damaged")),
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path) -> Arc<Names> {
        Names::new(folder, "198.18.0.0/24".parse().unwrap())
    }

    #[tokio::test]
    async fn addresses_survive_a_kill_in_the_middle_of_a_write() {
        let folder = tempfile::tempdir().unwrap();
        let names = open(folder.path());
        let first = names.assign("a.db").await.unwrap();
        File::options().append(true).open(&names.path).unwrap().write_all(br#"{"address":"198.1"#).unwrap();

        let names = open(folder.path());
        let second = names.assign("b.db").await.unwrap();
        let names = open(folder.path());
        assert_eq!(names.name_at(first).await.as_deref(), Some("a.db"));
        assert_eq!((names.address_of("b.db").await, names.damage()), (Some(second), None));
    }

    #[tokio::test]
    async fn a_wider_pool_keeps_every_address_and_another_replicas_takes_none() {
        let folder = tempfile::tempdir().unwrap();
        let address = open(folder.path()).assign("a.db").await.unwrap();
        let with_pool = |pool: &str| Names::new(folder.path(), pool.parse().unwrap());
        assert_eq!(with_pool("198.18.0.0/16").address_of("a.db").await, Some(address));
        assert_eq!(with_pool("198.19.0.0/16").address_of("a.db").await, None);
    }

    #[tokio::test]
    async fn version_1_is_read_and_a_damaged_line_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let text = "{\"version\":1}\nnonsense\n{\"address\":\"198.18.0.7\",\"name\":\"a.db\"}\n";
        fs::write(folder.path().join("importer-198.18.0.0-24.jsonl"), text).unwrap();
        let names = open(folder.path());
        assert_eq!(names.address_of("a.db").await, Some([198, 18, 0, 7].into()));
        assert!(
            names.damage().unwrap().contains("importer-198.18.0.0-24.jsonl cannot be read whole: line 2")
        );
    }

    #[tokio::test]
    async fn an_address_that_cannot_be_written_is_not_given() {
        let folder = tempfile::tempdir().unwrap();
        let state = folder.path().join("state");
        fs::write(&state, "").unwrap();
        let names = open(&state);
        assert_eq!(names.assign("a.db").await.unwrap_err().reason, Reason::StateUnwritable);
        assert!(names.address_of("a.db").await.is_none() && names.error().is_some());

        fs::remove_file(&state).unwrap();
        assert!(names.assign("a.db").await.is_ok() && names.error().is_none());
    }
}
