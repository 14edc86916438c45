use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Line, Outline, read_lines, search, write_plain};

/// Shows a line with each styled span as `<classes:text>`.
fn shown(line: &Line) -> String {
    let span = |span: &super::style::Span| match span.style.classes() {
        classes if classes.is_empty() => span.text.clone(),
        classes => format!("<{classes}:{}>", span.text),
    };
    line.spans.iter().map(span).collect()
}

#[track_caller]
fn check(log: &str, expected: &[&str]) {
    let lines = read_lines(&mut log.as_bytes(), 1, 1..=100).unwrap();
    assert_eq!(Vec::from_iter(lines.iter().map(shown)), expected);
}

#[test]
fn colours_become_classes() {
    check("a \x1b[1;31mb\x1b[22m c\nd\x1b[m e", &["a <red bold:b><red: c>", "<red:d> e"]);
    check(
        "\x1b[38;5;46ma\x1b[38;2;0;90;255;4mb\x1b[0;38:2::200:0:0mc",
        &["<green:a><blue underlined:b><red:c>"],
    );
    check("\x1b[30ma\x1b[97mb\x1b[2mc\x1b[0;37;41md", &["ab<grey:c><red filled:d>"]);
}

#[test]
fn returns_glue_nothing_together() {
    check("10%\r20%\r\n\rdone\x1b[2K\x1b[1Gagain\r\r\n\n", &["10%\n20%", "done\nagain", ""]);
    let mut plain = Vec::new();
    write_plain(&mut &b"10%\r\x1b[32m20%\x1b[0m\r\n\rdone\r\r\n"[..], &mut plain).unwrap();
    assert_eq!(plain, b"10%\n20%\ndone\n");
}

#[test]
fn a_sequence_that_never_ends_hides_nothing() {
    check("a\x1b]0;title\nb\x1b[3\nc\x1b", &["a0;title", "b3", "c"]);
    check("\x1b]8;;https://a.test\x1b\\link\x1b]8;;\x07 \x1b(Bend", &["link end"]);
}

#[test]
fn a_huge_line_keeps_its_start_and_its_end() {
    let log = format!("start{}end\nnext error: here", "x".repeat(3 << 20));
    let lines = read_lines(&mut log.as_bytes(), 1, 1..=5).unwrap();
    let first = shown(&lines[0]);
    assert!(first.starts_with("start") && first.ends_with("end") && first.contains(" … "));
    assert_eq!(first.len() - " … ".len() + lines[0].omitted as usize, (3 << 20) + "startend".len());
    let outline = Outline::of(&mut log.as_bytes()).unwrap();
    assert_eq!((outline.lines, &outline.errors[..], outline.start_before(2)), (2, &[2][..], (1, 0)));
}

#[test]
fn errors_and_text_are_found_through_colours_and_across_blocks() {
    let mut log = "cc -Werror error.c: 0 errors\n".repeat(100_000);
    log += "a.c: \x1b[31merror\x1b[0m: no Such thing, error: twice\nok\nsuch\n";
    let outline = Outline::of(&mut log.as_bytes()).unwrap();
    assert_eq!((outline.lines, &outline.errors[..]), (100_003, &[100_001][..]));
    let (line, offset) = outline.start_before(100_001);
    assert!(line > 1);
    let rest = || &log.as_bytes()[offset as usize..];
    assert!(
        shown(&read_lines(&mut rest(), line, 100_001..=100_001).unwrap()[0]).starts_with("a.c: <red:error>")
    );
    let hits = search(&mut rest(), line, line, "such", 10).unwrap();
    let hits = hits.iter().map(|hit| format!("{} {}[{}]{}", hit.line, hit.before, hit.found, hit.after));
    assert_eq!(Vec::from_iter(hits), ["100001 a.c: error: no [Such] thing, error: twice", "100003 [such]"]);
    assert_eq!(search(&mut rest(), line, 100_002, "such", 10).unwrap().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_bytes_lose_a_line_or_hide_the_next(noise in r"(\x1b|\[|\]|38|;|:|5|2|m|\\|\x07|\r|\n|é|.){0,40}") {
        let log = format!("{noise}\nlast");
        let lines = read_lines(&mut log.as_bytes(), 1, 1..=100).unwrap();
        let text = |line: &Line| line.spans.iter().map(|span| span.text.clone()).collect::<String>();
        prop_assert_eq!(lines.len(), log.split('\n').count());
        prop_assert_eq!(Outline::of(&mut log.as_bytes()).unwrap().lines, lines.len() as u64);
        prop_assert_eq!(text(&lines[lines.len() - 1]), "last");
        prop_assert!(!lines.iter().any(|line| text(line).contains(['\x1b', '\r'])));
    }
}
