//! Brings a recorded run up to date with the working tree, as if the user had committed and pushed again.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use repro_cache::{Choice, LAYER_MTIME, Lease, Node, Screen, Stamps};
use repro_core::{Error, Host, Result, existing_place};
use repro_git::{Address, Cloner, ORIGIN_MOUNT, Project, Quarantine, Revision, Source, project_files};
use repro_model::{Digest, RunInputs, SourceCheckout, Taken};
use repro_plan::{Commits, EventOptions, JobSpec, Trigger};
use repro_sandbox::Files;
use serde_json::{Map, Value as Json};

use super::run::Recorded;

pub struct Edited {
    /// The run with the new commit, and its checkout.
    pub recorded: Recorded,
    /// The project's files, if the run took actions or an image's context from them.
    pub own_files: Option<Digest>,
}

/// `spec` is that of the recorded run. The lease then holds the new files.
pub fn with_edits(
    recorded: &Recorded,
    spec: &JobSpec,
    project: &Project,
    host: &Host,
    lease: &Lease,
) -> Result<Edited> {
    let mut edited = Edited { recorded: recorded.clone(), own_files: None };
    let Recorded { record, inputs } = &mut edited.recorded;
    let own_files = inputs.actions.values().find(|action| action.commit.is_empty()).map(|own| own.digest);
    if inputs.sources.is_none() && own_files.is_none() {
        return Ok(edited);
    }
    let screen = &spec.masker()?.screen();
    let mut revision = Revision::of(project, None)?;
    revision.commit_edits(project, Quarantine::in_store(host.store))?;
    revision.edits.add_untracked_to(&mut inputs.untracked);
    if spec.is_format_1() {
        // Such a run took the project's files from the disk, and made no commit of them.
        let capture = |old| capture_sources(lease, &project.root, old, screen.clone());
        if let Some((tree, _)) = &mut inputs.sources {
            *tree = capture(*tree)?;
        }
        edited.own_files = own_files.map(capture).transpose()?;
        return Ok(edited);
    }

    let event = same_event(spec);
    let trigger = &Trigger::new(&Commits::new(&event, &revision), spec.workflow(), &project.full_name())?;
    if let Some(refusal) = &trigger.tested.refusal {
        return Err(refusal.error());
    }
    record.sha.clone_from(&revision.sha);
    inputs.commit_time = revision.commit_time;
    if let Some(github) = inputs.context.get_mut("github").and_then(Json::as_object_mut) {
        github.extend(["sha", "workflow_sha"].map(|name| (name.into(), trigger.tested.sha.clone().into())));
        github.insert("event".into(), trigger.payload.clone());
    }
    let source = &Source::new(revision, &project.id, lease)?;
    NewCommit { host, source, trigger, project, screen }.check_out(inputs)?;
    if own_files.is_some() {
        let should_stop = &|| host.interrupt.is_cancelled();
        edited.own_files = Some(source.store_files(&trigger.tested.sha, screen.clone(), should_stop)?);
    }
    Ok(edited)
}

/// The recorded event, less what it says of the user's commit.
fn same_event(spec: &JobSpec) -> EventOptions {
    let mut payload = spec.payload.clone();
    let of_commit = [
        ("", "after"),
        ("", "head_commit"),
        ("", "commits"),
        ("/pull_request", "merge_commit_sha"),
        ("/pull_request/head", "sha"),
    ];
    for (place, field) in of_commit {
        if let Some(object) = payload.pointer_mut(place).and_then(Json::as_object_mut) {
            object.remove(field);
        }
    }
    EventOptions {
        name: Some(spec.event.clone()),
        payload: if let Json::Object(fields) = payload { fields } else { Map::new() },
        git_ref: Some(spec.git_ref.clone()),
        call_inputs: Some(Map::new()),
        ..EventOptions::default()
    }
}

struct NewCommit<'a> {
    host: &'a Host<'a>,
    source: &'a Source<'a>,
    trigger: &'a Trigger,
    project: &'a Project,
    screen: &'a Screen,
}

impl NewCommit<'_> {
    /// Replaces the checkout of the project's files by one of the new commit.
    fn check_out(&self, inputs: &mut RunInputs) -> Result<()> {
        let (Some(checkout), Some((tree, _))) = (&mut inputs.checkout, &mut inputs.sources) else {
            return Ok(());
        };
        let SourceCheckout { options, git_ref, commit, is_head } = checkout;
        let tested = &self.trigger.tested;
        let new_commit = tested.merge.as_ref().filter(|_| !*is_head).unwrap_or(&tested.head);
        if new_commit == commit {
            return Ok(());
        }
        // A step has fetched history that the new commit must still reach.
        if inputs.origin.is_some() {
            options.depth = 0;
        }
        let (upstream, wanted) =
            self.source.named(&self.trigger.refs(&self.source.revision), git_ref, new_commit)?;
        let lease = self.source.lease;
        let cloner = Cloner {
            host: self.host,
            lease,
            options,
            has_server: self.project.origin.is_some(),
            mtime: LAYER_MTIME,
            token: None,
            should_stop: &|| self.host.interrupt.is_cancelled(),
            written: &RefCell::default(),
        };
        let made_up =
            || Address::parse(&format!("{}/{}", repro_envs::defaults::GITHUB, self.project.full_name()));
        let address = self.project.origin.clone().or_else(made_up);
        let address = address.ok_or_else(|| Error::input("the project's folder cannot name a repository"))?;
        let stored = self
            .screen
            .is_empty()
            .then(|| cloner.through_store(&upstream, &wanted, &address, &self.project.root, &()));
        let new_tree = match stored.transpose()?.flatten() {
            Some((_, tree)) => tree,
            None => {
                let folder = lease.directory("checkout")?;
                cloner.clone(&upstream, &wanted, &address, Some(ORIGIN_MOUNT), &folder)?;
                self.source.store_folder(&folder, self.screen.clone())?
            }
        };
        for taken in inputs.taken.values_mut().flatten() {
            if matches!(taken, Taken::Checkout { tree: old, .. } if old == tree) {
                *taken =
                    Taken::Checkout { tree: new_tree, git_ref: git_ref.clone(), commit: new_commit.clone() };
            }
        }
        *tree = new_tree;
        commit.clone_from(new_commit);
        Ok(())
    }
}

/// Stores the project's files as the disk has them. Submodules that `checkout` left empty stay so.
fn capture_sources(lease: &Lease, root: &Path, checkout: Digest, screen: Screen) -> Result<Digest> {
    let checkout = lease.store().read_tree(checkout)?;
    let parents: HashSet<&Path> = checkout.entries().iter().filter_map(|entry| entry.path.parent()).collect();
    let is_empty = |folder: &Path| {
        checkout.get(folder).is_some_and(|entry| entry.node.is_directory()) && !parents.contains(folder)
    };
    let mut paths = project_files(root, &lease.directory("listing")?)?;
    let empty: HashSet<PathBuf> = paths
        .iter()
        .flat_map(|path| path.ancestors().skip(1))
        .filter(|above| is_empty(above))
        .map(Into::into)
        .collect();
    paths.retain(|path| !path.ancestors().any(|above| empty.contains(above)));
    let wanted: HashSet<&Path> = paths.iter().chain(&empty).flat_map(|path| path.ancestors()).collect();
    let mut capture = lease.capture(Stamps::default(), &())?;
    capture.with_mtimes = false;
    capture.screen = screen;
    if let Some(place) = existing_place(&Files::under(root)?, "".as_ref(), true)? {
        capture.add(&place, "".as_ref(), &|path, _| Choice {
            keep: wanted.contains(path),
            descend: wanted.contains(path),
        })?;
    }
    // As in a checkout, there are only git's two modes.
    for entry in capture.entries() {
        if let Node::File { mode, .. } = &mut entry.node {
            *mode = if *mode & 0o100 == 0 { 0o644 } else { 0o755 };
        }
    }
    Ok(capture.finish()?.tree)
}
