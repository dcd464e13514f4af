use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

const CONFIG: &str = "cmr-gateway.toml";
const INIT_PROD: &str = "init --from-juju prod --advertise prod.test:17070";

fn strings(item: &toml_edit::Item) -> Vec<&str> {
    item.as_array().unwrap().iter().map(|value| value.as_str().unwrap()).collect()
}

fn reserve_spaces(offerer: &Offerer, ha: &str, management: &str) {
    let space = |name: &str, cidr: &str| Space { name: name.into(), cidrs: vec![cidr.into()] };
    offerer.edit(|world| {
        world.spaces = vec![space("ha", ha), space("mgmt", management), space("public", "203.0.113.0/24")];
        (world.ha_space, world.management_space) = (Some("ha".into()), Some("mgmt".into()));
    });
}

#[tokio::test]
async fn four_commands_lead_from_nothing_to_a_relation_on_each_release() {
    for release in RELEASES {
        let (prod, west, folder) = (offerer(1), consuming_controller(), Folder::empty());
        reserve_spaces(&prod, "10.10.0.0/24", "10.20.0.0/24");
        for controller in [&prod, &west] {
            controller.edit(|world| world.release = release);
        }
        write_store(&folder, &[("prod", &prod), ("west", &west)]);

        succeed(&folder, &format!("{INIT_PROD} --listen 127.0.0.1:0")).await;
        let config = folder.config();
        let spaces = config["controllers"]["prod"]["spaces"].as_table().unwrap();
        let spaces: Vec<_> =
            spaces.iter().map(|(name, s)| (name, strings(&s["cidrs"]), s["use"].as_str())).collect();
        assert_eq!(
            spaces,
            [("ha", vec!["10.10.0.0/24"], Some("never")), ("mgmt", vec!["10.20.0.0/24"], Some("never"))]
        );
        folder.edit(|config| drop(config.remove("admin")));
        folder.configure(&folder.read(CONFIG));

        let gateway = Gateway::start_in(folder.clone(), "info").await;
        succeed(&folder, "grant prod:admin/db.pg --output pg.offer").await;
        succeed(&folder, "consume pg.offer --model west:shop --yes").await;

        let item = west.history().saas["pg"].clone();
        let stored = json!({"offer": item, "macaroon": item["macaroon"], "external-controller": item["external-controller"]});
        relate(&prod, &gateway.consumer(), &stored).await;
        let versions = [
            version_of(&prod, "Controller.ControllerConfig"),
            version_of(&prod, "ApplicationOffers.GetConsumeDetails"),
            version_of(&west, "Application.Consume"),
        ];
        let expected = match release {
            Release::V2_9 => [11, 4, 15],
            Release::V3_6 => [12, 5, 20],
            Release::V4_0 => [13, 6, 20],
        };
        assert_eq!(versions, expected);
    }
}

#[tokio::test]
async fn repeating_changes_nothing_and_a_second_controller_is_only_appended() {
    let (prod, staging, folder) = (offerer(1), offerer(1), Folder::empty());
    write_store(&folder, &[("prod", &prod), ("staging.eu", &staging)]);
    succeed(&folder, INIT_PROD).await;
    let edited = format!("\u{feff}{}# no final line end", folder.read(CONFIG)).replace('\n', "\r\n");
    folder.write(CONFIG, &edited);
    let ca = folder.read("keys/ca.pem");

    prod.stop_node(0).await;
    for line in [INIT_PROD, "init", "init --from-juju prod --advertise other.test"] {
        succeed(&folder, line).await;
    }
    fail(&folder, "init --from-juju staging.eu", 2, "--advertise").await;
    fail(&folder, "init --from-juju staging.eu --advertise prod.test", 2, "nothing was written").await;
    assert_eq!(folder.read(CONFIG), edited);

    succeed(&folder, "init --from-juju staging.eu --advertise staging.test").await;
    let added = folder.read(CONFIG).strip_prefix(edited.trim_start_matches('\u{feff}')).unwrap().to_owned();
    assert!(added.contains(staging.uuid()) && !added.replace("\r\n", "").contains('\n'), "{added}");
    assert!(succeed(&folder, "offers staging.eu").await.contains("staging.eu:admin/db.pg"));
    assert_eq!(folder.read("keys/ca.pem"), ca);
}

#[tokio::test]
async fn a_cookie_logs_in_until_it_expires() {
    let (prod, folder) = (offerer(1), Folder::empty());
    write_store(&folder, &[("prod", &prod)]);
    edit_store(&folder, "accounts.yaml", |accounts| accounts["prod"] = json!({"user": "admin"}));
    fail(&folder, INIT_PROD, 1, "juju login -c prod").await;

    let value = STANDARD.encode(prod.login_cookie("admin").to_string());
    let jar = json!([{"Name": "macaroon-1", "Value": value, "Domain": prod.uuid()}]);
    folder.write("juju/cookies/prod.json", &jar.to_string());
    succeed(&folder, INIT_PROD).await;

    prod.edit(|world| world.clock_ahead += std::time::Duration::from_secs(48 * 3600));
    fail(&folder, "offers prod", 1, "has expired; run `juju login -c prod`").await;
}

#[tokio::test]
async fn spaces_that_leave_no_address_stop_it_and_name_the_way_on() {
    let (prod, folder) = (offerer(1), Folder::empty());
    reserve_spaces(&prod, "10.10.0.0/24", "127.0.0.0/8");
    write_store(&folder, &[("prod", &prod)]);
    fail(&folder, INIT_PROD, 1, "is in space mgmt (juju-mgmt-space)").await;
    fail(&folder, &format!("{INIT_PROD} --allow-space public"), 2, "public").await;
    assert!(!folder.path(CONFIG).exists() && !folder.path("keys").exists());

    succeed(&folder, &format!("{INIT_PROD} --allow-space mgmt")).await;
    let spaces = &folder.config()["controllers"]["prod"]["spaces"];
    assert_eq!(
        [spaces["ha"]["use"].as_str(), spaces["mgmt"]["use"].as_str()],
        [Some("never"), Some("allow")]
    );
}

#[tokio::test]
async fn spaces_that_cannot_be_read_are_not_left_out() {
    let (prod, folder) = (offerer(1), Folder::empty());
    reserve_spaces(&prod, "10.10.0.0/24", "10.20.0.0/24");
    write_store(&folder, &[("prod", &prod)]);
    let alice = json!({"user": "alice", "password": "alice-password"});
    edit_store(&folder, "accounts.yaml", |accounts| accounts["prod"] = alice);
    fail(&folder, INIT_PROD, 1, "log in as a superuser").await;
    assert!(!folder.path(CONFIG).exists());
}

#[tokio::test]
async fn a_port_forward_needs_an_address() {
    let (prod, folder) = (offerer(1), Folder::empty());
    write_store(&folder, &[("prod", &prod)]);
    let forward = json!({"type": "kubernetes-port-forward"});
    edit_store(&folder, "controllers.yaml", |controllers| controllers["prod"]["proxy-config"] = forward);
    fail(&folder, INIT_PROD, 1, "only through a Kubernetes port-forward").await;

    let address = prod.address(0).to_string();
    succeed(&folder, &format!("{INIT_PROD} --address {address}")).await;
    assert_eq!(strings(&folder.config()["controllers"]["prod"]["addresses"]), [address]);
}

#[tokio::test]
async fn one_command_sets_up_a_site_and_is_safe_to_repeat() {
    let reserve = || Port::reserve(Port::ANY_ON_LOOPBACK).unwrap();
    let (link_port, prod_port) = (reserve(), reserve());
    let (listen, public) = (link_port.address(), prod_port.address());
    let hub =
        format!("[hub]\nlisten = '{listen}'\nadvertise = '{listen}'\nsites.dc1.ports.prod = '{public}'");
    let hub = Gateway::start(&hub).await;
    let (prod, staging, site) = (offerer(1), offerer(1), Folder::empty());
    write_store(&site, &[("prod", &prod), ("staging", &staging)]);
    for name in ["a.invite", "b.invite"] {
        hub.folder.succeed(&["invite", "dc1", "--output", site.path(name).to_str().unwrap()]).await;
    }
    let line =
        |controller, link, file| format!("init --from-juju {controller} --link {link} --invitation {file}");
    fail(&site, &line("prod", "public", "absent"), 2, "check the path").await;
    fail(&site, &line("prod", "public", "juju/accounts.yaml"), 2, "the invitation has no valid").await;
    fail(&site, &line("staging", "public", "a.invite"), 2, "no port for staging").await;
    assert!(!site.path(CONFIG).exists());

    succeed(&site, &line("prod", "public", "./a.invite")).await;
    let (written, config) = (site.read(CONFIG), site.config());
    assert_eq!(config["links"]["public"]["invitation"].as_str(), Some("a.invite"));
    assert_eq!(strings(&config["controllers"]["prod"]["advertise"]), [public.to_string()]);
    assert!(config["controllers"]["prod"].get("listen").is_none());
    succeed(&site, &line("prod", "public", "a.invite")).await;
    fail(&site, &line("prod", "public", "b.invite"), 2, "has another invitation").await;
    fail(&site, &line("prod", "other", "b.invite"), 2, "exists without that link").await;
    assert_eq!(site.read(CONFIG), written);

    succeed(&site, &(line("staging", "public", "a.invite") + " --advertise hub.test:17071")).await;
    assert_eq!(strings(&site.config()["controllers"]["staging"]["links"]), ["public"]);

    site.edit(|config| drop(config.remove("admin")));
    site.configure(&site.read(CONFIG));
    let _running = Gateway::start_in(site.clone(), "info").await;
    hub.await_status("the link", |status| status["hub"]["sites"][0]["links"][0].is_object()).await;
    let routes = Routes::default();
    routes.add(&public.to_string(), public);
    relate(&prod, &consumer(&routes), &site.grant("prod", OFFER_URL, &[]).await).await;
}

#[tokio::test]
async fn the_subnets_of_its_addresses_are_recorded_if_the_user_may_read_them() {
    let prod = offerer(1);
    let cidrs = vec!["10.10.0.0/24".into(), "127.0.0.0/20".into()];
    prod.edit(|world| world.spaces = vec![Space { name: "alpha".into(), cidrs }]);
    for (user, expected) in [("admin", Some(vec!["127.0.0.0/20"])), ("alice", None)] {
        let folder = Folder::empty();
        write_store(&folder, &[("prod", &prod)]);
        let account = json!({"user": user, "password": format!("{user}-password")});
        edit_store(&folder, "accounts.yaml", |accounts| accounts["prod"] = account);
        succeed(&folder, INIT_PROD).await;
        assert_eq!(folder.config()["controllers"]["prod"].get("subnets").map(strings), expected);
    }
}

#[tokio::test]
async fn commands_take_the_environments_proxy_and_init_writes_it_where_others_cannot_read() {
    let (prod, west, folder) = (offerer(1), consuming_controller(), Folder::empty());
    let (proxy, closed) =
        (ConnectProxy::start(Some("me:p@ss")).await, Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    write_store(&folder, &[("prod", &prod), ("west", &west)]);
    // These names are loopback with no DNS, and only `localhost` itself is exempt from a proxy.
    for (name, controller) in [("prod", &prod), ("west", &west)] {
        let port = closed.address().port();
        proxy.route(&format!("{name}.localhost:{port}"), controller.address(0));
        let endpoints = json!([format!("{name}.localhost.:{port}")]);
        edit_store(&folder, "controllers.yaml", |all| all[name]["api-endpoints"] = endpoints);
    }
    let run = async |line: &str, no_proxy: &str| {
        let variables =
            [("HTTPS_PROXY", format!("me:p%40ss@{}", proxy.address)), ("NO_PROXY", no_proxy.into())];
        let output = folder.command(&Vec::from_iter(line.split(' '))).envs(variables).output().await.unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!said.contains("p@ss") && !said.contains("p%40ss"), "{said}");
        if output.status.success() { Ok(()) } else { Err(said) }
    };
    assert!(run(INIT_PROD, "10.0.0.0/8,.localhost").await.unwrap_err().contains("tcp: "));
    run(INIT_PROD, "10.0.0.0/8").await.unwrap();
    assert_eq!(folder.path(CONFIG).metadata().unwrap().permissions().mode() & 0o077, 0);
    succeed(&folder, "offers prod").await;

    folder.edit(|config| drop(config["controllers"]["prod"].as_table_mut().unwrap().remove("proxy")));
    run("grant prod:admin/db.pg --output pg.offer", "").await.unwrap();
    run("consume pg.offer --model west:shop --yes", "").await.unwrap();

    std::fs::set_permissions(folder.path(CONFIG), PermissionsExt::from_mode(0o644)).unwrap();
    let refusal = run("init --from-juju west --advertise west.test:17071", "").await.unwrap_err();
    assert!(refusal.contains("chmod o-r") && !folder.read(CONFIG).contains("p%40ss"), "{refusal}");
}

#[tokio::test]
async fn a_configured_controller_is_dialled_directly_if_the_environments_proxy_fails() {
    let (prod, folder, proxy) = (offerer(1), Folder::empty(), ConnectProxy::start(None).await);
    write_store(&folder, &[("prod", &prod)]);
    let endpoints = json!([format!("prod.localhost.:{}", prod.address(0).port())]);
    edit_store(&folder, "controllers.yaml", |all| all["prod"]["api-endpoints"] = endpoints);
    succeed(&folder, INIT_PROD).await;
    for url in [proxy.address.to_string(), format!("socks5://{}", proxy.address)] {
        let output = folder.command(&["offers", "prod"]).env("https_proxy", url).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
