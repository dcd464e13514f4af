//! A model that `juju migrate` has moved between two of the gateway's controllers.

use crate::harness::*;

#[tokio::test]
async fn what_the_new_controller_lacks_is_a_problem_until_the_printed_lines_are_set() {
    let (old, new) = (offerer(1), offerer(1));
    let config = |lines: &str| {
        controller("prod", &old, "allow_from = ['127.0.0.0/8']\nrevoked_users = ['eve']")
            + &controller("next", &new, lines)
    };
    let gateway = Gateway::start(&config("")).await;
    let redirect = Redirect {
        controller_uuid: new.uuid().into(),
        addresses: vec!["10.20.0.1:17070".into()],
        ca_pem: new.ca_pem().into(),
    };
    old.edit(|world| world.models[1].migrated_to = Some(redirect));
    let model = old.world().offers.remove(0).model_uuid;
    assert_eq!(gateway.remote("prod").anonymous(Some(&model)).await.err().unwrap().code, Fault::REDIRECT);

    let migrations = async || {
        let status = gateway.status().await;
        let controllers = status["controllers"].as_array().unwrap().iter();
        controllers.flat_map(|c| c["traffic"]["migrations"].as_array().unwrap().clone()).collect::<Vec<_>>()
    };
    let lines = "allow_from = [\"127.0.0.0/8\"]\n";
    let expected = serde_json::json!({"model": model, "to": "next", "lacks": ["allow_from"], "lines": lines});
    assert_eq!(migrations().await, [expected]);
    let admin = gateway.admin_address().to_string();
    let output = gateway.folder.command(&["status", "--admin", &admin]).output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains(lines.trim()));

    let remembered = || std::fs::read_to_string(gateway.folder.path("state/access.json")).unwrap_or_default();
    until("the move to be saved, for eve's older grants", || remembered().contains(&model)).await;

    gateway.folder.configure(&config(lines));
    gateway.reload().await.unwrap();
    assert!(migrations().await.is_empty());
}
