//! Brings a recorded run up to date with the working tree, as if the user had committed and pushed again.

use std::cell::RefCell;

use repro_cache::{LAYER_MTIME, Lease, Screen};
use repro_model::{Digest, RunInputs, SourceCheckout, Taken};
use serde_json::{Map, Value as Json};

use crate::commits::Commits;
use crate::git::{Address, Cloner, ORIGIN_MOUNT, Quarantine, Revision, Source};
use crate::trigger::Trigger;
use crate::{Error, EventOptions, Project, Recorded, Result, Runner};

pub struct Recommitted {
    /// With the new commit, and its checkout.
    pub recorded: Recorded,
    /// The project's files, if the run took actions or an image's context from them.
    pub own_files: Option<Digest>,
}

impl Runner<'_> {
    /// `None` if the run took nothing from the project. It needs the plan that [`Recorded::plan`] gives.
    pub(crate) fn recommit(
        &self,
        recorded: &Recorded,
        project: &Project,
        lease: &Lease,
        screen: &Screen,
    ) -> Result<Option<Recommitted>> {
        let has_own_files = recorded.inputs.actions.values().any(|action| action.commit.is_empty());
        if recorded.inputs.checkout.is_none() && !has_own_files {
            return Ok(None);
        }
        let mut revision = Revision::of(project, None)?;
        revision.commit_edits(project, Quarantine::in_store(self.store))?;
        let workflow = &self.plan.cells[0].workflow;
        let options = same_event(&workflow.trigger);
        let trigger =
            Trigger::new(&Commits::new(&options, &revision), workflow.model(), &project.full_name())?;
        if let Some(refusal) = &trigger.tested.refusal {
            return Err(refusal.error());
        }

        let mut record = recorded.record.clone();
        let mut inputs = recorded.inputs.clone();
        record.sha.clone_from(&revision.sha);
        inputs.commit_time = revision.commit_time;
        revision.edits.add_untracked_to(&mut inputs.untracked);
        if let Some(github) = inputs.context.get_mut("github").and_then(Json::as_object_mut) {
            github
                .extend(["sha", "workflow_sha"].map(|name| (name.into(), trigger.tested.sha.clone().into())));
            github.insert("event".into(), trigger.payload.clone());
        }
        let source = Source::of(revision, &project.id, lease)?;
        let should_stop = || self.interrupt.is_cancelled();
        let again = Again { source: &source, trigger: &trigger, project, screen, should_stop: &should_stop };
        again.check_out(&mut inputs)?;
        let own_files =
            has_own_files.then(|| source.store_files(&trigger.tested.sha, screen.clone(), &should_stop));
        Ok(Some(Recommitted { recorded: Recorded { record, inputs }, own_files: own_files.transpose()? }))
    }
}

/// The recorded event, less what it says of the user's commit.
fn same_event(trigger: &Trigger) -> EventOptions {
    let mut payload = trigger.payload.clone();
    let of_commit =
        [("", "after"), ("", "head_commit"), ("", "commits"), ("/pull_request", "merge_commit_sha")];
    for (place, field) in of_commit.into_iter().chain([("/pull_request/head", "sha")]) {
        payload.pointer_mut(place).and_then(Json::as_object_mut).map(|object| object.remove(field));
    }
    EventOptions {
        name: Some(trigger.name.clone()),
        payload: if let Json::Object(fields) = payload { fields } else { Map::new() },
        git_ref: Some(trigger.git_ref.clone()),
        call_inputs: Some(Map::new()),
        ..EventOptions::default()
    }
}

struct Again<'a> {
    source: &'a Source<'a>,
    trigger: &'a Trigger,
    project: &'a Project,
    screen: &'a Screen,
    should_stop: &'a dyn Fn() -> bool,
}

impl Again<'_> {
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
        let (upstream, wanted) = self.source.named(self.trigger, git_ref, new_commit)?;
        let lease = self.source.lease;
        let cloner = Cloner {
            lease,
            options,
            has_server: self.project.origin.is_some(),
            mtime: LAYER_MTIME,
            token: None,
            should_stop: self.should_stop,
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
