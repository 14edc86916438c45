//! Takes down what a step did to the files, and does it again.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use repro_cache::{
    Choice, Lease, Mtime, Node, Ownership, Select, Stamps, Tree, remove_all, wait_for_clock_tick,
};
use repro_containers::is_recorder_file;
use repro_core::{HOME, Limits, StepError, StepResult, new_place, write_tree};
use repro_envs::APT_LISTS;
use repro_model::{Digest, LayerId, StoredStep};
use repro_sandbox::Files;
use rustix::fs::OFlags;

use super::Inspector;
use super::key::{Key, is_of_tool, is_runners};
use super::survey::{Seen, compare, survey};
use crate::handler::StepContext;
use crate::machine::Machine;
use crate::tool_caches::CACHES;
use crate::watch::Opened;

/// The files of the home folder, and those of `/tmp`.
pub type Listing = Vec<Vec<(PathBuf, Seen)>>;

/// What is new or changed in one of those, and what is gone, each with how it was.
type Changes = (HashMap<PathBuf, Option<Seen>>, HashMap<PathBuf, Seen>);

fn listing(machine: &Machine) -> std::io::Result<Listing> {
    let folders = machine.folders().iter();
    folders.map(|bind| survey(&bind.source, &bind.target, &|path, _| !is_runners(path))).collect()
}

/// Prepares the machine so that all changes from now on can be told from earlier ones.
pub fn mark(machine: &mut Machine) -> StepResult<Listing> {
    let before = listing(machine)?;
    if fs_err::read_dir(machine.upper())?.next().is_some() {
        machine.restart(None)?;
    }
    wait_for_clock_tick();
    Ok(before)
}

impl Inspector<'_, '_> {
    fn store(
        &self,
        folder: &Path,
        is_overlay: bool,
        select: Select,
        step: &StepContext,
    ) -> StepResult<Digest> {
        let mut capture = self.job.lease.capture(Stamps::default(), &step.limits)?;
        capture.screen = step.log.masker.screen();
        capture.is_overlay = is_overlay;
        capture.ids = self.machine.ids();
        capture.with_hard_links = !is_overlay;
        capture.add(&new_place(&Files::under(folder)?, "".as_ref(), true)?, "".as_ref(), select)?;
        if capture.has_left_out() {
            return Err(StepError::failed("a file of it holds a secret"));
        }
        let captured = capture.finish()?;
        if captured.special > 0 {
            return Err(StepError::failed("it left a socket or a pipe"));
        }
        // uv and conda can be set to link to their caches, and a later run may not have what they held.
        let is_in_cache =
            |target: &Path| CACHES.iter().any(|cache| target.starts_with(Path::new(HOME).join(cache)));
        for entry in self.job.lease.store().read_tree(captured.tree)?.entries() {
            let is_of_cache = CACHES.iter().any(|cache| entry.path.starts_with(cache));
            if matches!(&entry.node, Node::Link(target) if !is_of_cache && is_in_cache(target)) {
                return Err(StepError::failed("it left links into a package manager's cache"));
            }
        }
        Ok(captured.tree)
    }

    /// The key holds a source as it was before the step, and that is known by now only for those of `inputs`.
    fn check_changes(&self, key: &Key, (changed, gone): &Changes) -> StepResult {
        let is_source = self.is_source();
        let earlier = changed.iter().filter_map(|(path, old)| Some((path, old.as_ref()?))).chain(gone);
        let is_undeclared = |(path, old): &(&PathBuf, &Seen)| {
            is_source(path, old) && !old.kind().is_dir() && !key.declared.contains(*path)
        };
        let git = self.workspace.join(".git");
        let of_git = changed.keys().chain(gone.keys()).filter(|path| path.starts_with(&git));
        match earlier.filter(is_undeclared).map(|(path, _)| path).chain(of_git).min() {
            Some(path) => Err(StepError::failed(format!(
                "it changed {}, which is not among its inputs",
                path.display()
            ))),
            None => Ok(()),
        }
    }

    /// A failure says why the result cannot be stored.
    pub(super) fn take_down(
        &self,
        before: Listing,
        key: &Key,
        opened: Opened,
        step: &StepContext,
    ) -> StepResult<StoredStep> {
        let effects = &*step.effects;
        let mut all: Vec<Changes> = before
            .into_iter()
            .zip(listing(self.machine)?)
            .map(|(before, after)| compare(before, after))
            .collect();
        for changes in &mut all {
            // git rewrites its index even to read.
            changes.0.retain(|path, _| !path.ends_with(".git") && !path.ends_with(".git/index"));
            self.check_changes(key, changes)?;
        }
        let observed = self.observe(key, opened)?;
        let whole_key = self.whole_key(key, &observed.opened, &observed.variables)?;

        let mut folders = [Digest([0; 32]); 2];
        let mut deleted = <[Vec<String>; 2]>::default();
        for (index, (bind, (changed, gone))) in self.machine.folders().iter().zip(all).enumerate() {
            let within = |path: &PathBuf| path.strip_prefix(&bind.target).unwrap_or(path).to_owned();
            let highest =
                gone.keys().filter(|path| path.parent().is_none_or(|parent| !gone.contains_key(parent)));
            let names =
                highest.map(|path| within(path).into_os_string().into_string().ok()).collect::<Option<_>>();
            deleted[index] = names.ok_or(StepError::failed("it deleted a file whose name is not UTF-8"))?;
            let changed: HashSet<PathBuf> = changed.keys().map(within).collect();
            let above: HashSet<&Path> = changed.iter().flat_map(|path| path.ancestors().skip(1)).collect();
            let select =
                |path: &Path, _| Choice { keep: changed.contains(path), descend: above.contains(path) };
            folders[index] = self.store(&bind.source, false, &select, step)?;
        }
        let upper = self.machine.upper();
        let copied = &self.machine.copied;
        let is_copied = |path: &Path| {
            upper.join(path).symlink_metadata().is_ok_and(|found| is_of_tool(copied, path, &found.into()))
        };
        let select = |path: &Path, is_folder: bool| Choice {
            keep: !is_recorder_file(path) && (is_folder || !is_copied(path)),
            descend: true,
        };
        let root = self.store(upper, true, &select, step)?;
        let is_index = |entry: &repro_cache::Entry| {
            entry.path.starts_with(APT_LISTS) && entry.node.object().is_some_and(|(_, size)| size > 0)
        };
        let has_index = self.job.lease.store().read_tree(root)?.entries().iter().any(is_index);
        Ok(StoredStep {
            key: whole_key,
            opened: observed.opened,
            variables: observed.variables,
            met: Default::default(),
            duration_ms: 0,
            expires: has_index.then(|| Timestamp::now() + SignedDuration::from_hours(24)),
            root,
            folders,
            deleted,
            is_renewed: false,
            services: Vec::new(),
            tools: self.machine.environment.tool_layers(),
            env: effects.env.clone(),
            path: effects.path.clone(),
            outputs: effects.outputs.clone(),
            annotations: effects.annotations.clone(),
            summary: effects.summary.clone(),
            exchanges: Vec::new(),
            bodies: None,
        })
    }
}

/// Puts a stored result in place.
pub fn redo(lease: &Lease, machine: &mut Machine, stored: &StoredStep, limits: Limits) -> StepResult {
    for ((bind, tree), deleted) in machine.folders().iter().zip(stored.folders).zip(&stored.deleted) {
        let files = Files::under(&bind.source)?;
        for path in deleted {
            remove_all(&files.new_host_path(path.as_ref())?)?;
        }
        let tree = lease.store().read_tree(tree)?;
        if !tree.entries().is_empty() {
            let tree = if stored.is_renewed { renewed(tree) } else { tree };
            write_tree(lease, &tree, &files, "".as_ref(), &limits)?;
            let ownership = Ownership::of_home(machine.ids());
            for entry in tree.entries().iter().filter(|entry| ownership.changes(entry)) {
                ownership.give(entry, &files.resolve(&entry.path, OFlags::PATH | OFlags::NOFOLLOW)?)?;
            }
        }
    }
    machine.restart([LayerId(stored.root)])?;
    machine.trust_recorder()?;
    machine.control_services("start", &stored.services, limits)
}

/// The same files with times from just now, in their old order. So make finds them newer than the checkout. Python's
/// bytecode holds the times of its sources, so those stay.
fn renewed(tree: Tree) -> Tree {
    let now = Timestamp::now();
    let times: std::collections::BTreeSet<Mtime> =
        tree.entries().iter().filter_map(|entry| entry.mtime).collect();
    let times = Vec::from_iter(times);
    tree.with_mtimes(|entry| {
        if entry.path.extension().is_some_and(|kind| kind == "py") {
            return entry.mtime;
        }
        let later = entry.mtime.map(|mtime| times.len() - times.partition_point(|other| *other <= mtime));
        later.map(|later| (now - SignedDuration::from_nanos(later as i64)).into())
    })
}
