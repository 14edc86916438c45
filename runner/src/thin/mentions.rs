//! The words that a run's scripts and logs mention.
//!
//! A step may ask an index about a package that it never installs, as `apt-cache show` and `apt-get remove` do. A
//! trimmed index keeps the packages that are mentioned, so that such a step ends as it did.

use std::collections::HashSet;

use repro_cache::Store;
use repro_core::Result;

use crate::Recorded;

/// This much is read of the end of each log.
const MAX_LOG_BYTES: u64 = 16 << 20;
/// A larger file is not taken for a script.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Mentions(HashSet<String>);

impl Mentions {
    pub fn of(Recorded { record, inputs }: &Recorded, store: &Store) -> Result<Self> {
        let mut mentions = Self::default();
        mentions.add(&inputs.workflow);
        mentions.add(&record.matrix.to_string());
        for step in 0..record.steps.len() {
            mentions.add(&String::from_utf8_lossy(&store.end_of_log(&record.id, step, MAX_LOG_BYTES)?));
        }
        let actions = inputs.actions.values().map(|action| action.digest);
        for tree in inputs.sources.iter().map(|(tree, _)| *tree).chain(actions) {
            for (digest, _) in store.read_tree(tree)?.objects().filter(|(_, size)| *size <= MAX_SCRIPT_BYTES)
            {
                if let Ok(text) = String::from_utf8(store.read_object(digest)?) {
                    mentions.add_commands_of_apt(&text);
                }
            }
        }
        Ok(mentions)
    }

    fn add(&mut self, text: &str) {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"+-._".contains(letter));
        for word in words {
            if !self.0.contains(word) {
                self.0.insert(word.into());
            }
        }
    }

    /// All the words of a project would name thousands of packages, so only these lines count.
    fn add_commands_of_apt(&mut self, text: &str) {
        if text.contains("apt") {
            let joined = text.replace("\\\n", " ");
            let calls_apt = |line: &&str| ["apt ", "apt-"].iter().any(|command| line.contains(command));
            joined.lines().filter(calls_apt).for_each(|line| self.add(line));
        }
    }

    pub fn has(&self, word: &str) -> bool {
        self.0.contains(word)
    }

    /// Whether the file of a conda package is named, as a whole or as the columns of a table.
    pub fn has_conda_package(&self, file: &str) -> bool {
        let stem = file.trim_end_matches(".conda").trim_end_matches(".tar.bz2");
        self.has(stem) || stem.rsplitn(3, '-').all(|part| self.has(part))
    }
}

#[cfg(test)]
mod tests {
    use super::Mentions;

    #[test]
    fn a_script_mentions_what_it_gives_to_apt_and_a_log_its_conda_packages() {
        let mut mentions = Mentions::default();
        mentions
            .add_commands_of_apt("make docs\nsudo apt-get remove -qq g++-9 \\\n  libfoo1.2\nadapt this\n");
        assert_eq!(["g++-9", "libfoo1.2", "make"].map(|word| mentions.has(word)), [true, true, false]);
        mentions.add("  zlib  forge/linux-64::zlib-1.3-h_2\n + my-tool  2.0  py_0");
        let files = ["zlib-1.3-h_2.conda", "my-tool-2.0-py_0.tar.bz2", "my-tool-2.1-py_0.conda"];
        assert_eq!(files.map(|file| mentions.has_conda_package(file)), [true, true, false]);
    }
}
