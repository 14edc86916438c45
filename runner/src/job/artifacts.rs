//! Artifacts as a step's action sees them.

use jiff::{SignedDuration, Timestamp};
use repro_cache::{IfPresent, Tree};
use repro_model::{Digest, RunId, Taken};

use super::{ActionStep, Purpose, StepError, StepResult};
use crate::recorded::Repeat;

/// GitHub's default, which is also its limit.
const RETENTION_DAYS: u32 = 90;

#[derive(Clone)]
pub struct Available {
    /// One that a shell's own steps uploaded has none.
    pub id: Option<i64>,
    pub name: String,
    /// The lease holds it.
    pub tree: Digest,
}

impl ActionStep<'_, '_> {
    /// By name. Without a `github.run_id`, they are this build's.
    pub fn artifacts(&self, run_id: Option<u32>) -> StepResult<Vec<Available>> {
        let recorded = self.recorded().filter_map(|taken| match taken.clone() {
            Taken::Artifact { id, name, tree } => Some(Available { id, name, tree }),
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
        let mut stored = earlier.map_or(Ok(Vec::new()), |earlier| self.lease().artifacts(&earlier.build))?;
        let chosen = run_id.filter(|_| repeat.is_none()).map_or(record.build.clone(), RunId::new);
        stored.extend(self.lease().artifacts(&chosen)?);
        let stored = stored.into_iter().filter(|found| found.project == record.project);
        let stored = stored.map(|found| Available { id: Some(found.id), name: found.name, tree: found.tree });
        let unlisted = record.artifacts.iter().filter(|_| self.job.purpose != Purpose::Run);
        Ok(stored
            .chain(unlisted.map(|(name, tree)| Available { id: None, name: name.clone(), tree: *tree }))
            .collect())
    }

    /// Makes an artifact of a tree that the lease holds, for the input `retention-days`, and sets the outputs.
    pub fn publish_artifact(&mut self, name: &str, tree: Digest, if_present: IfPresent) -> StepResult {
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
            self.job.record.artifacts.insert(name, tree);
            return self.print("Only `repro build` keeps artifacts: this one lasts for the job");
        }
        let expires = Timestamp::now() + SignedDuration::from_hours(24 * i64::from(days));
        let Some(artifact) = self.lease().add_artifact(self.job.record, &name, tree, expires, if_present)?
        else {
            let advice = "give each job's artifact its own name, or set `overwrite: true`";
            return Err(StepError::failed(format!("this build already has an artifact `{name}`: {advice}")));
        };
        self.job.record.artifacts.insert(name, tree);
        self.print(&format!("Artifact `{}` has {}: {}", artifact.name, artifact.totals, artifact.tree))?;
        let [server, repository, run] = ["server_url", "repository", "run_id"].map(|name| self.github(name));
        self.set_output("artifact-id", &artifact.id.to_string())?;
        self.set_output(
            "artifact-url",
            &format!("{server}/{repository}/actions/runs/{run}/artifacts/{}", artifact.id),
        )?;
        self.set_output("artifact-digest", &artifact.tree.hex())
    }

    /// Reads an artifact, which the record then has.
    pub fn open_artifact(&mut self, artifact: &Available) -> StepResult<Tree> {
        let Available { id, name, tree } = artifact.clone();
        self.take(Taken::Artifact { id, name, tree });
        Ok(self.lease().store().read_tree(tree)?)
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
