//! Reads the value of `ExecStart=` and its like.

use std::collections::BTreeMap;
use std::io;

use crate::fault;

#[derive(Debug, PartialEq)]
pub struct CommandLine {
    pub words: Vec<String>,
    /// Whether the unit goes on after the command has failed.
    pub may_fail: bool,
    /// Whether it runs as root, whatever `User=` says.
    pub is_privileged: bool,
}

impl CommandLine {
    pub fn parse(text: &str, variables: &BTreeMap<String, String>) -> io::Result<Self> {
        let line = text.trim_start_matches(['-', '@', '+', '!', ':']);
        let prefixes = &text[..text.len() - line.len()];
        let mut written = shlex::split(line).filter(|words| !words.is_empty());
        let mut written = written.take().ok_or_else(|| fault(format!("`{text}` is no command line")))?;
        // The word after the program would be its `argv[0]`.
        if prefixes.contains('@') && written.len() > 1 {
            written.remove(1);
        }
        let expand =
            |word: &String| if prefixes.contains(':') { vec![word.clone()] } else { expand(word, variables) };
        Ok(Self {
            words: written.iter().flat_map(expand).collect(),
            may_fail: prefixes.contains('-'),
            is_privileged: prefixes.contains(['+', '!']),
        })
    }
}

/// A word that is only `$NAME` becomes the variable's words. `${NAME}` becomes its text, anywhere in a word.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> Vec<String> {
    let value = |name: &str| variables.get(name).map_or("", String::as_str);
    let is_name = |name: &&str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    if let Some(name) = word.strip_prefix('$').filter(is_name) {
        return shlex::split(value(name)).unwrap_or_default();
    }
    let mut text = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once('$') {
        text += before;
        let (replacement, next) = match after.strip_prefix('{').and_then(|inner| inner.split_once('}')) {
            Some((name, next)) => (value(name), next),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        text += replacement;
        rest = next;
    }
    vec![text + rest]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_quotes_and_variables_follow_systemd() {
        let variables = [("OPTS".into(), "-a 'b c'".into())].into();
        let parsed =
            CommandLine::parse(r#"-+@/bin/x zero $OPTS $UNSET "<${OPTS}>" 'echo $HOME $$1'"#, &variables);
        let words = ["/bin/x", "-a", "b c", "<-a 'b c'>", "echo $HOME $1"].map(String::from).into();
        assert_eq!(parsed.unwrap(), CommandLine { words, may_fail: true, is_privileged: true });
        assert_eq!(
            CommandLine::parse("x '", &variables).unwrap_err().to_string(),
            "`x '` is no command line"
        );
    }
}
