//! pip's requirement files, flattened so that a request holds all that it depends on.

use std::io;
use std::path::Path;

use crate::{Error, Result};

const MAX_DEPTH: usize = 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Requirements {
    /// Requirements that an index serves, with their markers and hashes, and options such as `--extra-index-url`.
    pub lines: Vec<String>,
    pub constraints: Vec<String>,
    /// Editable, local and version-control requirements. They cannot be pinned, and are left to pip.
    pub local: Vec<String>,
    /// Each line, and where it was written.
    pub origins: Vec<(String, String)>,
}

/// Reads a file that `-r` or `-c` names.
type Read<'a> = &'a dyn Fn(&Path) -> io::Result<Vec<u8>>;

impl Requirements {
    pub fn is_empty(&self) -> bool {
        self.lines.iter().all(|line| line.starts_with('-'))
    }

    /// Adds one line that was written at `origin`, in a file that lies in `folder`.
    pub fn add(&mut self, line: &str, origin: &str, folder: &Path, read: Read) -> Result<()> {
        self.add_line(line, origin, folder, read, false, 0)
    }

    fn add_line(
        &mut self,
        line: &str,
        origin: &str,
        folder: &Path,
        read: Read,
        constrains: bool,
        depth: usize,
    ) -> Result<()> {
        let comment = line
            .match_indices('#')
            .find(|(at, _)| line[..*at].chars().next_back().is_none_or(char::is_whitespace));
        let line =
            line[..comment.map_or(line.len(), |(at, _)| at)].split_whitespace().collect::<Vec<_>>().join(" ");
        let option = |short: &str, long: &str| {
            let value = line.strip_prefix(long).or(line.strip_prefix(short))?;
            Some(value.trim_start_matches([' ', '=']).trim_matches(['"', '\'']))
        };
        let required = option("-r", "--requirement");
        let constraining = option("-c", "--constraint");
        if let Some(name) = required.or(constraining) {
            let path = folder.join(name);
            let invalid = |cause: String| Error::Invalid(format!("{origin}: {cause}"));
            if depth == MAX_DEPTH {
                return Err(invalid(format!(
                    "requirement files include each other more than {MAX_DEPTH} deep"
                )));
            }
            let text = read(&path).map_err(|error| invalid(error.to_string()))?;
            let text = String::from_utf8(text).map_err(|_| invalid(format!("{name} is not UTF-8")))?;
            let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
            while let Some((number, first)) = lines.next() {
                let mut whole = first.to_owned();
                while whole.ends_with('\\') && !whole.trim_start().starts_with('#') {
                    whole.pop();
                    whole += lines.next().map_or("", |(_, more)| more);
                }
                let origin = format!("{name}:{number}");
                let folder = path.parent().unwrap_or(folder);
                self.add_line(
                    &whole,
                    &origin,
                    folder,
                    read,
                    constrains || constraining.is_some(),
                    depth + 1,
                )?;
            }
        } else if !line.is_empty() {
            let name = line.split([';', ' ']).next().unwrap_or_default();
            let is_path = name.starts_with('.')
                || name.contains('/')
                || name.ends_with(".whl")
                || line.contains('@') && line.contains(':');
            let is_local = option("-e", "--editable").is_some() || is_path && !line.starts_with('-');
            self.origins.push((line.clone(), origin.into()));
            match (is_local, constrains && !line.starts_with('-')) {
                (true, _) => self.local.push(line),
                (_, true) => self.constraints.push(line),
                _ => self.lines.push(line),
            }
        }
        Ok(())
    }

    /// Returns the digests that `--hash` options allow for a package. An empty list allows any.
    pub(super) fn hashes_of(&self, name: &str) -> Vec<&str> {
        let of_package = self
            .lines
            .iter()
            .chain(&self.constraints)
            .filter(|line| repro_model::normalised(crate::CondaSpec::name_of(line)) == name);
        of_package
            .flat_map(|line| line.split([' ', '=']))
            .filter_map(|word| word.strip_prefix("sha256:"))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flatten(line: &str) -> Result<Requirements> {
        let read = |path: &Path| {
            match path.to_str().unwrap() {
            "ci/all.txt" => Ok("\u{feff}# note\r\nA_b[x] ==1 \\\r\n  --hash=sha256:12  # why\r\n-c sub/limits.txt\r\n-e .\r\n".into()),
            "ci/sub/limits.txt" => Ok("c<2; python_version<'3.9'\n--extra-index-url http://i.example/#a\n".into()),
            "loop.txt" => Ok("--requirement=loop.txt".into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
        };
        let mut requirements = Requirements::default();
        requirements.add(line, "repro.toml:3", "".as_ref(), &read)?;
        Ok(requirements)
    }

    #[test]
    fn files_are_flattened_and_sorted_by_kind() {
        let found = flatten("-r ci/all.txt").unwrap();
        assert_eq!(found.lines, ["A_b[x] ==1 --hash=sha256:12", "--extra-index-url http://i.example/#a"]);
        assert_eq!(
            (&found.constraints[..], &found.local[..]),
            (&["c<2; python_version<'3.9'".into()][..], &["-e .".into()][..])
        );
        assert_eq!((found.origins[0].1.as_str(), found.hashes_of("a-b")), ("ci/all.txt:2", vec!["12"]));
    }

    #[test]
    fn a_missing_file_or_a_loop_is_named() {
        assert!(flatten("-r absent.txt").unwrap_err().to_string().starts_with("repro.toml:3: "));
        assert!(flatten("-rloop.txt").unwrap_err().to_string().contains("more than 20 deep"));
    }
}
