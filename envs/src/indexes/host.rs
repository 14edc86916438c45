//! The variables and files in which a machine's package clients have their settings.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use super::Login;

pub struct Host {
    pub variables: BTreeMap<String, String>,
    pub home: PathBuf,
    /// The folder that holds `etc`.
    pub root: PathBuf,
}

impl Host {
    pub fn real() -> Self {
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self { variables: variables.collect(), home: env::home_dir().unwrap_or_default(), root: "/".into() }
    }

    /// Returns a variable's value. An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn path_in(&self, variable: &str) -> Option<PathBuf> {
        self.variable(variable).map(Into::into)
    }

    pub fn config_home(&self) -> PathBuf {
        self.path_in("XDG_CONFIG_HOME").unwrap_or(self.home.join(".config"))
    }

    /// Replaces each `${NAME}` and `$NAME` that is set.
    pub fn expand(&self, text: &str) -> String {
        let mut parts = text.split('$');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let is_end = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
            let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, rest) = braced.unwrap_or(part.split_at(part.find(is_end).unwrap_or(part.len())));
            // With npm's `${NAME?}`, one that is not set is empty.
            let value = match name.strip_suffix('?') {
                Some(name) => self.variable(name).or(Some("")),
                None => self.variable(name),
            };
            expanded.extend(value.map_or(["$", part], |value| [value, rest]));
        }
        expanded
    }

    /// Returns the login that `.netrc` has for this host name. Its `default` entry is ignored.
    pub fn netrc(&self, machine: &str) -> Option<Login> {
        let (_, text) = read_all([self.path_in("NETRC").unwrap_or(self.home.join(".netrc"))]).pop()?;
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words: Vec<&str> =
            lines.flat_map(str::split_whitespace).map(|word| word.trim_matches('"')).collect();
        let start = words
            .windows(2)
            .position(|pair| pair[0] == "machine" && pair[1].eq_ignore_ascii_case(machine))?;
        let fields =
            words[start + 2..].chunks_exact(2).take_while(|pair| !["machine", "default"].contains(&pair[0]));
        let field = |name| fields.clone().find(|pair| pair[0] == name).map(|pair| pair[1].to_owned());
        Some(Login::Password { user: field("login").unwrap_or_default(), password: field("password")? })
    }
}

/// Returns each file that can be read, with its text.
pub fn read_all(paths: impl IntoIterator<Item = PathBuf>) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| {
        let bytes = fs_err::read(&path).ok()?;
        Some((path, String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()))
    };
    paths.into_iter().filter_map(read).collect()
}
