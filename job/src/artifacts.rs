//! The artifacts that a job uploads and downloads.

use jiff::{SignedDuration, Timestamp};
use repro_builtins::{AvailableArtifact, Upload, Withheld, line_start};
use repro_cache::{Artifact, IfPresent, Tree};
use repro_core::{StepError, StepResult, listed};
use repro_model::{Digest, Taken};

use crate::context::JobContext;
use crate::handler::StepContext;
use crate::inputs::ArtifactQuery;

/// GitHub's default, which is also its limit.
const RETENTION_DAYS: u32 = 90;

/// The job's own uploads are listed in its record, so this has no state of its own.
pub struct Artifacts<'s, 'a> {
    pub job: JobContext<'a>,
    pub step: StepContext<'s, 'a>,
}

impl Artifacts<'_, '_> {
    /// Lists the artifacts of the build with that `github.run_id`, or of this build.
    pub fn list(&self, run_id: Option<u32>) -> StepResult<Vec<AvailableArtifact>> {
        let query =
            ArtifactQuery { record: self.step.record, run_id, has_unstored: !self.job.outputs.record };
        Ok(self.job.inputs.artifacts(self.step.next_input(), &query)?)
    }

    /// Describes an artifact that was listed earlier. One that this job has uploaded is whole.
    pub fn describe(&self, id: i64, name: String, tree: Digest) -> AvailableArtifact {
        let lacking =
            self.job.inputs.lacking_files(&name).filter(|_| !self.step.record.artifacts.contains_key(&name));
        AvailableArtifact {
            id: Some(id),
            is_own: lacking.is_none(),
            lacking: lacking.unwrap_or_default(),
            name,
            tree,
        }
    }

    /// Returns the stored artifact. There is none if the job leaves no record.
    pub fn publish(&mut self, upload: Upload) -> StepResult<Option<Artifact>> {
        let Upload { name, tree, withheld, if_present, retention_days } = upload;
        if retention_days > RETENTION_DAYS {
            self.step.warn(&format!("artifacts are kept for at most {RETENTION_DAYS} days"))?;
        }
        let days = if retention_days == 0 { RETENTION_DAYS } else { retention_days.min(RETENTION_DAYS) };
        let name = self.step.log.masker.disguise(&name);
        if !self.job.outputs.record {
            self.note_upload(name, tree, withheld, IfPresent::Replace)?;
            self.step.print("Only `repro build` keeps artifacts: this one lasts for the job")?;
            return Ok(None);
        }
        let expires = Timestamp::now() + SignedDuration::from_hours(24 * i64::from(days));
        let Some(artifact) =
            self.job.lease.add_artifact(self.step.record, &name, tree, expires, if_present)?
        else {
            let advice = "give each job's artifact its own name, or set `overwrite: true`";
            return Err(StepError::failed(format!("this build already has an artifact `{name}`: {advice}")));
        };
        self.note_upload(name, tree, withheld, if_present)?;
        self.step
            .print(&format!("Artifact `{}` has {}: {}", artifact.name, artifact.totals, artifact.tree))?;
        Ok(Some(artifact))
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
            self.step.warn(&format!(
                "this build's jobs get the whole artifact, but what holds a secret is left out of the store's copy: {}",
                listed(&files)
            ))?;
        }
        // Only a merge has to know the other files.
        let others = if if_present == IfPresent::Merge {
            self.job.lease.store().read_tree(tree)?
        } else {
            Tree::default()
        };
        self.job.withheld.add(&self.job.run.build, &name, &others, withheld, if_present);
        self.step.record.artifacts.insert(name, tree);
        Ok(())
    }

    /// Lists the files in the record, and returns their masked paths.
    fn note_withheld(&mut self, name: &str, withheld: &Withheld) -> Vec<String> {
        let masker = &self.step.log.masker;
        let files: Vec<String> =
            withheld.files.keys().map(|path| masker.mask(&path.to_string_lossy())).collect();
        self.step.consumed.left_out.extend(files.iter().map(|path| line_start(name) + path));
        files
    }

    /// Reads an artifact, whose tree the record then has.
    pub fn open(&mut self, artifact: &AvailableArtifact) -> StepResult<(Tree, Withheld)> {
        let withheld = self.take_withheld(artifact)?;
        let AvailableArtifact { id, name, tree, .. } = artifact.clone();
        self.step.take_in(Taken::Artifact { id, name, tree });
        Ok((self.job.lease.store().read_tree(tree)?, withheld))
    }

    /// Returns the files that the artifact's tree lacks. From now on the job has the secrets that they may hold.
    pub fn take_withheld(&mut self, artifact: &AvailableArtifact) -> StepResult<Withheld> {
        let AvailableArtifact { name, lacking, is_own, .. } = artifact;
        if !lacking.is_empty() {
            self.step.consumed.left_out.extend(lacking.iter().map(|path| line_start(name) + path));
            let gap = format!(
                "the artifact `{name}` lacks what held a secret, which only its own build had: {}",
                listed(lacking)
            );
            if !self.job.inputs.accepts_partial_artifacts() {
                return Err(StepError::failed(format!(
                    "{gap}. Build this job together with the one that uploads it"
                )));
            }
            self.step.warn(&gap)?;
        }
        let withheld =
            if *is_own { self.job.withheld.of(&self.job.run.build, name) } else { Withheld::default() };
        withheld
            .secrets
            .iter()
            .try_for_each(|secret| self.step.log.mask(secret))
            .map_err(StepError::Failed)?;
        self.note_withheld(name, &withheld);
        Ok(withheld)
    }

    pub fn delete(&mut self, artifact: &AvailableArtifact) -> StepResult {
        self.step.record.artifacts.shift_remove(&artifact.name);
        if let Some(id) = artifact.id.filter(|_| self.job.outputs.deletions) {
            self.job.lease.store().drop_artifact(id)?;
        }
        Ok(())
    }
}
