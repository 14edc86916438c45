//! The secrets that the user gives to a run.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexMap;
use repro_workflow::Object;

use crate::{Error, MIN_SCREENED, Result, read_text};

/// GitHub's limit on one secret.
const MAX_VALUE_BYTES: usize = 48 << 10;
const MAX_FILE_BYTES: usize = 8 << 20;

/// The secrets, by upper-case name. No message quotes a value, and the type has no `Debug` on purpose.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Secrets(IndexMap<String, String>);

impl Secrets {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if !is_name(name) {
            return Err(Error::input("a secret's name holds only letters, digits, `_` and `-`"));
        }
        if value.len() > MAX_VALUE_BYTES {
            return Err(Error::input(format!(
                "the secret {name} is larger than {} KiB",
                MAX_VALUE_BYTES >> 10
            )));
        }
        crate::diagnostics::hide(value);
        self.0.insert(name.to_uppercase(), value.into());
        Ok(())
    }

    /// Reads `NAME=VALUE` lines. A value in quotes may span lines, and nothing in it is expanded.
    pub fn read_file(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path, MAX_FILE_BYTES)?;
        self.parse(&text).map_err(|(line, fault)| Error::input(format!("{}:{line}: {fault}", path.display())))
    }

    /// Fails with the number of the faulty line and a message.
    fn parse(&mut self, text: &str) -> Result<(), (usize, String)> {
        let mut lines = (1..).zip(text.lines());
        while let Some((number, line)) = lines.next() {
            let line = line.trim_start();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
            let (name, written) = assignment.ok_or((number, "expected NAME=VALUE".into()))?;
            let value = written.trim_start();
            let value = match value.chars().next().filter(|first| matches!(first, '"' | '\'')) {
                None if value.contains('\r') => {
                    return Err((number, "lines must end with LF or CRLF, not with CR".into()));
                }
                None => written.split(" #").next().unwrap_or_default().trim().to_owned(),
                Some(quote) => {
                    let mut quoted = value[1..].to_owned();
                    while !quoted.contains(quote) {
                        let unclosed = || (number, format!("this value has no closing {quote}"));
                        quoted.extend(["\n", lines.next().ok_or_else(unclosed)?.1]);
                    }
                    let (value, rest) = quoted.split_once(quote).unwrap_or_default();
                    if !rest.trim().is_empty() && !rest.trim().starts_with('#') || rest.contains('\r') {
                        return Err((number, format!("text follows the {quote} that closes this value")));
                    }
                    value.to_owned()
                }
            };
            self.set(name.trim(), &value).map_err(|error| (number, error.to_string()))?;
        }
        Ok(())
    }

    /// Returns a warning for each secret that is too short to screen files for.
    pub fn too_short(&self) -> impl Iterator<Item = String> {
        let short = self.0.iter().filter(|(_, value)| (1..MIN_SCREENED).contains(&value.trim().len()));
        short.map(|(name, _)| {
            format!(
                "the secret {name} is too short to screen: with fewer than {MIN_SCREENED} bytes it is masked in logs, \
                 but stays in files, caches and artifacts"
            )
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&name.to_uppercase()).map(String::as_str)
    }

    /// Returns the secrets of a called workflow: the `passed` ones, and `GITHUB_TOKEN`, which it always gets.
    pub fn passing(&self, passed: impl IntoIterator<Item = (String, String)>) -> Self {
        let token = self.get("GITHUB_TOKEN").map(|token| ("GITHUB_TOKEN".into(), token.into()));
        Self(passed.into_iter().chain(token).map(|(name, value)| (name.to_uppercase(), value)).collect())
    }

    /// Maps each secret's name to the name that its value has in `given`, or to itself if `given` lacks the value.
    pub fn names_in(&self, given: &Self) -> BTreeMap<String, String> {
        let original =
            |name: &String| given.names().into_iter().find(|other| given.get(other) == self.get(name));
        self.names().into_iter().map(|name| (name.clone(), original(&name).unwrap_or(name))).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(String::as_str)
    }

    pub fn context(&self) -> Object {
        self.0.iter().map(|(name, value)| (name, value.as_str())).collect()
    }
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_taken_as_written() {
        let mut secrets = Secrets::default();
        secrets
            .parse("# note\r\n\r\nplain = a=$b#c # note\r\nexport KEY=\"one\r\n two\"\r\nEMPTY='' # none\r\nBARE= # none")
            .unwrap();
        assert_eq!(
            ["PLAIN", "key", "EMPTY", "BARE"].map(|name| secrets.get(name).unwrap()),
            ["a=$b#c", "one\n two", "", ""]
        );
    }

    #[test]
    fn faults_give_the_line_and_never_the_text() {
        for (text, line) in [
            ("A=1\nhunter2", 2),
            ("A='hunter2\nB=2", 1),
            ("hunter2 x=1", 1),
            ("A='a'hunter2", 1),
            ("A=1\rB=hunter2", 1),
        ] {
            let (found, message) = Secrets::default().parse(text).unwrap_err();
            assert_eq!(found, line);
            assert!(!message.contains("hunter2"));
        }
    }
}
