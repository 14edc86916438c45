//! Works out which of the project's files a piece of work depends on, and what it has done to the workspace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use repro_cache::Node;
use repro_core::{ACTIONS, HOME, Result};

use crate::handler::Script;
use crate::keep::{KeptFiles, KeptStep, Present, WorkKind};
use crate::step_cache::module_of;
use crate::watch::Opened;
use crate::worker::Worker;

/// So many of the files that a step has made are enough to notice a clean-up.
const MAX_MADE: usize = 200;

impl Worker<'_> {
    /// Fills in what the work that has just ended opened and made.
    pub(super) fn observe(&mut self, kept: &KeptFiles, result: &mut KeptStep, builds: bool) -> Result<()> {
        let watch = self.watcher.watch();
        let (Opened { files, gap }, made) = match self.step_cache.opened_by_reused.take() {
            Some(files) => (Opened { files, gap: None }, Vec::new()),
            None => (watch.opened_by_script(), watch.made_by_script()),
        };
        let files: BTreeSet<PathBuf> =
            files.into_iter().map(|path| module_of(&path).unwrap_or(path)).collect();
        let in_checkout = self.checkout_lookup(kept)?;
        let is_source = |path: &Path| in_checkout(path).is_some_and(|node| !node.is_directory());
        let text = |path: &Path| path.to_string_lossy().into_owned();
        result.opened = files.iter().filter(|path| is_source(path)).map(|path| text(path)).collect();
        // The project's files also serve as actions, from a copy of their own.
        let copies = ["_project", "_workflow"].map(|name| Path::new(ACTIONS).join(name));
        let uses_copy = files.iter().any(|path| copies.iter().any(|copy| path.starts_with(copy)));
        result.reads_everything = gap.is_some() || uses_copy || builds && !result.opened.is_empty();
        if result.work.place.0 < kept.first_test {
            result.altered = kept.newly_altered(self.job.lease, &self.machine.home)?;
        }
        let files = self.machine.files();
        if result.work.kind == WorkKind::Ordinary {
            let earlier: Vec<String> =
                kept.state().ledger.steps.made_at(result.work.place).cloned().collect();
            // Deeper down, a build's files come and go by themselves.
            let within = |folder: &PathBuf| {
                let names = files.list(folder).unwrap_or_default().into_iter();
                Vec::from_iter(names.map(|(name, _)| text(&folder.join(name))))
            };
            let inner = made.iter().take(MAX_MADE).flat_map(within);
            let all: BTreeSet<String> =
                made.iter().map(|path| text(path)).chain(inner).chain(earlier).collect();
            result.made = all.into_iter().filter(|path| files.has(path)).take(MAX_MADE).collect();
        } else {
            let sources = result.opened.iter().filter(|path| !path.contains("/.git/"));
            result.contents = sources.map(|path| (path.clone(), files.content(path))).collect();
        }
        Ok(())
    }

    /// Returns a function that finds what the kept checkouts have at a path of the sandbox.
    fn checkout_lookup(&self, kept: &KeptFiles) -> Result<impl Fn(&Path) -> Option<Node> + use<>> {
        let mut trees = Vec::new();
        for (place, checkout) in &kept.state().ledger.checkouts {
            trees.push((Path::new(HOME).join(place), self.job.lease.store().read_tree(checkout.tree)?));
        }
        Ok(move |path: &Path| {
            trees
                .iter()
                .find_map(|(place, tree)| Some(tree.get(path.strip_prefix(place).ok()?)?.node.clone()))
        })
    }

    /// Whether an install's script may name a file that a step has made, such as a wheel.
    pub(super) fn may_name_made_files(&self, kept: &KeptFiles, script: &Script) -> Result<bool> {
        let in_checkout = self.checkout_lookup(kept)?;
        let words = script.text.split(|letter: char| letter.is_whitespace() || "=\"'".contains(letter));
        let mut words =
            words.filter(|word| !word.is_empty() && !word.contains("://") && !word.starts_with("/dev/"));
        Ok(words.any(|word| {
            let path = repro_core::plain_path(&script.directory.join(word)).unwrap_or_default();
            let is_path = word.contains(['/', '$', '*']) || self.machine.files().metadata(&path).is_ok();
            let is_source = in_checkout(&path).is_some_and(|node| !node.is_directory());
            is_path && !is_source && !word.ends_with("/bin/activate")
        }))
    }
}
