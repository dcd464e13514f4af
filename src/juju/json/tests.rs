use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn field_of(text: &str, name: &'static str) -> Result<String, JsonError> {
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
        assert_eq!(field_of(text, "task"), Err(JsonError::RepeatedKey), "{text}");
    }
    assert_eq!(field_of(r#"{"Task":"a"}"#, "task"), Err(JsonError::Misspelt("task")));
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
        assert_eq!(Json::parse(text).err(), Some(JsonError::Syntax), "{text}");
    }
    assert_eq!(field_of(r#"{"a":"\ud800"}"#, "a"), Err(JsonError::Expected("a string")));
}

#[test]
fn a_scalar_in_place_of_a_container_is_left_to_the_reader() {
    let plan = ParsePlan::Members(&[("params", ParsePlan::TOP)]);
    let mut json = Json::parse_with(r#"{"id":"7","params":1.50}"#, &plan).unwrap();
    assert_eq!(json.fields().unwrap().text("id").unwrap(), "7");
    assert_eq!(json.fields().unwrap().fields("params").err(), Some(JsonError::Expected("an object")));
}

#[test]
fn depth_is_bounded_but_brackets_in_strings_are_text() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(Json::parse(&nested(64)).is_ok());
    assert_eq!(Json::parse(&nested(65)).err(), Some(JsonError::TooDeep));
    assert!(Json::parse(&format!(r#"["\\","\"{}"]"#, "[".repeat(500))).is_ok());
}

#[test]
fn skimming_finds_the_end_of_what_is_not_read_and_checks_the_rest() {
    let skimmed = |value: &str| {
        let text = format!(r#"{{"unread":{value},"id":"7"}}"#);
        oracle::assert_agreement(&text);
        Json::skim(&text, &ParsePlan::TOP)?.fields()?.text("id").map(String::from)
    };
    let deep = "[".repeat(200) + &"]".repeat(200);
    for value in [r#"["]","\\","\"]",{"[":[]}]"#, r#"{"}":"\\\"}","":{}}"#, "[01 nonsense]", &deep] {
        assert_eq!(skimmed(value).as_deref(), Ok("7"), "{value}");
    }
    for value in ["01", "\"\n\"", r#""\x""#, "[[]", r#"["]"#, "[]]", r#"0}{"a":0"#] {
        assert_eq!(skimmed(value), Err(JsonError::Syntax), "{value}");
    }
}

#[test]
fn only_values_that_are_opened_are_counted() {
    let list = |count: usize| format!("[{}0]", "0,".repeat(count - 1));
    assert_eq!(Json::parse(&list(250_000)).unwrap().array().unwrap().len(), 250_000);

    let text = format!(r#"{{"id":"7","list":{}}}"#, list(250_001));
    for plan in [ParsePlan::TOP, ParsePlan::Members(&[("list", ParsePlan::TOP)])] {
        let mut json = Json::parse_with(&text, &plan).unwrap();
        let fields = json.fields().unwrap();
        assert_eq!(fields.text("id").unwrap(), "7");
        assert_eq!(fields.list("list").err(), Some(JsonError::TooMany));
        let mut walked = 0;
        let count = |_: &mut Json<'_>| {
            walked += 1;
            Ok(false)
        };
        assert_eq!(fields.field("list").unwrap().unwrap().edit_elements(count), Ok(false));
        assert_eq!(walked, 250_001);
    }
}

#[test]
fn repeats_are_found_among_many_long_keys() {
    let with = |last: &str| {
        let keys: String = (0..127).map(|n| format!(r#""{}{n}":0,"#, "k".repeat(500))).collect();
        field_of(&format!(r#"{{{keys}"{}":0}}"#, last.repeat(500) + "7"), "absent")
    };
    assert_eq!(with("x"), Ok(String::new()));
    for alike in ["k", "K", "\u{212a}"] {
        assert_eq!(with(alike), Err(JsonError::RepeatedKey));
    }
}

#[test]
fn a_walk_edits_in_place_and_keeps_the_rest() {
    let put = |text| Json::Unopened(text).find_entry("k").map(|entry| entry.map_with(Json::of("new")));
    assert_eq!(put("{ }").unwrap(), r#"{ "k":"new"}"#);
    assert_eq!(put(r#"{"K": 1.10}"#).unwrap(), r#"{"K": 1.10,"k":"new"}"#);
    assert_eq!(put(r#"{"k":1, "\u006b" : 2 }"#).unwrap(), r#"{"k":1, "\u006b" : "new" }"#);
    assert_eq!(put("[]"), Err(JsonError::Expected("an object")));

    let mut list = Json::Unopened("[ 1.10, [] ,[2] ]");
    let append = |element: &mut Json<'_>| Ok(element.append([Json::of(&3)].into_iter()).is_ok());
    assert_eq!(list.edit_elements(append), Ok(true));
    assert_eq!(list.to_string(), "[ 1.10, [3] ,[2,3] ]");
}

#[test]
fn edits_cannot_multiply_a_message() {
    let text = format!("[{}0]", "0,".repeat(10_000));
    let grow = |element: &mut Json<'_>| {
        *element = Json::of(&"x".repeat(100));
        Ok(true)
    };
    assert_eq!(Json::Unopened(&text).edit_elements(grow), Err(JsonError::TooLong));
}

#[test]
fn a_key_is_written_back_with_the_escapes_that_it_needs() {
    let mut json = Json::parse(r#"{"a\"\n":1,"\u0062":2}"#).unwrap();
    json.map().unwrap().set_entry("c\\", Json::of(&3));
    assert_eq!(json.take_message(), concat!(r#"{"a\"\n":1,"b":2,"c\\":3}"#, "\n"));
}

#[test]
fn only_whole_numbers_that_fit_are_integers() {
    let integer = |text| Json::parse(text).unwrap().as_integer("an integer").ok();
    assert_eq!(["0", "-7", "9223372036854775807"].map(integer), [0, -7, i64::MAX].map(Some));
    assert_eq!(["-0", "1.0", "1e2", "9223372036854775808", "\"1\"", "[1]"].map(integer), [None; 6]);
}

#[test]
fn every_byte_is_judged_as_serde_json_judges_it_at_every_place_in_a_block() {
    for (byte, place) in (0..=255_u8).flat_map(|byte| (0..75).map(move |place| (char::from(byte), place))) {
        let (before, after) = ("x".repeat(place), "x".repeat(74 - place));
        oracle::assert_agreement(&format!("[\"{before}{byte}{after}\"]"));
        oracle::assert_agreement(&format!("[[\"{before}{byte}{after}\"],{{\"{before}\\{byte}{after}\":0}}]"));
        oracle::assert_agreement(&format!("{{\"{before}\\{byte}0041{after}\":{byte}1{byte}}}"));
        oracle::assert_agreement(&format!("{{\"{before}\\{byte}0041{after}\":1}}"));
    }
}

fn any_json() -> impl Strategy<Value = String> {
    let string = r#""(a|params|[ -!#-\[\]-~é]{0,40}|\\[nt"\\/]|\\u(0061|d800|dc00)){0,3}""#;
    let scalar = prop_oneof![
        string,
        r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,2})?([eE][+-]?[0-9]{1,3})?",
        "true|false|null"
    ];
    scalar.prop_recursive(5, 40, 5, move |value| {
        let spaced = (r"[ \t\r\n]?", value, " ?").prop_map(|(before, value, after)| before + &value + &after);
        let member =
            (string, " ?", spaced.clone()).prop_map(|(key, space, value)| format!("{key}{space}:{value}"));
        prop_oneof![
            prop::collection::vec(spaced, 0..5).prop_map(|elements| format!("[{}]", elements.join(","))),
            prop::collection::vec(member, 0..5).prop_map(|members| format!("{{{}}}", members.join(","))),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_scanner_agrees_with_serde_json(
        text in any_json(),
        place: prop::sample::Index,
        (removed, inserted) in (0..3_usize, r#"[\[\]{}",:\\0-9.eE+\-u \x00\x1f\x0c]?"#),
    ) {
        prop_assert!(Json::parse(&text).is_ok());
        oracle::assert_agreement(&text);
        let start = text.floor_char_boundary(place.index(text.len()));
        let end = text.floor_char_boundary(start + removed);
        oracle::assert_agreement(&[&text[..start], &inserted, &text[end..]].concat());
    }
}

#[test]
fn long_new_values_stand_in_their_places() {
    let (long, longer) = ("x".repeat(100_000), "y".repeat(300_000));
    let mut json = Json::parse(r#"{"a":0,"b":1,"c":2,"d":3,"e":4}"#).unwrap();
    for (key, value) in [("b", &long), ("c", &longer), ("d", &long)] {
        json.map().unwrap().set_entry(key, Json::of(value));
    }
    assert!(json.to_string() == format!(r#"{{"a":0,"b":"{long}","c":"{longer}","d":"{long}","e":4}}"#));
}

#[test]
fn a_key_that_differs_in_one_letters_case_is_a_repeat_wherever_that_letter_is() {
    for length in 1..26 {
        let key = "s".repeat(length);
        for (place, other) in (0..length).flat_map(|place| [(place, "S"), (place, "\u{17f}"), (place, "_")]) {
            let text = format!(r#"{{"{key}":1,"{}{other}{}":2}}"#, &key[..place], &key[place + 1..]);
            let refusal = Json::parse(&text).unwrap().fields().err();
            assert_eq!(refusal, (other != "_").then_some(JsonError::RepeatedKey), "{text}");
        }
    }
}
