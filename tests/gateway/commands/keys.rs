use super::*;

#[tokio::test]
async fn a_relation_outlives_rotation_and_with_admit_even_its_keys_retirement() {
    let scene = Scene::start("allow_from = [\"127.0.0.1\"]").await;
    let (gateway, folder) = (&scene.gateway, &scene.gateway.folder);
    let (_saas, relation) = scene.relate().await;
    let header =
        async || grant_in(&scene.grant().await["macaroon"]).unwrap().split('.').next().unwrap().to_owned();
    let first = header().await;

    succeed(folder, "rotate-key").await;
    assert_eq!(header().await, first);
    succeed(folder, "rotate-key --activate").await;
    assert_ne!(header().await, first);
    gateway.reload().await.unwrap();
    scene.offerer.expire_macaroons();
    exchange(&scene.offerer, &relation, "rotated").await;
    scene.watch_offer(&scene.grant().await["macaroon"]).await.unwrap();

    moving::set_auth(gateway, "observe").await;
    std::fs::remove_file(folder.path("keys/signing-1.key")).unwrap();
    gateway.reload().await.unwrap();
    moving::admit_the_only_macaroon(gateway).await;
    moving::set_auth(gateway, "enforce").await;
    scene.offerer.expire_macaroons();
    exchange(&scene.offerer, &relation, "retired").await;
    assert_unharmed(&scene.consumer);
}

#[tokio::test]
async fn a_token_is_alone_on_standard_output() {
    let folder = Folder::new("").await;
    let output = folder.run(&["token", "--lifetime", "forever"]).await;
    assert_eq!((output.stdout.lines().count(), output.stdout.split('.').count()), (1, 3));
    assert!(output.stderr.contains("until it is revoked"), "{output:?}");
    fail(&folder, "token --lifetime 0s", 2, "write a duration").await;
}

#[tokio::test]
async fn completions_and_manual_pages_cover_the_commands() {
    let folder = Folder::empty();
    for shell in ["bash", "zsh", "fish"] {
        assert!(succeed(&folder, &format!("completions {shell}")).await.contains("from-juju"), "{shell}");
    }
    succeed(&folder, "man-pages man").await;
    assert!(folder.read("man/cmr-gateway-grant.1").contains("direct"));
}
