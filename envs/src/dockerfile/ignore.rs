//! `.dockerignore`, and the other patterns of a Dockerfile.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

/// Each pattern, and whether it is an exception. The last that matches a path, or a folder above it, decides.
#[derive(Default, Clone)]
pub struct Ignore(Vec<(GlobMatcher, bool)>);

/// Makes a path relative to the root, and resolves `.` and `..` without looking at any file.
pub fn cleaned(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => _ = plain.pop(),
            _ => {}
        }
        plain
    })
}

pub fn pattern(text: &str) -> Result<GlobMatcher, String> {
    let plain = cleaned(text.as_ref()).to_string_lossy().replace('{', "\\{").replace('}', "\\}");
    // In the middle of a name, too, `**` crosses folders.
    let plain = plain
        .strip_prefix("**")
        .filter(|rest| !rest.is_empty() && !rest.starts_with('/'))
        .map_or(plain.clone(), |rest| format!("**/*{rest}"));
    let glob = GlobBuilder::new(&plain).literal_separator(true).backslash_escape(true).build();
    glob.map(|glob| glob.compile_matcher())
        .map_err(|error| format!("the pattern `{text}` is invalid: {}", error.kind()))
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self, String> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rule = |line: &str| Ok((pattern(line.trim_start_matches('!').trim())?, line.starts_with('!')));
        lines.filter(|line| !line.is_empty()).map(rule).collect::<Result<_, _>>().map(Self)
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let applies = |(glob, _): &&(GlobMatcher, bool)| {
            path.ancestors().any(|above| !above.as_os_str().is_empty() && glob.is_match(above))
        };
        self.0.iter().rfind(applies).is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether any pattern is an exception, which may bring back a file within an excluded folder.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, is_exception)| *is_exception)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_pattern_that_matches_decides() {
        let ignore =
            super::Ignore::parse("\u{feff}# note\r\n*.md\r\n!README.md\n/build/\n!build/keep\n**/*.o\n")
                .unwrap();
        let paths =
            ["a.md", "docs/a.md", "README.md", "build/x", "build/keep/y", "src/a.o", "a.o", "src/build"];
        assert_eq!(
            paths.map(|path| ignore.excludes(path.as_ref())),
            [true, false, false, true, false, true, true, false]
        );
    }
}
