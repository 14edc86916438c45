//! The syntax of `GITHUB_ENV`, `GITHUB_OUTPUT` and `GITHUB_STATE`.

/// Reads `NAME=VALUE` lines and `NAME<<DELIMITER` blocks. The caller must stop at the first error.
pub fn assignments(text: &str) -> impl Iterator<Item = Result<(&str, String), String>> {
    let mut lines = text.split('\n');
    std::iter::from_fn(move || {
        let line = lines.find(|line| !line.is_empty())?;
        let block = line.split_once("<<").filter(|(name, end)| !name.contains('=') && !end.is_empty());
        Some(match block.or(line.split_once('=')).filter(|(name, _)| !name.is_empty()) {
            Some((name, end)) if block.is_some() => {
                let mut body = Vec::new();
                loop {
                    match lines.next() {
                        Some(line) if line == end => break Ok((name, body.join("\n"))),
                        Some(line) => body.push(line),
                        None => break Err(format!("no line holds the delimiter `{end}` that ends `{name}`")),
                    }
                }
            }
            Some((name, value)) => Ok((name, value.into())),
            None => Err(format!("expected NAME=VALUE or NAME<<DELIMITER, found `{line}`")),
        })
    })
}

#[cfg(test)]
mod tests {
    fn outputs(text: &str) -> Result<Vec<String>, String> {
        super::assignments(text).map(|found| found.map(|(name, value)| format!("{name}|{value}"))).collect()
    }

    #[test]
    fn values_may_hold_signs_and_lines() {
        let text = "a=b=c<<d\n\nblock<<E=F\none\n\nx=y\nE=F\nempty<<END\nEND\na2=";
        assert_eq!(outputs(text).unwrap(), ["a|b=c<<d", "block|one\n\nx=y", "empty|", "a2|"]);
    }

    #[test]
    fn faults_are_named() {
        assert_eq!(outputs("stray").unwrap_err(), "expected NAME=VALUE or NAME<<DELIMITER, found `stray`");
        assert_eq!(outputs("a<<END\nxEND\n").unwrap_err(), "no line holds the delimiter `END` that ends `a`");
    }
}
