//! The shipped examples and the reference page. The addresses in them are only read.

use super::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn reference() -> String {
    fs::read_to_string(format!("{ROOT}/docs/reference/configuration.md")).unwrap()
}

#[test]
fn every_example_loads_without_a_warning() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["prod-ca.pem", "staging-ca.pem", "partner-ca.pem"] {
        fs::write(dir.path().join(name), certificate().0).unwrap();
    }
    fs::write(dir.path().join("public.invite"), invitation().render()).unwrap();
    fs::write(dir.path().join("db.invite"), tunnel::export_invitation(&["*.db"]).render()).unwrap();
    let examples: Vec<_> = fs::read_dir(format!("{ROOT}/config"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
        .collect();
    assert!(!examples.is_empty());
    for example in examples {
        let name = example.file_name().unwrap();
        let config = parse(&fs::read_to_string(&example).unwrap(), &dir.path().join(name));
        assert_eq!(config.unwrap_or_else(|error| panic!("{error}")).warnings, [""; 0]);
        assert!(
            reference().contains(&format!("../../config/{}", name.display())),
            "{name:?} is not in the reference"
        );
    }
}

#[test]
fn the_reference_gives_the_real_default_limits() {
    let reference = reference();
    let section = reference.split("## ").find(|section| section.starts_with("`[limits]`")).unwrap();
    let rows =
        section.lines().filter(|line| line.starts_with("| `")).map(|row| row.split('`').collect::<Vec<_>>());
    let keys: String = rows.map(|row| format!("{} = {}\n", row[1], row[3])).collect();
    assert!(keys.contains("max_message"));
    assert_eq!(read(&format!("[limits]\n{keys}")).limits, Limits::default());
}
