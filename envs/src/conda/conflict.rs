//! Shortens the solver's account of a conflict, which has a line for each build that it tried.

const MAX_LINES: usize = 10;
/// The solver's wording for a request that causes no conflict by itself.
const INSTALLABLE: &str = " can be installed";

/// Keeps each request, and below one that cannot be met the first chain of causes.
pub fn brief(account: &str) -> String {
    if account.lines().count() <= MAX_LINES {
        return account.into();
    }
    let mut kept: Vec<(usize, String)> = Vec::new();
    // The depth of the next line of the chain that is being followed.
    let mut next = None;
    // Requests that conflict with each other stand below a heading.
    let mut top = 0;
    for line in account.lines() {
        let text = line.trim_start_matches(['│', '├', '└', '─', ' ']);
        let depth = (line.chars().count() - text.chars().count()) / 3;
        if depth == 0 {
            top = usize::from(text.starts_with("The following"));
        }
        if depth > top && next != Some(depth) {
            next = None;
        } else if let Some((request, _)) = text.split_once(INSTALLABLE).filter(|_| depth <= top) {
            kept.push((depth, format!("{request} could be installed on its own")));
            next = None;
        } else {
            kept.push((depth, text.into()));
            next = Some(depth + 1);
        }
    }
    // The end says what fails, so a long chain loses its middle.
    if kept.len() > MAX_LINES {
        kept.splice(MAX_LINES / 2..=kept.len() - MAX_LINES / 2, [(1, "...".into())]);
    }
    kept.iter().map(|(depth, text)| "  ".repeat(*depth) + text).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_account_keeps_the_requests_and_one_chain() {
        let builds = "│  ├─ app 1 would require\n│  │  └─ lib 2, which can be installed\n".repeat(40);
        let account = format!(
            "The following packages are incompatible\n\
             ├─ app * can be installed with any of the following options:\n{builds}\
             └─ old * cannot be installed because there are no viable options:\n   \
             ├─ old 2 would require\n   │  └─ lib 1, which conflicts\n   └─ old 1 would require\n      └─ lib 0"
        );
        let expected = "The following packages are incompatible\n  app * could be installed on its own\n  \
            old * cannot be installed because there are no viable options:\n    old 2 would require\n      \
            lib 1, which conflicts";
        assert_eq!(super::brief(&account), expected);
        let alone =
            format!("old * cannot be installed:\n{}", "├─ old 1 would require\n│  └─ lib\n".repeat(9));
        assert_eq!(super::brief(&alone), "old * cannot be installed:\n  old 1 would require\n    lib");
        assert_eq!(super::brief(&"one more\n".repeat(30)).lines().count(), super::MAX_LINES);
    }
}
