//! The address table, kept in `state_dir` so that an address still leads to its name after a kill.
//!
//! The file is JSON lines: a header with the version, then one line for each assignment. A later line
//! replaces an earlier one, so a new name costs one small write.
//!
//! A copy in the runtime folder covers a lost `state_dir`: a new table would give some addresses to other names while
//! DNS caches still hold them. The copy goes with a reboot, which outlasts those caches.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use aws_lc_rs::digest;
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::table::{AddressTable, SWEEP};
use crate::config::Name;
use crate::files;
use crate::net::{Host, SlotTable};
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
    copy: Option<PathBuf>,
    table: Mutex<AddressTable>,
    loaded: OnceCell<()>,
    /// `path`, unless that could not be read whole. Such a file is never written.
    written: OnceLock<PathBuf>,
    queues: Mutex<HashMap<Name, Arc<Queue>>>,
    /// Held from choosing an address until it is on disk. `None` until the file has been written anew.
    file: Arc<tokio::sync::Mutex<Option<File>>>,
    damage: Mutex<Option<String>>,
    /// Why the latest new name got no address.
    error: Mutex<Option<String>>,
}

/// What waits on behalf of one import.
#[derive(Default)]
pub struct Queue {
    /// DNS questions that wait for its exporter, or for the disk.
    pub questions: SlotTable,
    /// Taken before the file's lock, so that imports write in turn however many names each has waiting.
    turn: tokio::sync::Mutex<()>,
}

impl Names {
    /// Named after the pool, so that replicas can share a folder.
    pub fn new(state_dir: &Path, pool: Ipv4Net, runtime_folder: Option<PathBuf>) -> Arc<Self> {
        let path = state_dir.join(format!("importer-{}-{}.jsonl", pool.network(), pool.prefix_len()));
        let whole = std::path::absolute(&path).unwrap_or_default();
        let id =
            hex::encode(&digest::digest(&digest::SHA256, whole.as_os_str().as_encoded_bytes()).as_ref()[..8]);
        Arc::new(Self {
            path,
            copy: runtime_folder.map(|folder| folder.join(format!("importer-{id}.jsonl"))),
            table: Mutex::new(AddressTable::new(pool)),
            loaded: OnceCell::new(),
            written: OnceLock::new(),
            queues: Mutex::default(),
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

    pub fn queue_of(&self, import: &Name) -> Arc<Queue> {
        self.queues.lock().entry(import.clone()).or_default().clone()
    }

    /// Returns only once the address is on disk.
    pub async fn assign(
        self: &Arc<Self>,
        name: &str,
        queue: &Queue,
        import_of: impl Fn(&str) -> Option<Name> + Send + 'static,
    ) -> Result<Ipv4Addr, Refusal> {
        if let Some(known) = self.address_of(name).await {
            return Ok(known);
        }
        let _turn = queue.turn.lock().await;
        let (mut file, this, name) = (self.file.clone().lock_owned().await, self.clone(), name.to_owned());
        // A task of its own, so that the file and the table agree even if the caller gives up.
        let assigned = spawn_blocking(move || this.assign_blocking(&mut file, name, import_of)).await;
        let assigned =
            assigned.unwrap_or_else(|_| Err(Refusal::new(Reason::Draining, "this gateway is shutting down")));
        *self.error.lock() = assigned.as_ref().err().map(ToString::to_string);
        assigned
    }

    fn assign_blocking(
        &self,
        file: &mut Option<File>,
        name: String,
        import_of: impl Fn(&str) -> Option<Name>,
    ) -> Result<Ipv4Addr, Refusal> {
        let (mut table, now, import) = (self.table.lock(), Instant::now(), import_of(&name));
        if let Some(known) = table.address_of(&name, now) {
            return Ok(known);
        }
        let address = table.has_share_left(&name, import_of, now).then(|| table.choose(&name, now));
        let address = address.flatten().ok_or_else(|| {
            let import = import.as_deref().unwrap_or_default();
            let detail = format!("import {import} has used its share of importer.pool; widen the pool");
            Refusal::new(Reason::PoolFull, detail)
        })?;
        table.remove(address);
        drop(table);

        let (line, path) = (Line { address, name }, self.written.get().unwrap_or(&self.path));
        self.append(path, file, &line).map_err(|error| {
            let detail = format!("cannot write {}: {error}; make state_dir writable", path.display());
            Refusal::new(Reason::StateUnwritable, detail)
        })?;
        // The copy is a precaution, and no reason to refuse a name.
        let _ = self
            .copy
            .iter()
            .try_for_each(|copy| File::options().append(true).open(copy)?.write_all(&json_line(&line)?));
        let mut table = self.table.lock();
        table.insert(address, &line.name, now);
        table.count_for(import);
        Ok(address)
    }

    /// The first write, and the first after a failure, drops replaced and torn lines.
    fn append(&self, path: &Path, kept: &mut Option<File>, line: &Line) -> io::Result<()> {
        let mut file = match kept.take().filter(|_| path.exists()) {
            Some(file) => file,
            None => {
                self.write_whole(path)?;
                File::options().append(true).open(path)?
            }
        };
        file.write_all(&json_line(line)?)?;
        file.sync_data()?;
        *kept = Some(file);
        Ok(())
    }

    fn write_whole(&self, path: &Path) -> io::Result<()> {
        let entry = |(address, name): (_, &str)| Line { address, name: name.to_owned() };
        let lines: Vec<Line> = self.table.lock().entries().map(entry).collect();
        let mut text = json_line(&Header { version: VERSION })?;
        lines.iter().try_for_each(|line| json_line(line).map(|line| text.extend(line)))?;
        fs::create_dir_all(files::folder_of(path))?;
        files::replace(path, &text, files::PUBLIC)
    }

    pub async fn load(self: &Arc<Self>) {
        let load = async || {
            let this = self.clone();
            drop(spawn_blocking(move || this.load_blocking()).await);
            tokio::spawn(sweep(Arc::downgrade(self)));
        };
        self.loaded.get_or_init(load).await;
    }

    /// Older tables first. Those of other pools keep a changed pool's addresses with their names.
    fn load_blocking(&self) {
        self.copy.iter().for_each(|copy| _ = self.load_file(copy));
        let entries = fs::read_dir(files::folder_of(&self.path)).into_iter().flatten().flatten();
        let is_table = |name: &str| name.starts_with("importer-") && name.ends_with(".jsonl");
        let tables = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_table));
        let mut tables = Vec::from_iter(
            tables.map(|entry| (entry.metadata().and_then(|file| file.modified()).ok(), entry.path())),
        );
        tables.sort();
        let outcomes: HashMap<_, _> = tables.iter().map(|(_, path)| (path, self.load_file(path))).collect();
        let (mut path, mut damage) = (self.path.clone(), None);
        for number in 2.. {
            // A folder that cannot be listed may still hold the file.
            let Err(error) = outcomes.get(&path).cloned().unwrap_or_else(|| self.load_file(&path)) else {
                break;
            };
            damage.get_or_insert_with(|| format!("{} cannot be read whole: {error}", path.display()));
            path = self.path.with_extension(format!("{number}.jsonl"));
        }
        *self.damage.lock() = damage.map(|damage| {
            let warning = format!(
                "{damage}; it is left as it is, and names are kept in {}; mend or remove it, and restart",
                path.display()
            );
            tracing::warn!("{warning}");
            warning
        });
        let is_lost = !path.exists() && self.table.lock().len() > 0;
        self.copy.iter().chain(is_lost.then_some(&path)).for_each(|file| _ = self.write_whole(file));
        self.written.get_or_init(|| path);
    }

    fn load_file(&self, path: &Path) -> Result<(), String> {
        match fs::read(path) {
            Ok(bytes) => read_into(&mut self.table.lock(), &bytes, Instant::now()),
            Err(_) if path.symlink_metadata().is_err() => Ok(()),
            Err(error) => Err(error.to_string()),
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

/// The folder that systemd gives the service, or else one in the temporary folder that only this user can write.
pub fn runtime_folder() -> Option<PathBuf> {
    std::env::var_os("RUNTIME_DIRECTORY").map(PathBuf::from).or_else(|| {
        let user = rustix::process::geteuid().as_raw();
        let folder = std::env::temp_dir().join(format!("cmr-gateway-{user}"));
        let _ = fs::DirBuilder::new().mode(0o700).create(&folder);
        let found = folder.symlink_metadata().ok()?;
        (found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0).then_some(folder)
    })
}

async fn sweep(names: Weak<Names>) {
    while names.upgrade().map(|names| names.table.lock().touch_open(Instant::now())).is_some() {
        tokio::time::sleep(SWEEP).await;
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
        Names::new(folder, "198.18.0.0/24".parse().unwrap(), None)
    }

    async fn assign(names: &Arc<Names>, name: &str) -> Result<Ipv4Addr, Refusal> {
        names.assign(name, &Queue::default(), |_| Some("db".into())).await
    }

    #[tokio::test]
    async fn a_table_that_cannot_be_read_is_never_overwritten_and_new_names_are_still_kept() {
        for text in ["{\"version\":2}\n", "", "{\"version\":1}\nnonsense\n"] {
            let folder = tempfile::tempdir().unwrap();
            let names = open(folder.path());
            fs::write(&names.path, text).unwrap();
            let first = assign(&names, "a.db").await.unwrap();
            let second = assign(&open(folder.path()), "b.db").await.unwrap();
            assert_eq!(fs::read_to_string(&names.path).unwrap(), text);
            assert!(names.damage().unwrap().contains("importer-198.18.0.0-24.2.jsonl"));

            fs::remove_file(&names.path).unwrap();
            let names = open(folder.path());
            let found = (names.address_of("a.db").await, names.address_of("b.db").await, names.damage());
            assert_eq!(found, (Some(first), Some(second), None));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_address_of_a_long_connection_is_not_given_away_when_it_drops() {
        let (folder, day) = (tempfile::tempdir().unwrap(), 24 * 60 * SWEEP);
        let names = Names::new(folder.path(), "198.18.0.0/30".parse().unwrap(), None);
        let (connected, idle) =
            (assign(&names, "a.db").await.unwrap(), assign(&names, "b.db").await.unwrap());
        let connection = names.name_at(connected).await;
        tokio::time::sleep(2 * day).await;
        drop(connection);
        assert_eq!(assign(&names, "c.db").await.unwrap(), idle);
        assert_eq!(assign(&names, "d.db").await.unwrap_err().reason, Reason::PoolFull);
    }

    #[tokio::test]
    async fn addresses_survive_a_kill_in_the_middle_of_a_write() {
        let folder = tempfile::tempdir().unwrap();
        let names = open(folder.path());
        let first = assign(&names, "a.db").await.unwrap();
        File::options().append(true).open(&names.path).unwrap().write_all(br#"{"address":"198.1"#).unwrap();

        let names = open(folder.path());
        let second = assign(&names, "b.db").await.unwrap();
        let names = open(folder.path());
        assert_eq!(names.name_at(first).await.as_deref(), Some("a.db"));
        assert_eq!((names.address_of("b.db").await, names.damage()), (Some(second), None));
    }

    #[tokio::test]
    async fn a_lost_table_gives_no_address_to_another_name() {
        let (folder, names) =
            (tempfile::tempdir().unwrap(), Vec::from_iter((0..100).map(|n| format!("pg-{n}.db"))));
        let (state, pool) = (folder.path().join("state"), "198.18.0.0/24".parse().unwrap());
        let fill = async |order: Vec<&String>| {
            let (table, mut given) = (Names::new(&state, pool, Some(folder.path().into())), HashMap::new());
            for name in order {
                given.insert(assign(&table, name).await.unwrap(), name.clone());
            }
            given
        };
        let before = fill(names.iter().collect()).await;
        fs::remove_dir_all(&state).unwrap();
        assert_eq!(fill(names.iter().rev().collect()).await, before);
        let restored = open(&state);
        restored.load().await;
        assert_eq!(restored.usage().0, 100);
    }

    #[tokio::test]
    async fn a_wider_pool_keeps_every_address_and_another_replicas_takes_none() {
        let folder = tempfile::tempdir().unwrap();
        let address = assign(&open(folder.path()), "a.db").await.unwrap();
        let with_pool = |pool: &str| Names::new(folder.path(), pool.parse().unwrap(), None);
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
        assert_eq!(assign(&names, "a.db").await.unwrap_err().reason, Reason::StateUnwritable);
        assert!(names.address_of("a.db").await.is_none() && names.error().is_some());

        fs::remove_file(&state).unwrap();
        assert!(assign(&names, "a.db").await.is_ok() && names.error().is_none());
    }
}
