//! The protocol of artifacts. They are the same ones that the built-in actions see.

use std::io::Seek;

use jiff::Timestamp;
use repro_cache::{Content, IfPresent, Tree};
use repro_model::Found;
use repro_recorder::LocalAnswer;
use serde_json::json;

use super::blobs::{Holds, address};
use super::tarball::file_entry;
use super::{Fields, ok, refusal, unknown, zipped};
use crate::actions::check_name;
use crate::job::{ActionStep, Available, Inputs, StepError, StepResult};
use crate::withheld::Collector;

impl ActionStep<'_, '_> {
    pub(super) fn artifact_service(&mut self, method: &str, fields: &Fields) -> StepResult<LocalAnswer> {
        let name = fields.text("name");
        let absent = || refusal(404, "not_found", &format!("this build has no artifact `{name}`"));
        Ok(match method {
            "CreateArtifact" if !self.listed(&name, "")?.is_empty() => {
                refusal(409, "already_exists", &format!("this build already has an artifact `{name}`"))
            }
            "CreateArtifact" => {
                check_name(&name)?;
                let left = fields
                    .text("expires_at")
                    .parse()
                    .map(|end: Timestamp| end.duration_since(Timestamp::now()).as_hours());
                let (is_zip, days) = (
                    ["", "application/zip"].contains(&fields.text("mime_type").as_str()),
                    left.map_or(0, |hours| (hours + 12) / 24),
                );
                ok(
                    json!({"ok": true, "signed_upload_url": address(self.new_blob(Holds::NewArtifact { name, is_zip, days })?)}),
                )
            }
            "FinalizeArtifact" => ok(
                json!({"ok": true, "artifact_id": self.finalize(&name, &fields.text("size"))?.to_string()}),
            ),
            "ListArtifacts" => {
                let (listed, store) = (
                    self.listed(&fields.text("name_filter"), &fields.text("id_filter"))?,
                    self.lease().store(),
                );
                let described = |Found { id, name, tree }| {
                    Ok(json!({
                        "workflow_run_backend_id": fields.text("workflow_run_backend_id"), "database_id": i64::to_string(&id), "name": name,
                        "workflow_job_run_backend_id": fields.text("workflow_job_run_backend_id"),
                        "size": store.read_tree(tree)?.totals().bytes.to_string(),
                    }))
                };
                ok(json!({"artifacts": listed.into_iter().map(described).collect::<StepResult<Vec<_>>>()?}))
            }
            "GetSignedArtifactURL" => match self.listed(&name, "")?.pop() {
                Some(Found { id, name, tree }) => {
                    let withheld = self.take_withheld(&self.recorded_artifact(Some(id), name, tree))?;
                    ok(json!({"signed_url": address(self.new_blob(Holds::Artifact(tree, withheld))?)}))
                }
                None => absent(),
            },
            "DeleteArtifact" => match self.listed(&name, "")?.pop() {
                Some(Found { id, name, tree }) => {
                    self.delete_artifact(&self.recorded_artifact(Some(id), name, tree))?;
                    ok(json!({"ok": true, "artifact_id": id.to_string()}))
                }
                None => absent(),
            },
            _ => unknown(method),
        })
    }

    /// The build's artifacts with that name and that id, where those are given.
    fn listed(&mut self, name: &str, id: &str) -> StepResult<Vec<Found>> {
        self.recall(&json!(["artifacts", name, id]), |step| {
            let all = (1..).zip(step.artifacts(None)?);
            let all = all.map(|(number, Available { id, name, tree, .. })| Found {
                id: id.unwrap_or(i64::from(i32::MAX) + number),
                name,
                tree,
            });
            let fits = |found: &Found| {
                (name.is_empty() || found.name == step.artifact_name(name))
                    && (id.is_empty() || id == found.id.to_string())
            };
            Ok(all.filter(fits).collect())
        })
    }

    /// Returns the artifact's id.
    fn finalize(&mut self, wanted: &str, size: &str) -> StepResult<i64> {
        let (lease, screen) = (self.lease(), self.screen());
        let blob = self
            .blob(&self.upload(|holds| matches!(holds, Holds::NewArtifact { name, .. } if name == wanted)))?;
        let Holds::NewArtifact { name, is_zip, days } = blob.holds.clone() else { return Ok(0) };
        let (mut file, batch) = (blob.take(size)?, lease.batch()?);
        let collector = Collector::new(lease);
        let tree = match is_zip {
            true => zipped::unpack(&batch, &file, &screen, &collector).map_err(|cause| {
                StepError::failed(format!("the artifact `{name}` cannot be read: {cause}"))
            })?,
            false if screen.may_be_within(&file, &self.limits) || screen.finds(&name) => {
                file.rewind().and_then(|()| collector.add(name.as_ref(), &mut file))?;
                Tree::default()
            }
            false => Tree::new(vec![file_entry(&name, 0o644, file.rewind().map(|()| batch.add(&file))??)])?,
        };
        let tree = batch.add_tree(&tree)?;
        batch.commit(Content::Tree(tree))?;
        let withheld = self.withheld(&collector);
        let inputs = Inputs::new(vec![("retention-days".into(), days.max(0).to_string())]);
        ActionStep::new(self.job, &inputs, self.effects, self.limits).publish_artifact(
            &name,
            tree,
            withheld,
            IfPresent::Refuse,
        )?;
        Ok(self.listed(&name, "")?.pop().map_or(0, |found| found.id))
    }
}
