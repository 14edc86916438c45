//! Artifacts as a step's action sees them.

use jiff::{SignedDuration, Timestamp};
use repro_cache::{Artifact, IfPresent, Tree};
use repro_model::{Digest, RunId, Taken};

use super::keep::listed;
use super::{ActionStep, Purpose, StepError, StepResult};
use crate::recorded::Repeat;
use crate::withheld::{Collector, Withheld, lacking_files, lacking_in, line_start};

/// GitHub's default, which is also its limit.
const RETENTION_DAYS: u32 = 90;

#[derive(Clone)]
pub struct Available {
    /// One that a shell's own steps uploaded has none.
    pub id: Option<i64>,
    pub name: String,
    /// The lease holds it.
    pub tree: Digest,
    /// For one of another build or of a record: its files that held a secret, and so ended with that build.
    pub lacking: Vec<String>,
    /// It is this build's, which has the files that the tree lacks.
    pub is_own: bool,
}

impl ActionStep<'_, '_> {
    /// By name. Without a `github.run_id`, they are this build's.
    pub fn artifacts(&self, run_id: Option<u32>) -> StepResult<Vec<Available>> {
        let recorded = self.recorded().filter_map(|taken| match taken.clone() {
            Taken::Artifact { id, name, tree } => Some(self.recorded_artifact(id, name, tree)),
            _ => None,
        });
        // The parts of a composite action share one record, and may each have taken the same.
        let mut seen = std::collections::HashSet::new();
        let recorded = recorded.filter(|one| seen.insert((one.id, one.name.clone())));
        let (recorded, record, repeat) =
            (recorded.collect::<Vec<_>>(), &self.job.record, self.request().repeat);
        if !recorded.is_empty() || repeat.is_some_and(Repeat::is_replay) {
            return Ok(recorded);
        }
        // A resumed run goes on with its build, unless a bundle says which that is.
        let earlier = repeat.map(|repeat| &repeat.of.record).filter(|earlier| !earlier.is_foreign);
        let chosen = run_id.filter(|_| repeat.is_none()).map_or(record.build.clone(), RunId::new);
        let mut all = Vec::new();
        for build in earlier.map(|earlier| &earlier.build).into_iter().chain([&chosen]) {
            let is_own = *build == record.build;
            for found in self.lease().artifacts(build)?.iter().filter(|found| found.project == record.project)
            {
                let lacking = if is_own { Vec::new() } else { lacking_files(self.lease(), build, found)? };
                let Artifact { id, name, tree, .. } = found.clone();
                all.push(Available { id: Some(id), name, tree, lacking, is_own });
            }
        }
        let unlisted = record.artifacts.iter().filter(|_| self.job.purpose != Purpose::Run);
        all.extend(unlisted.map(|(name, tree)| self.recorded_artifact(None, name.clone(), *tree)));
        Ok(all)
    }

    /// One that this run has uploaded again is whole. Any other is as the record has it.
    pub(super) fn recorded_artifact(&self, id: Option<i64>, name: String, tree: Digest) -> Available {
        let is_own = self.request().repeat.is_none() || self.job.record.artifacts.contains_key(&name);
        let repeat = self.request().repeat.filter(|_| !is_own);
        let lacking = repeat.map(|repeat| lacking_in(&repeat.of.inputs, &name)).unwrap_or_default();
        Available { id, name, tree, lacking, is_own }
    }

    /// What an upload has kept from the store.
    pub fn withheld(&self, collector: &Collector) -> Withheld {
        collector.finish(self.job.log.masker.given())
    }

    /// Makes an artifact of a tree that the lease holds, for the input `retention-days`, and sets the outputs.
    pub fn publish_artifact(
        &mut self,
        name: &str,
        tree: Digest,
        withheld: Withheld,
        if_present: IfPresent,
    ) -> StepResult {
        let days = match self.input_or("retention-days", "0").parse() {
            Ok(0) => RETENTION_DAYS,
            Ok(days @ ..=RETENTION_DAYS) => days,
            Ok(_) => self
                .warn(&format!("artifacts are kept for at most {RETENTION_DAYS} days"))
                .map(|()| RETENTION_DAYS)?,
            Err(_) => return Err(StepError::failed("`retention-days` must be a whole number of days")),
        };
        let name = self.artifact_name(name);
        if self.job.purpose != Purpose::Run {
            self.note_upload(name, tree, withheld, IfPresent::Replace)?;
            return self.print("Only `repro build` keeps artifacts: this one lasts for the job");
        }
        let expires = Timestamp::now() + SignedDuration::from_hours(24 * i64::from(days));
        let Some(artifact) = self.lease().add_artifact(self.job.record, &name, tree, expires, if_present)?
        else {
            let advice = "give each job's artifact its own name, or set `overwrite: true`";
            return Err(StepError::failed(format!("this build already has an artifact `{name}`: {advice}")));
        };
        self.note_upload(name, tree, withheld, if_present)?;
        self.print(&format!("Artifact `{}` has {}: {}", artifact.name, artifact.totals, artifact.tree))?;
        let [server, repository, run] = ["server_url", "repository", "run_id"].map(|name| self.github(name));
        self.set_output("artifact-id", &artifact.id.to_string())?;
        self.set_output(
            "artifact-url",
            &format!("{server}/{repository}/actions/runs/{run}/artifacts/{}", artifact.id),
        )?;
        self.set_output("artifact-digest", &artifact.tree.hex())
    }

    fn note_upload(
        &mut self,
        name: String,
        tree: Digest,
        withheld: Withheld,
        if_present: IfPresent,
    ) -> StepResult {
        let files = self.note_withheld(&name, &withheld);
        if !files.is_empty() {
            self.warn(&format!(
                "this build's jobs get the whole artifact, but what holds a secret is left out of the store's copy: {}",
                listed(&files)
            ))?;
        }
        // Only a merge has to know the other files.
        let others = if if_present == IfPresent::Merge {
            self.lease().store().read_tree(tree)?
        } else {
            Tree::default()
        };
        self.request().runner.plan.withheld.add(&self.job.record.build, &name, &others, withheld, if_present);
        self.job.record.artifacts.insert(name, tree);
        Ok(())
    }

    /// Lists the files in the record, and returns their masked paths.
    fn note_withheld(&mut self, name: &str, withheld: &Withheld) -> Vec<String> {
        let files = withheld.files.keys().map(|path| self.job.log.masker.mask(&path.to_string_lossy()));
        let files: Vec<String> = files.collect();
        self.job.inputs.left_out.extend(files.iter().map(|path| line_start(name) + path));
        files
    }

    /// Reads an artifact, whose tree the record then has.
    pub fn open_artifact(&mut self, artifact: &Available) -> StepResult<(Tree, Withheld)> {
        let withheld = self.take_withheld(artifact)?;
        let Available { id, name, tree, .. } = artifact.clone();
        self.take(Taken::Artifact { id, name, tree });
        Ok((self.lease().store().read_tree(tree)?, withheld))
    }

    /// The files that the artifact's tree lacks. From now on the job has the secrets that they may hold.
    pub(super) fn take_withheld(&mut self, artifact: &Available) -> StepResult<Withheld> {
        let Available { name, lacking, is_own, .. } = artifact;
        if !lacking.is_empty() {
            self.job.inputs.left_out.extend(lacking.iter().map(|path| line_start(name) + path));
            let gap = format!(
                "the artifact `{name}` lacks what held a secret, which only its own build had: {}",
                listed(lacking)
            );
            if !self.request().repeat.is_some_and(Repeat::is_replay) {
                return Err(StepError::failed(format!(
                    "{gap}. Build this job together with the one that uploads it"
                )));
            }
            self.warn(&gap)?;
        }
        let all = &self.request().runner.plan.withheld;
        let withheld = if *is_own { all.of(&self.job.record.build, name) } else { Withheld::default() };
        withheld
            .secrets
            .iter()
            .try_for_each(|secret| self.job.log.mask(secret))
            .map_err(StepError::Failed)?;
        self.note_withheld(name, &withheld);
        Ok(withheld)
    }

    pub fn delete_artifact(&mut self, artifact: &Available) -> StepResult {
        self.job.record.artifacts.shift_remove(&artifact.name);
        let id = artifact.id.filter(|_| self.saves());
        Ok(id.map_or(Ok(()), |id| self.lease().store().drop_artifact(id))?)
    }

    /// The name as it is stored, which holds no secret.
    pub fn artifact_name(&self, name: &str) -> String {
        self.job.log.masker.disguise(name)
    }
}
