//! `demo`, as a new user runs it.

use crate::harness::*;

#[tokio::test]
async fn the_demo_shows_every_step_and_leaves_nothing_behind() {
    let folder = Folder::empty();
    let output = folder.command(&["demo"]).env("TMPDIR", folder.path("")).output().await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    for step in ["stranded", "renewed", "SIGKILL", "suspended: 0", "is refused", "65535", "hello from pg/0"] {
        assert!(text.contains(step), "{step} is missing from:\n{text}");
    }
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 0);
}
