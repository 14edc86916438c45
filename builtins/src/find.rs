//! Finds paths as the shell-like pattern libraries of actions do. Unlike with `@actions/glob`, a folder that
//! matches does not bring the files in it.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use repro_core::absent_as_none;
use repro_sandbox::{Files, Kind};

const MAX_ALTERNATIVES: usize = 1000;

/// Describes the matching rules of one pattern library.
#[derive(Clone, Copy)]
pub struct Dialect {
    /// `{a,b}` lists alternatives, and `\` escapes. Otherwise they are plain text.
    pub has_braces: bool,
    /// A wildcard matches a name that starts with a dot.
    pub matches_hidden: bool,
    /// `**` enters links to folders.
    pub follows_links: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error("repro cannot match the pattern `{0}`: it knows `*`, `**`, `?`, `[a-z]` and `{{a,b}}`")]
    Unsupported(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Dialect {
    /// The npm package `fast-glob` with `dot: true`.
    pub const FAST_GLOB: Self = Self { has_braces: true, matches_hidden: true, follows_links: true };
    /// The npm package `glob`.
    pub const NODE: Self = Self { has_braces: true, matches_hidden: false, follows_links: false };
    /// Python's `glob` with `recursive=True`.
    pub const PYTHON: Self = Self { has_braces: false, matches_hidden: false, follows_links: true };

    /// Returns the files and folders that `pattern` matches, starting from `folder`.
    pub fn find(self, files: &Files, folder: &Path, pattern: &str) -> Result<BTreeSet<PathBuf>, FindError> {
        let unsupported = || FindError::Unsupported(pattern.into());
        let has_group = ["@(", "+(", "*(", "?(", "!(", "|"].iter().any(|group| pattern.contains(group));
        let alternatives = match self.has_braces {
            true if has_group => return Err(unsupported()),
            true => expand_braces(pattern).ok_or_else(unsupported)?,
            false => vec![pattern.to_owned()],
        };
        let mut found = BTreeSet::new();
        for alternative in alternatives.iter().filter(|alternative| !alternative.is_empty()) {
            let start = if alternative.starts_with('/') { Path::new("/") } else { folder };
            let mut paths = vec![start.to_owned()];
            let mut parts = alternative.split('/').filter(|part| !matches!(*part, "" | ".")).peekable();
            while let Some(part) = parts.next() {
                paths = match part {
                    "**" if parts.peek().is_some() => self.folders_below(files, paths)?,
                    "**" => self.children(files, &self.folders_below(files, paths)?, "*")?,
                    _ if part.contains(['*', '?', '[', '\\']) => self.children(files, &paths, part)?,
                    _ => paths.iter().map(|path| path.join(part)).collect(),
                };
            }
            found.extend(paths.into_iter().filter(|path| files.metadata(path).is_ok()));
        }
        Ok(found)
    }

    fn list(self, files: &Files, folder: &Path, with_hidden: bool) -> io::Result<Vec<(PathBuf, Kind)>> {
        let mut entries = absent_as_none(files.list(folder))?.unwrap_or_default();
        entries.retain(|(name, _)| {
            with_hidden || self.matches_hidden || !name.as_encoded_bytes().starts_with(b".")
        });
        Ok(entries.into_iter().map(|(name, kind)| (folder.join(name), kind)).collect())
    }

    fn children(self, files: &Files, folders: &[PathBuf], part: &str) -> Result<Vec<PathBuf>, FindError> {
        // `find` has expanded the alternatives already, so any brace that is left is plain text.
        let literal_braces = part.replace('{', "[{]").replace('}', "[}]");
        let glob = GlobBuilder::new(&literal_braces)
            .backslash_escape(self.has_braces)
            .allow_unclosed_class(true)
            .build();
        let matcher = glob.map_err(|_| FindError::Unsupported(part.into()))?.compile_matcher();
        let mut found = Vec::new();
        for folder in folders {
            let children = self.list(files, folder, part.starts_with('.'))?.into_iter().map(|(path, _)| path);
            found.extend(children.filter(|path| path.file_name().is_some_and(|name| matcher.is_match(name))));
        }
        Ok(found)
    }

    /// Returns these folders and all folders below them. Each is entered once, however many links lead to it.
    fn folders_below(self, files: &Files, mut pending: Vec<PathBuf>) -> io::Result<Vec<PathBuf>> {
        let mut seen = BTreeSet::new();
        let mut links = Vec::new();
        let mut found = Vec::new();
        // Links come last, so that a folder is found under its own name if it can be.
        while let Some(folder) = pending.pop().or_else(|| links.pop()) {
            if !files.metadata(&folder).is_ok_and(|it| it.is_dir() && seen.insert((it.dev(), it.ino()))) {
                continue;
            }
            for (path, kind) in self.list(files, &folder, false)? {
                match kind {
                    Kind::Directory => pending.push(path),
                    Kind::Link if self.follows_links => links.push(path),
                    _ => {}
                }
            }
            found.push(folder);
        }
        Ok(found)
    }
}

/// Expands each `{a,b}` into separate patterns. Returns `None` for a range such as `{1..3}`, or if there are too many
/// alternatives.
fn expand_braces(pattern: &str) -> Option<Vec<String>> {
    let mut pending = vec![pattern.to_owned()];
    let mut done = Vec::new();
    while let Some(pattern) = pending.pop() {
        let mut innermost =
            pattern.match_indices('}').filter_map(|(end, _)| Some((pattern[..end].rfind('{')?, end)));
        match innermost
            .find(|(start, end)| pattern[*start..*end].contains(',') || pattern[*start..*end].contains(".."))
        {
            Some((start, end)) if pattern[start..end].contains(',') => {
                let choices = pattern[start + 1..end].split(',');
                pending
                    .extend(choices.map(|choice| [&pattern[..start], choice, &pattern[end + 1..]].concat()));
            }
            Some(_) => return None,
            None => done.push(pattern.clone()),
        }
        if pending.len() + done.len() > MAX_ALTERNATIVES {
            return None;
        }
    }
    Some(done)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dialect_finds_what_its_library_does() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::under(folder.path()).unwrap();
        for path in ["/w/a.xml", "/w/out/b.xml", "/w/.tox/c.xml", "/elsewhere/d.xml"] {
            files.write(path.as_ref(), b"").unwrap();
        }
        std::os::unix::fs::symlink("/elsewhere", folder.path().join("w/link")).unwrap();
        std::os::unix::fs::symlink("..", folder.path().join("w/out/loop")).unwrap();
        for (dialect, pattern, expected) in [
            (Dialect::FAST_GLOB, "**/*.xml", ".tox/c.xml a.xml link/d.xml out/b.xml"),
            (Dialect::NODE, "**/*.xml", "a.xml out/b.xml"),
            (Dialect::PYTHON, "./**/*.xml", "a.xml link/d.xml out/b.xml"),
            (Dialect::NODE, "{out,{.t*,no}}/?.xml", ".tox/c.xml out/b.xml"),
            (Dialect::PYTHON, "{out,link}/*.xml", ""),
            (Dialect::PYTHON, "/w/*/[a-b].xml", "out/b.xml"),
            (Dialect::NODE, "out", "out"),
            (Dialect::NODE, "", ""),
        ] {
            let found = dialect.find(&files, "/w".as_ref(), pattern).unwrap();
            let found: Vec<_> =
                found.iter().map(|path| path.strip_prefix("/w").unwrap().to_string_lossy()).collect();
            assert_eq!(found.join(" "), expected, "{pattern}");
        }
        for pattern in ["@(a|b).xml", "{1..3}.xml"] {
            assert!(matches!(
                Dialect::NODE.find(&files, "/w".as_ref(), pattern),
                Err(FindError::Unsupported(_))
            ));
        }
    }
}
