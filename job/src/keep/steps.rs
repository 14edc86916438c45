//! Decides which steps the kept files spare from running again.
//!
//! The unit is one piece of work: a script, a built-in action or a stage of another action, at any depth of composite
//! actions. Its result stands until a source that it opened is edited, or work before it runs again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indexmap::IndexMap;
use repro_model::Digest;
use serde::{Deserialize, Serialize};

/// The position of a step, and the number of one of its parts.
pub type Place = (usize, usize);

/// Says what a change means for a piece of work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum WorkKind {
    /// It runs again among the kept files.
    #[default]
    Ordinary,
    /// It installs. Running it again would not remove what it no longer asks for, so a change drops the kept files.
    Install,
    /// It adds layers, which it can do only to fresh files.
    Layers,
    /// It restores a cache or checks out another repository, which no edit bears on.
    Fetch,
}

/// A piece of work that is due.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub place: Place,
    pub kind: WorkKind,
    /// The digests of its script or its inputs, and of its variables.
    pub text: String,
    pub variables: String,
    /// Whether it may use what earlier steps have made.
    pub follows_others: bool,
}

/// A piece of work that has run among the kept files. Its paths are the sandbox's.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KeptStep {
    pub work: Work,
    /// It passed, left nothing but files, and nothing that it depends on has changed since.
    pub is_current: bool,
    /// The files of checkouts that it has opened in any run. A build tool opens only those that are out of date.
    pub opened: BTreeSet<String>,
    /// `opened` may lack some, so any edit counts.
    pub reads_everything: bool,
    /// For an install, the content of each source in `opened`.
    pub contents: BTreeMap<String, Option<Digest>>,
    /// What it has added to the workspace. A later step may clean that up.
    pub made: BTreeSet<String>,
    /// The sources that it was the first to change. The next checkout puts them back.
    pub altered: BTreeSet<String>,
    /// Even among fresh files it has failed with words that suggest leftovers.
    pub fakes_leftovers: bool,
    pub has_fetched: bool,
    pub has_installed: bool,
    pub passed_on: PassedOn,
    /// The system services that it started.
    pub services: Vec<String>,
    pub duration_ms: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PassedOn {
    pub env: IndexMap<String, String>,
    pub path: Vec<String>,
    pub outputs: IndexMap<String, String>,
    pub state: IndexMap<String, String>,
}

/// What a checkout has changed among the kept files. The paths are the sandbox's.
#[derive(Default)]
pub struct Edits {
    pub edited: BTreeSet<String>,
    pub renamed: BTreeSet<String>,
    pub restored: BTreeSet<String>,
    pub in_git: BTreeSet<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeptSteps {
    all: Vec<KeptStep>,
    /// A shell stood in for the steps from this position on, and may have built what they never open.
    unobserved_from: Option<usize>,
}

pub enum Verdict<'k> {
    Run,
    Skip(&'k KeptStep),
    /// This completes a sentence about the step.
    Afresh(String),
}

/// The sandbox's files as they are now.
pub trait Present {
    fn content(&self, path: &str) -> Option<Digest>;
    fn has(&self, path: &str) -> bool;
}

impl KeptSteps {
    pub fn get(&self, place: Place) -> Option<&KeptStep> {
        self.all.iter().find(|step| step.work.place == place)
    }

    /// Scripts from the position `first_test` on always run, unless they only install.
    pub fn judge(&self, work: &Work, first_test: usize, present: &dyn Present) -> Verdict<'_> {
        let Some(kept) = self.get(work.place) else {
            let is_late = work.kind == WorkKind::Layers;
            return if is_late { Verdict::Afresh("has yet to add its layers".into()) } else { Verdict::Run };
        };
        if [work.kind, kept.work.kind].iter().any(|kind| matches!(kind, WorkKind::Install | WorkKind::Layers))
        {
            let edited = kept.contents.iter().find(|(path, content)| present.content(path) != **content);
            if work.text != kept.work.text {
                return Verdict::Afresh("has changed".into());
            } else if let Some((path, _)) = edited {
                return Verdict::Afresh(format!("reads {}, which has changed", file_name(path)));
            }
        }
        let is_test = work.kind == WorkKind::Ordinary && work.place.0 >= first_test;
        if kept.is_current && kept.work == *work && !is_test && kept.made.iter().all(|path| present.has(path))
        {
            Verdict::Skip(kept)
        } else if work.kind == WorkKind::Layers {
            Verdict::Afresh("has to add its layers again".into())
        } else {
            Verdict::Run
        }
    }

    /// Finds a step of the setup that has left its files, and that `is_skipped` says this run goes without.
    pub fn left_out(&self, first_test: usize, is_skipped: impl Fn(usize) -> bool) -> Option<usize> {
        self.all
            .iter()
            .map(|step| step.work.place.0)
            .find(|position| *position < first_test && is_skipped(*position))
    }

    /// The work at this place is about to change files that later steps may use.
    pub fn outdate_after(&mut self, place: Place) {
        let later = self.all.iter_mut().filter(|step| step.work.place > place && step.work.follows_others);
        later.for_each(|step| step.is_current = false);
    }

    /// Takes down a piece of work that has ended, with what is known of its earlier runs.
    pub fn record(&mut self, mut step: KeptStep) {
        if let Some(position) = self.all.iter().position(|known| known.work.place == step.work.place) {
            let earlier = self.all.swap_remove(position);
            step.opened.extend(earlier.opened);
            step.contents = earlier.contents.into_iter().chain(step.contents).collect();
            step.reads_everything |= earlier.reads_everything;
            step.fakes_leftovers |= earlier.fakes_leftovers;
            step.has_installed |= earlier.has_installed;
        }
        self.all.push(step);
    }

    /// Lists all that the work at this place has added to the workspace in earlier runs.
    pub fn made_at(&self, place: Place) -> impl Iterator<Item = &String> {
        self.get(place).into_iter().flat_map(|step| &step.made)
    }

    pub fn note_shell(&mut self, position: usize) {
        self.unobserved_from = Some(self.unobserved_from.map_or(position, |known| known.min(position)));
    }

    /// Outdates the work that the edits bear on. Fails with the cause if the kept files are of no more use.
    pub fn note_edits(&mut self, edits: &Edits) -> Result<(), String> {
        let is_read_by_installer =
            |path: &&String| self.all.iter().any(|step| step.has_installed && step.opened.contains(*path));
        let manifests = edits.edited.iter().filter(is_read_by_installer).chain(&edits.renamed);
        if let Some(path) = manifests.into_iter().find(|path| is_manifest(path)) {
            return Err(format!("{} has changed", file_name(path)));
        }
        // Nothing tells which names a step has listed or looked for.
        let has_new_names = !edits.renamed.is_empty();
        let has_any = !edits.edited.is_empty() || !edits.restored.is_empty();
        for step in &mut self.all {
            let is_unobserved = self.unobserved_from.is_some_and(|first| step.work.place.0 >= first);
            let is_outdated = match step.work.kind {
                WorkKind::Ordinary => {
                    let mut changed = edits.edited.iter().chain(&edits.restored).chain(&edits.in_git);
                    let only_fetches = step.has_fetched && step.opened.is_empty();
                    has_any && (step.reads_everything || is_unobserved)
                        || has_new_names && !only_fetches
                        || changed.any(|path| step.opened.contains(path))
                }
                WorkKind::Install => has_any && step.reads_everything,
                WorkKind::Layers | WorkKind::Fetch => false,
            };
            // Its changes to the sources have just been undone.
            step.is_current &=
                !is_outdated && (step.altered.is_empty() || step.work.kind == WorkKind::Layers);
        }
        Ok(())
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a file lists packages or chooses the versions of tools.
fn is_manifest(path: &str) -> bool {
    const NAMES: [&str; 14] = [
        ".java-version",
        ".node-version",
        ".nvmrc",
        ".python-version",
        ".ruby-version",
        ".tool-versions",
        "Pipfile.lock",
        "poetry.lock",
        "pyproject.toml",
        "rust-toolchain.toml",
        "setup.cfg",
        "setup.py",
        "uv.lock",
        "uv.toml",
    ];
    let name = file_name(path);
    let has_extension =
        |wanted: &[&str]| Path::new(name).extension().is_some_and(|it| wanted.iter().any(|one| it == *one));
    NAMES.contains(&name)
        || path.contains("requirements") && has_extension(&["txt", "in"])
        || name.starts_with("environment") && has_extension(&["yml", "yaml"])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every file holds this text, and only `gone` is absent.
    struct Same(&'static str);

    impl Present for Same {
        fn content(&self, _: &str) -> Option<Digest> {
            Some(Digest::of(self.0))
        }

        fn has(&self, path: &str) -> bool {
            path != "gone"
        }
    }

    fn set(paths: &[&str]) -> BTreeSet<String> {
        paths.iter().map(|path| (*path).into()).collect()
    }

    /// A download, a configuration, an install, a build and a test, which have all passed.
    fn job() -> KeptSteps {
        let step = |position, kind, opened: &[&str]| KeptStep {
            work: Work {
                place: (position, 0),
                kind,
                follows_others: kind == WorkKind::Ordinary,
                ..Work::default()
            },
            is_current: true,
            opened: set(opened),
            ..KeptStep::default()
        };
        let contents = [("needs.txt".into(), Some(Digest::of("old")))].into();
        let all = vec![
            KeptStep { has_fetched: true, ..step(0, WorkKind::Ordinary, &[]) },
            step(1, WorkKind::Ordinary, &["CMakeLists.txt", ".git/HEAD"]),
            KeptStep { contents, ..step(2, WorkKind::Install, &["needs.txt"]) },
            KeptStep { has_installed: true, ..step(3, WorkKind::Ordinary, &["a.c", "setup.py"]) },
            step(4, WorkKind::Ordinary, &[]),
        ];
        KeptSteps { all, unobserved_from: None }
    }

    /// Takes the job through its steps, and returns a letter for each: `r`uns, is `s`kipped, or starts `a`fresh.
    fn turns(mut steps: KeptSteps, edits: &Edits, present: &Same) -> String {
        steps.note_edits(edits).unwrap();
        let due: Vec<Work> = steps.all.iter().map(|step| step.work.clone()).collect();
        let mut turn = |work: &Work| match steps.judge(work, 4, present) {
            Verdict::Skip(_) => 's',
            Verdict::Afresh(_) => 'a',
            Verdict::Run => {
                steps.outdate_after(work.place);
                'r'
            }
        };
        due.iter().map(&mut turn).collect()
    }

    #[test]
    fn a_step_runs_again_after_a_change_to_what_it_opened_and_takes_later_ones_along() {
        let edited = |path| Edits { edited: set(&[path]), ..Edits::default() };
        let cases = [
            (Edits::default(), "ssssr"),
            (edited("README"), "ssssr"),
            (edited("a.c"), "sssrr"),
            (edited("CMakeLists.txt"), "srsrr"),
            (Edits { in_git: set(&[".git/HEAD"]), ..Edits::default() }, "srsrr"),
            (Edits { renamed: set(&["b.c"]), ..edited("b.c") }, "srsrr"),
            (Edits { restored: set(&["a.c"]), ..Edits::default() }, "sssrr"),
            (Edits { restored: set(&["README"]), ..Edits::default() }, "ssssr"),
        ];
        for (index, (edits, expected)) in cases.iter().enumerate() {
            assert_eq!(turns(job(), edits, &Same("old")), *expected, "case {index}");
        }
        assert_eq!(turns(job(), &edited("needs.txt"), &Same("new")), "ssasr");
        assert_eq!(job().note_edits(&edited("setup.py")), Err("setup.py has changed".into()));
    }

    #[test]
    fn what_cannot_be_seen_counts_as_changed() {
        let edits = &Edits { edited: set(&["new.h"]), ..Edits::default() };
        let mut after_shell = job();
        after_shell.note_shell(3);
        assert_eq!(turns(after_shell, edits, &Same("old")), "sssrr");
        let mut cleaned_up = job();
        cleaned_up.all[1].made = set(&["gone"]);
        assert_eq!(turns(cleaned_up, &Edits::default(), &Same("old")), "srsrr");
        let mut patching = job();
        patching.all[1].altered = set(&["build.sh"]);
        assert_eq!(turns(patching, &Edits::default(), &Same("old")), "srsrr");
        let mut unwatched = job();
        unwatched.all[2].reads_everything = true;
        assert_eq!(turns(unwatched, edits, &Same("old")), "ssrrr");
    }
}
