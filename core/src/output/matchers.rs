//! Problem matchers, which turn lines of output into annotations.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use repro_sandbox::Files;
use repro_workflow::Command;
use serde::Deserialize;

use crate::plain_path;

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_MATCHERS: usize = 200;
const FIELDS: [&str; 6] = ["message", "severity", "file", "fromPath", "line", "code"];

type Fields = HashMap<&'static str, String>;

#[derive(Default)]
pub struct Matchers {
    /// The folder that relative paths start from, and that annotations name their files relative to.
    pub workspace: PathBuf,
    /// The matchers in use, with the most recently added first.
    active: Vec<Matcher>,
}

/// The JSON file that `::add-matcher::` names.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    problem_matcher: Vec<Matcher>,
}

#[derive(Deserialize)]
struct Matcher {
    owner: String,
    severity: Option<String>,
    /// The patterns for the consecutive lines of one problem.
    pattern: Vec<Pattern>,
}

#[derive(Deserialize)]
struct Pattern {
    #[serde(deserialize_with = "regex")]
    regexp: Regex,
    #[serde(default, rename = "loop")]
    repeats: bool,
    /// Maps each field to the number of the regex group that captures it.
    #[serde(flatten)]
    groups: HashMap<String, serde_json::Value>,
    /// The fields that the previous lines gave, if those lines matched the previous patterns.
    #[serde(skip)]
    so_far: Option<Fields>,
}

fn regex<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Regex, D::Error> {
    Regex::new(&String::deserialize(text)?).map_err(serde::de::Error::custom)
}

impl Matchers {
    pub fn count(&self) -> usize {
        self.active.len()
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    fn read(&self, files: &Files, path: &str) -> Result<Vec<Matcher>, String> {
        let fault =
            |cause: &dyn std::fmt::Display| format!("the problem matchers in {path} cannot be read: {cause}");
        let file = files.open(&self.workspace.join(path.trim())).map_err(|cause| fault(&cause))?;
        let text = crate::decode(file, path.as_ref(), MAX_FILE_BYTES).map_err(|cause| fault(&cause))?;
        Ok(serde_json::from_str::<Written>(&text).map_err(|cause| fault(&cause))?.problem_matcher)
    }

    pub fn add(&mut self, files: &Files, path: &str) -> Result<(), String> {
        let new = self.read(files, path)?;
        for matcher in &new {
            self.forget(&matcher.owner);
        }
        if self.active.len() + new.len() > MAX_MATCHERS {
            return Err(format!("a job has at most {MAX_MATCHERS} problem matchers"));
        }
        self.active.splice(..0, new);
        Ok(())
    }

    /// Removes the matcher of `owner`. Without an owner, removes the matchers that the file at `path` defines.
    pub fn remove(&mut self, files: &Files, owner: Option<&str>, path: &str) -> Result<(), String> {
        match owner {
            Some(owner) => self.forget(owner),
            None => {
                for matcher in self.read(files, path)? {
                    self.forget(&matcher.owner);
                }
            }
        }
        Ok(())
    }

    fn forget(&mut self, owner: &str) {
        self.active.retain(|matcher| !matcher.owner.eq_ignore_ascii_case(owner));
    }

    /// Takes the next line of output. If a problem ends with it, returns that problem as the command `matched`.
    pub fn take_line(&mut self, line: &[u8]) -> Option<Command> {
        let plain = strip_ansi_escapes::strip(line);
        let line = String::from_utf8_lossy(&plain);
        let mut found = self
            .active
            .iter_mut()
            .find_map(|matcher| matcher.take_line(line.trim_end_matches(['\r', '\n'])))?;
        let message = found.remove("message")?;
        let folder = self
            .workspace
            .join(found.get("fromPath").and_then(|path| Path::new(path).parent()).unwrap_or("".as_ref()));
        if let Some(file) = found.get_mut("file") {
            let whole = plain_path(&folder.join(&file)).unwrap_or_default();
            *file = whole.strip_prefix(&self.workspace).unwrap_or(&whole).display().to_string();
        }
        let property =
            |(name, value): (&str, String)| (if name == "code" { "title" } else { name }.into(), value);
        Some(Command {
            name: "matched",
            properties: found.into_iter().map(property).collect(),
            data: message,
        })
    }
}

impl Matcher {
    fn take_line(&mut self, line: &str) -> Option<Fields> {
        self.pattern.first_mut()?.so_far =
            Some(self.severity.iter().map(|given| ("severity", given.clone())).collect());
        let last = self.pattern.len() - 1;
        // Going backwards keeps one line from advancing a problem by more than one pattern.
        for index in (0..=last).rev() {
            let pattern = &mut self.pattern[index];
            let Some(before) = pattern.so_far.take() else { continue };
            let Ok(Some(groups)) = pattern.regexp.captures(line) else { continue };
            let field = |name: &'static str| {
                let text = groups.get(pattern.groups.get(name)?.as_u64()? as usize)?.as_str().trim();
                (!text.is_empty()).then(|| (name, text.to_owned()))
            };
            let fields = before.clone().into_iter().chain(FIELDS.into_iter().filter_map(field)).collect();
            if index == last {
                let again = pattern.repeats.then_some(before);
                for pattern in &mut self.pattern {
                    pattern.so_far = None;
                }
                self.pattern[last].so_far = again;
                return Some(fields);
            }
            self.pattern[index + 1].so_far = Some(fields);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_looping_pattern_keeps_its_heading_until_another_line_comes() {
        let text = r#"{"problemMatcher": [{"owner": "lint", "severity": "warning", "pattern": [
            {"regexp": "^(\\S+)$", "file": 1}, {"regexp": "^ +(\\d+) (.+)$", "line": 1, "message": 2, "loop": true}]}]}"#;
        let active = serde_json::from_str::<Written>(text).unwrap().problem_matcher;
        let mut matchers = Matchers { workspace: "/w".into(), active };
        let lines = ["/w/src/../a.c\r\n", " 3 \x1b[1mone\x1b[0m\n", " 4 two\n", "\n", " 5 stray\n"];
        let found = lines.iter().filter_map(|line| matchers.take_line(line.as_bytes()));
        let shown = |found: Command| {
            ["severity", "file", "line"].map(|name| found.property(name).unwrap()).join(" ")
                + " "
                + &found.data
        };
        assert_eq!(found.map(shown).collect::<Vec<_>>(), ["warning a.c 3 one", "warning a.c 4 two"]);
    }
}
