//! Workflows that would exhaust a careless reader.

/// Returns each workflow's name, its text, and a part of the error that refuses it.
pub fn workflows() -> Vec<(&'static str, String, &'static str)> {
    let job = |keys: &str| {
        format!("on: push\njobs:\n  test:\n    runs-on: linux\n    steps: [run: x]\n    {keys}\n")
    };
    let matrix = |entries: &str| job(&format!("strategy: {{matrix: {{{entries}}}}}"));
    let axes: String = (0..9).map(|axis| format!("k{axis}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], ")).collect();
    let level = |n: usize| format!("a{}: &a{0} [{}], ", n + 1, format!("*a{n}, ").repeat(10));
    let aliases = format!("a0: &a0 [x], {}", (0..12).map(level).collect::<String>());
    let nested = |open: &str, close: &str| format!("{}x{}", open.repeat(20_000), close.repeat(20_000));
    let doubling = format!("{}'xx'{}", "format('{0}{0}{0}{0}{0}{0}', ".repeat(40), ")".repeat(40));
    vec![
        ("a billion cells", matrix(&axes), "more than 256 cells"),
        ("a billion cells to filter", matrix(&format!("{axes} exclude: [k0: 0]")), "too many combinations"),
        ("an alias bomb", matrix(&aliases), "with its aliases expanded"),
        ("20,000 nested brackets", matrix(&format!("a: {}", nested("[", "]"))), "nest deeper than 50"),
        ("20,000 nested blocks", job(&format!("name:\n      {}", nested("- ", ""))), "nest deeper than 50"),
        (
            "20,000 nested negations",
            job(&format!("if: ${{{{ {} }}}}", nested("!", ""))),
            "nests deeper than 50",
        ),
        (
            "20,000 nested parentheses",
            job(&format!("if: ${{{{ {} }}}}", nested("(", ")"))),
            "longer than 21000",
        ),
        ("text that grows without end", job(&format!("name: ${{{{ {doubling} }}}}")), "builds more than"),
        ("a file of 2 MB", job(&"#".repeat(2_000_000)), "larger than 1 MiB"),
    ]
}
