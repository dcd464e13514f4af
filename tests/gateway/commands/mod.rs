//! The commands that log in with the Juju client store, and those that handle keys.

mod consume;
mod grant;
mod init;
mod keys;
mod moving;
mod tunnels;

use serde_json::{Map, Value, json};

use crate::harness::*;

const RELEASES: [Release; 3] = [Release::V2_9, Release::V3_6, Release::V4_0];

/// A client store, logged in to each controller as admin with a password. JSON is also YAML.
fn write_store(folder: &Folder, controllers: &[(&str, &Offerer)]) {
    let file = |entry: &dyn Fn(&Offerer) -> Value| {
        let entries: Map<_, _> = controllers.iter().map(|(name, c)| (name.to_string(), entry(c))).collect();
        json!({"controllers": entries}).to_string()
    };
    let controller = |c: &Offerer| json!({"uuid": c.uuid(), "api-endpoints": c.addresses(), "ca-cert": c.ca_pem(), "cloud": "maas"});
    folder.write("juju/controllers.yaml", &file(&controller));
    folder.write("juju/accounts.yaml", &file(&|_| json!({"user": "admin", "password": "admin-password"})));
}

fn edit_store(folder: &Folder, file: &str, change: impl FnOnce(&mut Value)) {
    let name = format!("juju/{file}");
    let mut document: Value = serde_json::from_str(&folder.read(&name)).unwrap();
    change(&mut document["controllers"]);
    folder.write(&name, &document.to_string());
}

/// A controller with the model `admin/shop`, for `consume` to talk to.
fn consuming_controller() -> Offerer {
    let west = Offerer::start(1).unwrap();
    west.edit(|world| drop(world.add_model("shop")));
    west
}

/// Runs a command line, split at spaces, that must succeed. Returns its standard output.
async fn succeed(folder: &Folder, line: &str) -> String {
    folder.succeed(&line.split(' ').collect::<Vec<_>>()).await
}

/// Runs a command line, split at spaces, that must exit with `code` and give `cause`.
async fn fail(folder: &Folder, line: &str, code: i32, cause: &str) {
    let output = folder.run(&line.split(' ').collect::<Vec<_>>()).await;
    assert!(output.code == Some(code) && output.stderr.contains(cause), "{line}: {output:?}");
}

fn read_json(folder: &Folder, name: &str) -> Value {
    serde_json::from_str(&folder.read(name)).unwrap()
}

/// The facade version of the latest call with this name.
fn version_of(controller: &Offerer, name: &str) -> Value {
    let call = controller.history().calls_named(name).pop().unwrap();
    serde_json::from_str::<Value>(&call.text).unwrap()["version"].take()
}
