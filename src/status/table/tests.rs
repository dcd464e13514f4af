use super::*;

fn written(table: Table) -> String {
    let mut out = Vec::new();
    table.write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn a_table_is_aligned_and_printable_and_an_empty_one_is_left_out() {
    let row = |name: &str| [("Name", text(name)), ("Open", text(1)), ("Why", text(""))];
    let table = Table::new("Things", ["a\tb", "c"], row).with_advice([("Add:".into(), Some("x\ny".into()))]);
    assert_eq!(
        written(table.without_columns(&["Open"])),
        "\nThings\n  NAME  WHY\n  a\\tb  -\n  c     -\n  * Add:\n      x\n      y\n"
    );
    assert_eq!(written(Table::new("", ["c"], row)), "NAME  OPEN  WHY\nc     1     -\n");
    assert_eq!(written(Table::new("Things", [], row)), "");
}

#[test]
fn a_wide_section_loses_its_empty_columns_and_has_its_widest_below_each_row() {
    let why = "word ".repeat(30);
    let row = |why: &str| [("Name", text("a")), ("Why", text(why)), ("Label", text("")), ("Open", text(1))];
    let (first, rest) = ("word ".repeat(22), "word ".repeat(8));
    assert_eq!(
        written(Table::new("Things", [why.trim(), ""], row)),
        format!(
            "\nThings\n  NAME  OPEN\n  a     1\n      why: {}\n        {}\n  a     1\n",
            first.trim(),
            rest.trim()
        )
    );
    assert_eq!(written(Table::new("", [why.trim()], row)).lines().count(), 2);
}

proptest::proptest! {
    #[test]
    fn any_section_fits_and_loses_no_text(cells in proptest::array::uniform5("[x界]{0,150}( x{1,40}){0,5}")) {
        let table = Table::new("Things", [&cells], |cells| cells.each_ref().map(|cell| ("Column", code(cell))));
        let mut out = written(table.with_advice([(cells[0].clone(), None)])).into_bytes();
        write_messages(&mut out, "problem", &cells).unwrap();
        let out = String::from_utf8(out).unwrap();
        assert!(out.lines().all(|line| display_width(line) <= WIDTH), "{out}");
        let letters = |text: &str| text.matches(['x', '界']).count();
        assert_eq!(letters(&out), 2 * letters(&cells.concat()) + letters(&cells[0]));
    }
}

#[test]
fn only_suggested_snippets_are_folded() {
    for needs_snippets in [false, true] {
        let table = Table::new("Things", [1], |n| [("N", text(n))]);
        let advice = [("Add:".into(), Some("x = 1".into()))];
        let mut table = Table { needs_snippets, ..table }.with_advice(advice);
        assert_eq!(table.fold_snippets(), !needs_snippets);
        assert_eq!(written(table).contains("x = 1"), needs_snippets);
    }
}
