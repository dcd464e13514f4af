use super::*;

fn field_of(text: &str, name: &'static str) -> Result<String, Malformed> {
    Ok(Json::parse(text)?.fields()?.text(name)?.into_owned())
}

#[test]
fn edits_leave_the_rest_byte_for_byte() {
    let text = r#"{"a":{"n": 18446744073709551617, "s":"\u003c"},"b":[1.10,{"c":"old"}]}"#;
    let mut json = Json::parse(text).unwrap();
    let element = &mut json.fields().unwrap().list("b").unwrap()[1];
    element.fields().unwrap().set_field("c", Json::of("new")).unwrap();
    assert_eq!(json.to_string(), text.replace("old", "new"));
}

#[test]
fn keys_that_go_would_merge_are_refused() {
    for text in [
        r#"{"task":"a","task":"b"}"#,
        r#"{"task":"a","TASK":"b"}"#,
        r#"{"task":"a","\u0074ask":null}"#,
        "{\"task\":\"a\",\"ta\u{17f}\u{212a}\":\"b\"}",
        r#"{"task":"a","other":1,"Other":2}"#,
    ] {
        assert_eq!(field_of(text, "task"), Err(Malformed::RepeatedKey), "{text}");
    }
    assert_eq!(field_of(r#"{"Task":"a"}"#, "task"), Err(Malformed::Misspelt("task")));
    assert_eq!(field_of(r#"{"\u0074ask":"\u0061","Filters":1}"#, "task").unwrap(), "a");
}

#[test]
fn map_keys_keep_their_case() {
    let mut json = Json::parse(r#"{"Key":"upper","key":"first","key":"last"}"#).unwrap();
    assert_eq!(json.map().unwrap().entry("key").unwrap().as_str().unwrap(), "last");
    assert_eq!(json.map().unwrap().entry("Key").unwrap().as_str().unwrap(), "upper");
}

#[test]
fn only_one_whole_value_is_a_message() {
    for text in ["", "{", r#"{"a":1}{"a":2}"#, r#"{"a":01}"#, "{\"a\":\"\n\"}"] {
        assert_eq!(Json::parse(text).err(), Some(Malformed::Syntax), "{text}");
    }
    assert_eq!(field_of(r#"{"a":"\ud800"}"#, "a"), Err(Malformed::Expected("a string")));
}

#[test]
fn a_scalar_in_place_of_a_container_is_left_to_the_reader() {
    let opening = Opening::Members(&[("params", Opening::TOP)]);
    let mut json = Json::parse_opening(r#"{"id":"7","params":1.50}"#, &opening).unwrap();
    assert_eq!(json.fields().unwrap().text("id").unwrap(), "7");
    assert_eq!(json.fields().unwrap().fields("params").err(), Some(Malformed::Expected("an object")));
}

#[test]
fn depth_and_count_are_bounded_but_brackets_in_strings_are_text() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(Json::parse(&nested(64)).is_ok());
    assert_eq!(Json::parse(&nested(65)).err(), Some(Malformed::TooDeep));
    assert!(Json::parse(&format!(r#"["\\","\"{}"]"#, "[".repeat(500))).is_ok());
    assert!(Json::parse(&format!("[{}0]", "0,".repeat(249_999))).is_ok());
    assert_eq!(Json::parse(&format!("[{}0]", "0,".repeat(250_000))).err(), Some(Malformed::TooMany));
}
