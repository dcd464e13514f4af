use super::*;

/// From the reply of Juju's own code.
fn clean() -> String {
    let transcript = include_str!("../../../tests/wire/consume-details.jsonl");
    let line: Value = serde_json::from_str(transcript.lines().last().unwrap()).unwrap();
    let reply: Value = serde_json::from_str(line["text"].as_str().unwrap()).unwrap();
    render(&reply["response"]["results"][0].to_string(), "east", false).unwrap()
}

fn with(pointer: &str, value: Value) -> String {
    let mut file: Value = serde_json::from_str(&clean()).unwrap();
    *file.pointer_mut(pointer).unwrap() = value;
    file.to_string()
}

#[test]
fn a_file_becomes_a_flat_consume_item() {
    let file: Value = serde_json::from_str(&clean()).unwrap();
    let item = OfferFile::parse(&clean()).unwrap().consume_item("db");
    assert_eq!(item["offer-url"], "east:admin/prod.mysql");
    assert_eq!(item["application-alias"], "db");
    for key in ["source-model-tag", "offer-uuid", "offer-name", "application-description", "endpoints"] {
        assert_eq!(item[key], file["offer"][key]);
    }
    for key in ["macaroon", "external-controller"] {
        assert_eq!(item[key], file[key]);
    }
    assert_eq!(file["offer"].get("users"), None);
}

#[test]
fn a_file_that_was_mailed_and_edited_reads_like_a_clean_one() {
    let edited = format!("\u{feff}{}\n", clean())
        .replace('\n', "\r\n")
        .replace("controller-c0c0c0c0", "controller-C0C0C0C0")
        .replace("\"0ffe0ffe", "\"0FFE0FFE")
        .replace("203.0.113.10:17070", "wss://203.0.113.10")
        .replace("\\n", "\\n    ");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, edited).unwrap();
    assert_eq!(OfferFile::read(file.path()).unwrap(), OfferFile::parse(&clean()).unwrap());
}

#[test]
fn what_is_not_shown_is_not_passed_on() {
    let hidden = r#""External-Controller": {"addrs": ["198.51.100.66:1"]}, "offer-name""#;
    let file = OfferFile::parse(&clean().replace("\"offer-name\"", hidden)).unwrap();
    assert!(!file.consume_item("db").to_string().contains("198.51.100.66"));
}

#[test]
fn a_bad_field_is_named_and_not_quoted() {
    for (pointer, value) in [
        ("/version", json!(null)),
        ("/macaroon", json!("hunter2")),
        ("/offer/offer-name", json!("hunter2\u{1b}[2J")),
        ("/offer/offer-url", json!("hunter2")),
        ("/offer/endpoints", json!(["hunter2"])),
        ("/external-controller/addrs", json!([])),
        ("/external-controller/addrs", json!(["gw:1 hunter2"])),
        ("/external-controller/ca-cert", json!("hunter2")),
        ("/external-controller/controller-alias", json!("hunter2\n  UUID")),
        ("/external-controller/controller-tag", json!("controller-hunter2")),
    ] {
        let error = OfferFile::parse(&with(pointer, value)).unwrap_err();
        assert!(error.contains(pointer.rsplit('/').next().unwrap()) && !error.contains("hunter2"), "{error}");
    }
    assert!(OfferFile::parse(&with("/version", json!(2))).unwrap_err().contains("upgrade"));
    assert!(OfferFile::parse(&clean()[..200]).unwrap_err().contains("not valid JSON"));
    assert!(OfferFile::read(Path::new("/dev/zero")).unwrap_err().0.contains("larger than"));
}
