//! Inviting, refusing, revoking and reloading.

use std::os::unix::fs::PermissionsExt;

use toml_edit::value;

use super::*;

#[tokio::test]
async fn invite_writes_a_private_file_and_never_overwrites_unasked() {
    let folder = Folder::new(&hub_table(&reserve(), &["hub.test:443".into()])).await;
    let invite = ["invite", "dc1", "--output", "dc1.invite"];
    let first = folder.run(&invite).await;
    let (text, id) = (folder.read("dc1.invite"), first.stdout.trim().rsplit("--id ").next().unwrap());
    let file: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&file["site"], &file["hubs"][0]), (&"dc1".into(), &"hub.test:443".into()));
    assert_eq!(folder.path("dc1.invite").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(first.stderr.contains("invitation issued") && first.stderr.contains(id), "{first:?}");
    assert!(!format!("{first:?}").contains(file["token"].as_str().unwrap()));

    let again = folder.run(&invite).await;
    assert!(again.code != Some(0) && again.stderr.contains("--force"), "{again:?}");
    assert_eq!(folder.read("dc1.invite"), text);
    let report = folder.succeed(&[&invite[..], &["--force", "--json"]].concat()).await;
    assert_ne!(serde_json::from_str::<Value>(&report).unwrap()["id"].as_str().unwrap(), id);
    assert_ne!(folder.read("dc1.invite"), text);

    let unknown = folder.run(&["invite", "dc9", "--output", "dc9.invite"]).await;
    assert!(unknown.code == Some(2) && unknown.stderr.contains("one of: dc1"), "{unknown:?}");
    assert!(!folder.path("dc9.invite").exists());
}

#[tokio::test]
async fn each_refusal_is_explained_on_both_sides() {
    let Federation { hub, site, .. } = &Federation::start().await;
    let stranger = Folder::new(&hub_table(&reserve(), &["hub.test:443".into()])).await;
    stranger.succeed(&["invite", "dc1", "--output", "invitation"]).await;
    let [good, foreign] = [site.folder.read("public.invite"), stranger.read("invitation")]
        .map(|text| serde_json::from_str::<Value>(&text).unwrap());
    let admin_token = Value::from(hub.folder.succeed(&["token"]).await.trim());

    for (field, wrong, at_hub, at_site) in [
        ("token", &foreign["token"], "does not hold", "does not hold"),
        ("token", &admin_token, "another purpose", "another purpose"),
        ("ca_cert", &foreign["ca_cert"], "does not trust", "not from the CA"),
    ] {
        let mut invitation = good.clone();
        invitation[field] = wrong.clone();
        site.folder.write("public.invite", &invitation.to_string());
        site.reload().await.unwrap();
        for (gateway, words) in [(hub, at_hub), (site, at_site)] {
            await_status(gateway, words, |status| status.to_string().contains(words)).await;
            until(words, || Value::from(gateway.logged("refused")).to_string().contains(words)).await;
        }
        await_links(hub, 0).await;
    }
    for gateway in [hub, site] {
        let shown = format!("{}{}", Value::from(gateway.log()), gateway.status().await);
        assert!([&good["token"], &admin_token].iter().all(|token| !shown.contains(token.as_str().unwrap())));
    }
}

#[tokio::test]
async fn revoking_closes_a_link_and_a_new_invitation_restores_it() {
    let federation = Federation::start().await;
    let Federation { hub, site, .. } = &federation;
    let held = federation.call_from("127.0.0.1").await.unwrap();
    let id = hub.status().await["hub"]["sites"][0]["links"][0]["token_id"].take();
    hub.folder.succeed(&["revoke", "--id", id.as_str().unwrap()]).await;
    assert_reset(held).await;
    hub.refusal("link_revoked").await;
    assert!(site.refusal("link_refused").await["detail"].as_str().unwrap().contains("is revoked"));

    let invitation = site.folder.path("public.invite");
    hub.folder.succeed(&["invite", "dc1", "--force", "--output", invitation.to_str().unwrap()]).await;
    await_links(hub, 1).await;
    assert!(federation.call_from("127.0.0.1").await.is_some());
}

#[tokio::test]
async fn reloads_leave_the_link_alone_and_a_removed_port_closes_only_its_callers() {
    let federation = Federation::start().await;
    let Federation { hub, site, offerer, .. } = &federation;
    let consumer = consumer(&federation.routes);
    let (_, relation) = federation.relate(&consumer).await;
    let mut held = federation.call_from("127.0.0.1").await.unwrap();

    hub.folder.succeed(&["rotate-key"]).await;
    hub.folder.succeed(&["rotate-key", "--activate"]).await;
    for gateway in [hub, site] {
        gateway.folder.edit(|config| config["limits"]["drain_timeout"] = value("9s"));
        gateway.reload().await.unwrap();
    }
    assert_echoes(&mut held).await;

    hub.folder.edit(|config| _ = config["hub"]["sites"]["dc1"]["ports"].as_table_mut().unwrap().remove("pg"));
    hub.reload().await.unwrap();
    assert_reset(held).await;
    exchange(offerer, &relation, "still").await;
    assert_eq!((consumer.counts().restarts, hub.logged("link up").len()), (0, 1));

    site.folder.configure(&controller("prod", offerer, ""));
    site.reload().await.unwrap();
    await_links(hub, 0).await;
}

#[tokio::test]
async fn links_show_in_the_reports_and_doctor_leaves_them_alone() {
    let federation = Federation::start().await;
    let Federation { hub, site, .. } = &federation;
    let mut held = federation.call_from("127.0.0.1").await.unwrap();
    let address = hub.folder.config()["hub"]["listen"].as_str().unwrap().to_owned();
    assert!(site.folder.succeed(&["doctor", "public"]).await.contains(&address));
    assert_echoes(&mut held).await;
    assert_eq!(hub.logged("link up").len(), 1);

    for (gateway, label, name) in [(hub, "site", "dc1"), (site, "link", "public")] {
        assert!(gateway.admin("/metrics").await.1.contains(&format!("{{{label}=\"{name}\"}} 1")));
        assert!(gateway.admin("/").await.1.contains(name));
        assert!(gateway.folder.run(&["status"]).await.stdout.contains(name));
    }
}

#[tokio::test]
async fn taking_a_link_out_of_a_service_closes_the_callers_that_came_by_it() {
    let federation = Federation::start().await;
    let (site, through_hub) = (&federation.site, federation.call_from("127.0.0.1").await.unwrap());
    site.folder.edit(|config| config["services"]["pg"]["listen"] = value("127.0.0.4:0"));
    site.reload().await.unwrap();
    let mut direct = call("127.0.0.1", site.bound("127.0.0.4:0").unwrap()).await.unwrap();

    site.folder.edit(|config| _ = config["services"]["pg"].as_table_mut().unwrap().remove("links"));
    site.reload().await.unwrap();
    assert_reset(through_hub).await;
    assert_echoes(&mut direct).await;
}

#[tokio::test]
async fn a_hub_resets_a_caller_that_no_site_serves() {
    let port = reserve();
    let hub = Gateway::start(&hub_table(&port, &[port.address().to_string()])).await;
    let read = async { TcpStream::connect(hub.bound(PG).unwrap()).await?.read_u8().await };
    assert_eq!(read.await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}
