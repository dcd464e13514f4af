//! Plans, and reloads on a paused clock.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::plan::{Plan, ProcessLimits};
use super::{ApplyError, Gateway};
use crate::config;
use crate::keys::Keys;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        Keys::init(&folder.path("keys")).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, tables: &str) -> PathBuf {
        let path = self.path("gateway.toml");
        std::fs::write(&path, format!("keys_dir = 'keys'\n[admin]\nlisten = '127.0.0.1:0'\n{tables}"))
            .unwrap();
        path
    }

    fn plan(&self, old: Option<&Plan>, tables: &str) -> Result<Plan, ApplyError> {
        let bound = old.iter().flat_map(|old| old.listeners.keys().copied()).collect();
        let (config, keys) = (config::load(&self.write(tables))?, Keys::load(&self.path("keys"))?);
        Plan::new(old, config, keys, &ProcessLimits { open_files: 1 << 20, bound })
    }

    fn controller(&self, listen: SocketAddr, address: SocketAddr) -> String {
        let ca = Keys::load(&self.path("keys")).unwrap().ca_pem().to_owned();
        format!(
            "[controllers.prod]\nuuid = 'c0c0c0c0-0000-4000-8000-000000000001'\naddresses = ['{address}']\n\
             ca_cert = {ca:?}\nadvertise = ['gw.test:443']\nlisten = '{listen}'\n"
        )
    }
}

fn service(name: &str, listen: SocketAddr, target: SocketAddr) -> String {
    format!(
        "[services.{name}]\ntargets = ['{target}']\nlisten = '{listen}'\nadvertise = '{name}.test:1'\n\
         allow_from = ['127.0.0.1']\n"
    )
}

fn port(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// With no runtime, so starting a task or binding a socket would panic.
#[test]
fn a_plan_names_the_sockets_that_change_and_starts_nothing() {
    let folder = Folder::new();
    let plan = |old, services: [(&str, u16, u16); 3]| {
        let services = services.map(|(name, listen, target)| service(name, port(listen), port(target)));
        folder.plan(old, &(folder.controller(port(1), port(9)) + &services.concat())).unwrap()
    };
    let old = plan(None, [("same", 2, 9), ("edited", 3, 9), ("removed", 4, 9)]);
    assert_eq!(old.bind, [0, 1, 2, 3, 4].map(port));

    let services = [("same", 2, 9), ("edited", 3, 8), ("added", 5, 9)];
    let new = plan(Some(&old), services);
    assert_eq!((&new.bind, &new.close), (&vec![port(5)], &vec![port(4)]));
    assert!(Arc::ptr_eq(&old.controller_tls["prod"], &new.controller_tls["prod"]));
}

#[test]
fn a_replaced_ca_is_refused_and_a_certificate_made_again_is_not() {
    let (folder, other) = (Folder::new(), Folder::new());
    let old = folder.plan(None, "").unwrap();
    std::fs::remove_file(folder.path("keys/ca.pem")).unwrap();
    Keys::init(&folder.path("keys")).unwrap();
    assert_ne!(folder.plan(Some(&old), "").unwrap().keys.ca_pem(), old.keys.ca_pem());

    for file in ["keys/ca.pem", "keys/ca.key"] {
        std::fs::rename(other.path(file), folder.path(file)).unwrap();
    }
    assert_eq!(Keys::load(&folder.path("keys")).unwrap().gateway_id(), old.keys.gateway_id());
    assert!(matches!(folder.plan(Some(&old), ""), Err(ApplyError::OtherKeys)));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_cannot_bind_starts_nothing_and_is_retried_until_it_can() {
    let folder = Folder::new();
    let gateway = Gateway::start(&folder.write("")).await.unwrap();
    let follow =
        async |seconds| assert!(timeout(Duration::from_secs(seconds), gateway.follow_files()).await.is_err());
    let (first, tasks) = (gateway.0.current(), Handle::current().metrics().num_alive_tasks());

    let [occupied, upstream] = [0; 2].map(|_| TcpListener::bind(port(0)).unwrap());
    let [listen, target] = [&occupied, &upstream].map(|socket| socket.local_addr().unwrap());
    let free = ([127, 0, 0, 2], 0).into();
    folder.write(&(folder.controller(listen, target) + &service("db", free, target)));
    follow(20).await;
    assert!(gateway.0.reloads.lock().error.as_ref().unwrap().contains(&format!("cannot listen on {listen}")));
    assert!(Arc::ptr_eq(&first, &gateway.0.current()));
    assert_eq!(gateway.0.sockets.configured(), [port(0)]);
    assert_eq!(Handle::current().metrics().num_alive_tasks(), tasks);
    upstream.set_nonblocking(true).unwrap();
    assert!(upstream.accept().is_err(), "a controller or a service was dialled");

    // The files stay as they are, so only the retry can apply them.
    let free_the_port = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        drop(occupied);
    };
    tokio::join!(follow(3), free_the_port);
    assert_eq!(gateway.0.reloads.lock().error, None);
    assert_eq!(gateway.address_of("prod"), Some(listen));

    let second = gateway.0.current();
    folder.write(&folder.controller(listen, target));
    gateway.reload().await.unwrap();
    assert!(Arc::ptr_eq(&second.backends["prod"], &gateway.0.current().backends["prod"]));
    assert_eq!(gateway.0.sockets.configured(), [port(0), listen]);
}
