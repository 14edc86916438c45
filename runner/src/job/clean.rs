//! Works out how a run differs from the one that CI makes of its commit.

use std::path::{Component, Path};

use repro_cache::Examiner;
use repro_envs::LOCK_FILE;
use repro_model::{Deviation, Deviations, Digest, Lock, RunRecord, Taken};

use super::{Job, Purpose, Request};
use crate::Result;

impl Request<'_> {
    /// What is known before any step.
    pub(super) fn deviations(&self) -> Deviations {
        if let Some(repeat) = self.repeat {
            let mut deviations = self.runner.store.deviations(&repeat.of.record, &Examiner::default());
            deviations.extend(repeat.resumed.as_ref().map(|_| Deviation::Resumed));
            return deviations;
        }
        let mut steps = self.body().into_iter().flat_map(|body| &body.steps);
        let found = [
            (Deviation::Edits, self.source.edits.is_any || self.has_outside_workflow()),
            (Deviation::Skip, steps.any(|step| self.why_skipped(step).as_deref() == Some("--skip"))),
            (Deviation::AsOf, self.has_own_day()),
        ];
        let own = found.into_iter().filter_map(|(deviation, holds)| holds.then_some(deviation));
        own.chain(self.cell.inherited()).collect()
    }

    /// `-W` may name a file that no commit of the project has.
    fn has_outside_workflow(&self) -> bool {
        let path = Path::new(&self.cell.root().file.path);
        path.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir))
    }

    /// An edit to the lock does not count as one, but a day that `repro lock --as-of` left there does, until it is
    /// committed.
    fn has_own_day(&self) -> bool {
        let pins = &self.runner.options.pins;
        let committed = || {
            let repository = self.runner.plan.project.repository.as_ref()?;
            let bytes = repository.file_at(&self.source.revision.sha, LOCK_FILE).ok()?;
            Lock::parse(&String::from_utf8_lossy(&bytes)).ok()?.as_of
        };
        pins.policy.as_of.is_some() || pins.as_of().is_some_and(|day| committed() != Some(day))
    }
}

impl Job<'_> {
    pub(super) fn note_deviation(&mut self, deviation: Deviation) {
        self.record.deviations.get_or_insert_default().insert(deviation);
    }

    /// Call it after the last step. A replay takes its artifacts from a record that was judged already.
    pub(super) fn judge_artifacts(&mut self) -> Result<()> {
        if self.purpose != Purpose::Run || self.request.repeat.is_some() {
            return Ok(());
        }
        let built_in = self.inputs.taken.values().flatten().filter_map(|taken| match taken {
            Taken::Artifact { name, tree, .. } => Some((name, *tree)),
            _ => None,
        });
        let asked =
            self.inputs.lookups.iter().filter(|(question, _)| question.starts_with(r#"["artifacts""#));
        let of_toolkit = asked.flat_map(|(_, found)| found).flatten().map(|found| (&found.name, found.tree));
        let mut is_clean = true;
        for (name, tree) in built_in.chain(of_toolkit) {
            is_clean = is_clean && self.is_clean_artifact(name, tree)?;
        }
        if !is_clean {
            self.note_deviation(Deviation::Artifact);
        }
        Ok(())
    }

    fn is_clean_artifact(&self, name: &str, tree: Digest) -> Result<bool> {
        let store = self.lease.store();
        let examiner = Examiner::default();
        let is_clean =
            |run: &RunRecord| run.id == self.record.id || store.deviations(run, &examiner).is_empty();
        let uploaders = store.uploaders(&self.record.project, name)?;
        // Several cells of the build may have added to it.
        let mut of_build = uploaders.iter().filter(|run| run.build == self.record.build).peekable();
        if of_build.peek().is_some() {
            return Ok(of_build.all(is_clean));
        }
        // One that no run here made was handed over by a driver or a cluster, which pass on how `needs` went.
        let mut makers = uploaders.iter().filter(|run| run.artifacts.get(name) == Some(&tree)).peekable();
        Ok(makers.peek().is_none() || makers.any(is_clean))
    }
}
