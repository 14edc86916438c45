//! Workflow text in, cells or complaints out.

#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use repro_workflow::expr::{self, Context};
use repro_workflow::{Cell, Diagnostic, Object, Selector, Value, cells_of, parse};

fn job(body: &str) -> String {
    let body: String = body.lines().map(|line| format!("    {line}\n")).collect();
    format!("on: push\njobs:\n  test:\n    runs-on: linux\n{body}")
}

fn matrix(entries: &str) -> String {
    job(&format!("steps: [run: x]\nstrategy: {{matrix: {{{entries}}}}}"))
}

fn cells(source: &str) -> Result<Vec<Cell>, Diagnostic> {
    let parsed = parse(source);
    let Some(workflow) = parsed.workflow else {
        return Err(parsed.diagnostics.into_iter().find(Diagnostic::is_error).unwrap());
    };
    cells_of("ci", &workflow.jobs[0], &Context::new(Object::default()))
}

/// Each cell as `id | name | matrix`.
#[track_caller]
fn check_cells(source: &str, expected: &[&str]) {
    let line = |cell: &Cell| {
        format!("{} | {} | {}", cell.id, cell.name, serde_json::to_string(&cell.matrix).unwrap())
    };
    assert_eq!(cells(source).unwrap().iter().map(line).collect::<Vec<_>>(), expected);
}

/// The first complaint, as `line: marked text: message`.
#[track_caller]
fn check_complaint(source: &str, expected: &str) {
    let first = parse(source).diagnostics.into_iter().next().unwrap_or_else(|| cells(source).unwrap_err());
    let line = source[..first.span.start].matches('\n').count() + 1;
    let hint = first.hint.map(|hint| format!(" ({hint})")).unwrap_or_default();
    assert_eq!(format!("{line}: {}: {}{hint}", &source[first.span.range()], first.message), expected);
}

#[test]
fn include_extends_matching_cells_and_appends_the_rest() {
    check_cells(
        &matrix("a: [1, 2], b: [x], include: [{c: all}, {a: '2', c: two}, {d: new, a: 3}, {a: 3, e: again}]"),
        &[
            r#"ci/test/1-x | test (1, x) | {"a":1,"b":"x","c":"all"}"#,
            r#"ci/test/2-x | test (2, x) | {"a":2,"b":"x","c":"two"}"#,
            r#"ci/test/3-new | test (3, new) | {"a":3,"d":"new"}"#,
            r#"ci/test/3-again | test (3, again) | {"a":3,"e":"again"}"#,
        ],
    );
}

#[test]
fn exclude_ignores_case_and_matches_objects_in_part() {
    check_cells(
        &matrix("cc: [{id: GCC, v: 9}, {id: clang, v: ''}], exclude: [{cc: {id: gcc}}]"),
        &[r#"ci/test/clang | test (clang) | {"cc":{"id":"clang","v":""}}"#],
    );
}

#[test]
fn expressions_can_give_the_matrix_or_splice_values_in() {
    check_cells(
        &job("strategy:\n  matrix: ${{ fromJSON('{\"n\":[1]}') }}\nname: Cell ${{ matrix.n }}"),
        &[r#"ci/test/1 | Cell 1 | {"n":1}"#],
    );
    assert_eq!(cells(&matrix(r#"n: [0, "${{ fromJSON('[1,2]') }}"]"#)).unwrap().len(), 3);
}

#[test]
fn a_long_name_is_cut_and_ids_do_not_depend_on_order() {
    let cell = &cells(&matrix(&format!("a: [{}]", "x".repeat(200)))).unwrap()[0];
    assert_eq!(cell.name, format!("test ({}...", "x".repeat(91)));
    let ids = |values| cells(&matrix(values)).unwrap().into_iter().map(|cell| cell.id).collect::<Vec<_>>();
    let forward = ids("a: [x y, X/Y]");
    let backward = ids("a: [X/Y, x y]");
    assert_eq!((&forward[0], &forward[1]), (&backward[1], &backward[0]));
    assert_ne!(forward[0], forward[1]);
}

#[test]
fn selectors_take_every_form() {
    let all = cells(&matrix("py: ['3.1', '3.10'], cc: [{name: gcc}, {name: 'a,b'}]")).unwrap();
    for (selector, expected) in [
        ("ci/test/3.10-gcc", &["ci/test/3.10-gcc"][..]),
        ("test (3.1, gcc)", &["ci/test/3.1-gcc"]),
        ("py=3.10", &["ci/test/3.10-gcc", "ci/test/3.10-a-b"]),
        ("test:py=3.1,cc.name=a,b", &["ci/test/3.1-a-b"]),
        ("other:py=3.1", &[]),
        ("missing=", &[]),
    ] {
        let found = Selector(selector).select(&all, |cell| cell);
        assert_eq!(found.iter().map(|cell| cell.id.as_str()).collect::<Vec<_>>(), expected, "{selector}");
    }
    assert_eq!(Selector("test").select(&all, |cell| cell).len(), 4);
    for (start, count) in [("ci/test", 4), ("ci/test/", 4), ("ci", 4), ("ci/", 4), ("c", 0), ("ci/te", 0)] {
        assert_eq!(Selector(start).select(&all, |cell| cell).len(), count, "{start}");
    }
}

#[test]
fn complaints_point_at_their_cause() {
    for (source, expected) in [
        (matrix("py: [3.9, 3.10]"), r#"6: 3.10: `3.10` loses its last zero (write "3.10" in quotes)"#),
        (
            matrix("os: [a], exclude: [{oss: a}]"),
            "6: oss: `exclude` names `oss`, which is no axis of the matrix (did you mean `os`?)",
        ),
        (
            job("steps:\n- run: |\n    é ${{ github.sha }}\n    ${{ matrx.os }}"),
            "8: matrx: there is no context `matrx` here (did you mean `matrix`?)",
        ),
        (
            job("steps:\n- run: x\n  shel: sh"),
            "7: shel: unknown key `shel` is ignored (did you mean `shell`?)",
        ),
        (job("steps:\n- name: x"), "6: name: a step needs `run` or `uses`"),
        (job("steps: [run: x]\nneeds: test"), "6: test: `needs` forms a cycle: test → test"),
        (job("steps: [run: x]\ntimeout-minutes: soon"), "6: soon: expected a number, found `soon`"),
        (job("steps: [run: x]\nenv: {<<: {A: b}}"), "6: <<: GitHub does not support YAML's merge key `<<`"),
        (
            job("steps: [run: x]\nif: ${{ false }} && true"),
            "6: ${{ false }} && true: this condition is always true \
             (remove `${{` and `}}`, or put the whole condition inside one pair)",
        ),
        (
            format!("ci.yml\n\n{}", job("steps: [run: x]")),
            "1: ci.yml: this line is not YAML, so it is read as a title and ignored \
             (GitHub refuses such a file: remove the line, or start it with `#`)",
        ),
    ] {
        check_complaint(&source, expected);
    }
}

#[test]
fn files_read_the_same_however_they_are_saved() {
    let clean = job("steps: [run: x]\nstrategy:\n  matrix:\n    a: [on, \"b c\", 010]");
    let loose = job("steps: [run: x]#note\nstrategy:\n  matrix:\n    a: [\n  on, \"b\nc\",\n010\n]");
    let aliased = job("steps: [run: x]\nenv: {A: &word on}\nstrategy:\n  matrix:\n    a: [*word, b c, 10]");
    for source in [clean.replace('\n', "\r\n"), format!("\u{feff}{clean}"), clean, loose, aliased] {
        let names: Vec<_> = cells(&source).unwrap().into_iter().map(|cell| cell.name).collect();
        assert_eq!(names, ["test (on)", "test (b c)", "test (10)"], "{source}");
    }
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damaged_workflows_get_complaints_within_their_text(
        edits in prop::collection::vec((any::<prop::sample::Index>(), r#"[\[\]{}:#&*!|>'"$é\n\t -]{0,3}"#), 1..6),
    ) {
        let mut source = job("if: a.b\nstrategy: {matrix: {a: &x [1.10, é]}}\nsteps:\n- run: |\n    ${{ env['é'] }}\n- uses: a/b@c");
        for (place, text) in edits {
            let start = source.floor_char_boundary(place.index(source.len()));
            source.replace_range(start..source.ceil_char_boundary(start + 1), &text);
        }
        let parsed = parse(&source);
        prop_assert_eq!(parsed.workflow.is_none(), parsed.diagnostics.iter().any(Diagnostic::is_error));
        for diagnostic in parsed.diagnostics {
            prop_assert!(source.get(diagnostic.span.range()).is_some());
        }
    }

    #[test]
    fn expression_errors_lie_within_their_text(source in r"(a|é|1|'|\.|\*|\(|\)|\[|\]|!|==|&&|\|\||,| |join){0,12}") {
        if let Err(error) = expr::parse(&source, &["a"]) {
            prop_assert!(source.get(error.range).is_some());
        }
    }

    #[test]
    fn text_survives_quoting_and_json(text in ".*") {
        let source = format!("fromJSON(toJSON('{}'))", text.replace('\'', "''"));
        let value = expr::parse(&source, &[]).unwrap().evaluate(&Context::new(Object::default()));
        prop_assert_eq!(value, Ok(Value::from(text)));
    }

    #[test]
    fn every_combination_gets_its_own_shell_safe_id(
        axes in prop::collection::vec(prop::collection::vec("[aA /$é.-]{0,3}", 1..5), 1..4),
    ) {
        let entries: Vec<_> = axes.iter().enumerate().map(|(n, values)| format!("k{n}: {values:?}")).collect();
        let cells = cells(&matrix(&entries.join(", "))).unwrap();
        let ids: std::collections::HashSet<_> = cells.iter().map(|cell| cell.id.as_str()).collect();
        prop_assert_eq!(ids.len(), axes.iter().map(Vec::len).product::<usize>());
        prop_assert!(ids.iter().flat_map(|id| id.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"/-._+@".contains(&byte)));
    }
}
