//! `init --export` and `init --import`. Nothing runs, so every address is only data.

use super::*;

const EXPORT: &str = "init --export db --hosts *.DB.test,203.0.113.9/24 *.svc.cluster.local --ports 5432 9092-9094 --advertise gw.test";

#[tokio::test]
async fn an_export_is_written_once_and_never_changed() {
    let folder = Folder::empty();
    assert!(succeed(&folder, EXPORT).await.contains("invite --export db"));
    let written = folder.read("cmr-gateway.toml");
    let table = "[exports.db]\nhosts = [\"*.db.test\", \"203.0.113.0/24\", \"*.svc.cluster.local\"]\n\
                 ports = [\"5432\", \"9092-9094\"]\nadvertise = [\"gw.test:17071\"]\nlisten = \"0.0.0.0:17071\"\n";
    assert!(written.ends_with(table), "{written}");

    succeed(&folder, EXPORT).await;
    fail(&folder, &EXPORT.replace("5432", "5433"), 2, "exists and differs").await;
    fail(&folder, "init --export a --hosts pg:5432 --ports 1 --advertise gw.test", 2, "with no port").await;
    fail(&folder, "init --export a --hosts pg --advertise gw.test", 2, "--ports").await;
    assert_eq!(folder.read("cmr-gateway.toml"), written);
}

#[tokio::test]
async fn an_import_that_would_harm_the_machine_writes_nothing_until_it_is_narrowed() {
    let (exporter, folder) = (Folder::empty(), Folder::empty());
    succeed(&exporter, EXPORT).await;
    for file in ["first", "second"] {
        succeed(&exporter, &format!("invite --export db --output {file}")).await;
        folder.write(file, &format!("\u{feff}{}", exporter.read(file).replace('\n', "\r\n")));
    }
    fail(&folder, "init --import first", 2, "covers a cluster's whole domain").await;
    fail(&folder, "init --import absent", 2, "cannot read absent").await;
    assert!(!folder.path("db.invite").exists() && !folder.path("cmr-gateway.toml").exists());

    succeed(&folder, "init --import first --hosts *.db.test").await;
    let written = folder.read("cmr-gateway.toml");
    assert!(succeed(&folder, "check").await.contains("1 import"));
    assert!(succeed(&folder, "routes --format nft").await.contains("dnat ip to 127.0.0.1:17072"));

    succeed(&folder, "init --import first").await;
    fail(&folder, "init --import second", 2, "has another invitation").await;
    assert_eq!(folder.read("cmr-gateway.toml"), written);
    assert_eq!(read_json(&folder, "db.invite")["token"], read_json(&exporter, "first")["token"]);
}
