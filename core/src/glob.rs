//! Path patterns with the rules of `@actions/glob`.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use repro_sandbox::{Files, Kind};

use crate::absent_as_none;

/// A list of patterns. Later ones override earlier ones, and a match of a directory includes all its content.
pub struct Glob(Vec<Pattern>);

struct Pattern {
    negated: bool,
    /// The pattern ended with a slash.
    only_directories: bool,
    /// The parts of the absolute pattern, from the root down.
    segments: Vec<Segment>,
}

enum Segment {
    Name(PathBuf),
    Wild(GlobMatcher),
    /// `**`, which matches any number of folders.
    AnyDepth,
}

/// Where a pattern's search starts.
pub struct Root {
    /// The pattern's position in the list.
    pub index: usize,
    pub path: PathBuf,
    /// The pattern continues below this path, so the search follows a link here.
    pub is_passed_through: bool,
}

/// How a pattern relates to a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    None,
    /// Something below the path could match.
    Below,
    Exact,
    /// The path lies within a match.
    Within,
}

impl Glob {
    /// Reads one pattern from each line. `~` stands for `home`, and relative patterns start from `directory`.
    pub fn new(patterns: &str, directory: &Path, home: &Path) -> Result<Self, String> {
        lines(patterns).map(|line| Pattern::new(line, directory, home)).collect::<Result<_, _>>().map(Self)
    }

    /// Returns the roots of the patterns that are not negated, in order.
    pub fn all_roots(&self) -> Vec<Root> {
        let root = |(index, pattern): (usize, &Pattern)| {
            let path = pattern.root();
            Root { index, is_passed_through: path.iter().count() <= pattern.segments.len(), path }
        };
        self.0.iter().enumerate().filter(|(_, pattern)| !pattern.negated).map(root).collect()
    }

    /// Returns the roots that lie within no other root.
    pub fn roots(&self) -> Vec<Root> {
        let all = self.all_roots();
        let covers = |other: &Root, root: &Root| {
            root.path.starts_with(&other.path) && (other.path != root.path || other.index < root.index)
        };
        self.all_roots().into_iter().filter(|root| !all.iter().any(|other| covers(other, root))).collect()
    }

    /// Whether `path` matches, and whether anything below it could.
    pub fn test(&self, path: &Path, is_directory: bool) -> (bool, bool) {
        let names: Vec<&OsStr> = path.iter().skip(1).collect();
        let mut matches = false;
        let mut descend = false;
        for pattern in &self.0 {
            let reach = reach(&pattern.segments, &names);
            if reach == Reach::Within || reach == Reach::Exact && (is_directory || !pattern.only_directories)
            {
                matches = !pattern.negated;
                descend = !pattern.negated;
            } else if reach == Reach::Below {
                descend |= !pattern.negated;
            }
        }
        (matches, descend && is_directory)
    }

    /// Visits each match, depth first and by name. Links to directories are entered if `follow` is set.
    pub fn walk(
        &self,
        files: &Files,
        follow: bool,
        visit: &mut dyn FnMut(&Path, Kind) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut pending = Vec::new();
        for Root { path: root, .. } in self.roots().into_iter().rev() {
            pending.extend(absent_as_none(files.kind(&root))?.map(|kind| (root, kind, 0)));
        }
        // Links can form a loop, so a directory that is its own ancestor is not entered again.
        let mut ancestors = Vec::new();
        while let Some((path, mut kind, depth)) = pending.pop() {
            if follow && kind != Kind::File {
                let Some(target) = absent_as_none(files.metadata(&path))? else { continue };
                ancestors.truncate(depth);
                if ancestors.contains(&(target.dev(), target.ino())) {
                    continue;
                }
                ancestors.push((target.dev(), target.ino()));
                kind = Kind::from(&target);
            }
            let (matches, descend) = self.test(&path, kind == Kind::Directory);
            if matches {
                visit(&path, kind)?;
            }
            if descend {
                let children = absent_as_none(files.list(&path))?.unwrap_or_default();
                pending.extend(
                    children.into_iter().rev().map(|(name, kind)| (path.join(name), kind, depth + 1)),
                );
            }
        }
        Ok(())
    }
}

/// Returns the lines that are neither empty nor comments.
pub fn lines(patterns: &str) -> impl Iterator<Item = &str> {
    patterns.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn reach(segments: &[Segment], names: &[&OsStr]) -> Reach {
    // Bit `i` of `positions` is set if the names so far can match the first `i` segments. `**` may match no name,
    // so a position before it implies the position after it.
    let skip_any_depth = |positions: u128| {
        let any_depth =
            segments.iter().enumerate().filter(|(_, segment)| matches!(segment, Segment::AnyDepth));
        any_depth.fold(positions, |positions, (index, _)| positions | (positions & 1 << index) << 1)
    };
    let end = 1 << segments.len();
    let mut positions = skip_any_depth(1);
    for name in names {
        if positions & end != 0 {
            return Reach::Within;
        }
        let advance = |(index, segment): (usize, &Segment)| match segment {
            _ if positions & 1 << index == 0 => 0,
            Segment::AnyDepth => 1 << index,
            Segment::Name(wanted) => u128::from(wanted == name) << (index + 1),
            Segment::Wild(matcher) => u128::from(matcher.is_match(name)) << (index + 1),
        };
        positions = skip_any_depth(segments.iter().enumerate().map(advance).fold(0, |all, more| all | more));
    }
    match positions {
        0 => Reach::None,
        _ if positions & end != 0 => Reach::Exact,
        _ => Reach::Below,
    }
}

impl Pattern {
    fn new(line: &str, directory: &Path, home: &Path) -> Result<Self, String> {
        let text = line.trim_start_matches(|letter: char| letter == '!' || letter.is_whitespace());
        let negated = line[..line.len() - text.len()].matches('!').count() % 2 == 1;
        let (base, rest) =
            match text.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
                Some(rest) => (home, rest),
                None => (if text.starts_with('/') { Path::new("/") } else { directory }, text),
            };
        let mut segments: Vec<Segment> = base.iter().skip(1).map(|name| Segment::Name(name.into())).collect();
        for part in rest.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part != ".." {
                segments.push(
                    Segment::new(part)
                        .map_err(|error| format!("invalid pattern `{line}`: {}", error.kind()))?,
                );
            } else if matches!(segments.pop(), Some(Segment::Wild(_) | Segment::AnyDepth)) {
                return Err(format!("invalid pattern `{line}`: `..` follows a wildcard"));
            }
        }
        if text.is_empty() || segments.len() >= u128::BITS as usize {
            return Err(format!("invalid pattern `{line}`: it has no path, or one over 127 levels deep"));
        }
        Ok(Self { negated, only_directories: text.ends_with('/'), segments })
    }

    fn root(&self) -> PathBuf {
        let names = self.segments.iter().map_while(|segment| match segment {
            Segment::Name(name) => Some(name.as_path()),
            _ => None,
        });
        [Path::new("/")].into_iter().chain(names).collect()
    }
}

impl Segment {
    fn new(text: &str) -> Result<Self, globset::Error> {
        if text == "**" {
            return Ok(Self::AnyDepth);
        }
        if !text.contains(['*', '?', '[', '\\']) {
            return Ok(Self::Name(text.into()));
        }
        let literal_braces = text.replace('{', "\\{").replace('}', "\\}");
        let glob =
            GlobBuilder::new(&literal_braces).backslash_escape(true).allow_unclosed_class(true).build()?;
        Ok(Self::Wild(glob.compile_matcher()))
    }
}
