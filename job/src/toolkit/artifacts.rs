//! The protocol of artifacts. They are the same ones that the built-in actions see.

use std::io::Seek;

use jiff::Timestamp;
use repro_builtins::{AvailableArtifact, Collector, Upload, check_name};
use repro_cache::{Content, IfPresent, Tree};
use repro_core::{StepError, StepResult};
use repro_model::Found;
use repro_recorder::LocalResponse;
use serde_json::json;

use super::blobs::{BlobKind, address};
use super::tarball::file_entry;
use super::{Fields, Service, ok, refusal, unknown, zipped};
use crate::artifacts::Artifacts;

impl<'a> Service<'_, 'a> {
    fn artifacts(&mut self) -> Artifacts<'_, 'a> {
        Artifacts { job: self.job, step: self.step.reborrow() }
    }

    pub(super) fn artifact_service(&mut self, method: &str, fields: &Fields) -> StepResult<LocalResponse> {
        let lease = self.job.lease;
        let name = fields.text("name");
        let absent = || refusal(404, "not_found", &format!("this build has no artifact `{name}`"));
        Ok(match method {
            "CreateArtifact" if !self.listed(&name, "")?.is_empty() => {
                refusal(409, "already_exists", &format!("this build already has an artifact `{name}`"))
            }
            "CreateArtifact" => {
                check_name(&name)?;
                let end = fields.text("expires_at").parse::<Timestamp>();
                // The client turned a number of days into a time, and this turns it back.
                let days = end.map_or(0, |end| (end.duration_since(Timestamp::now()).as_hours() + 12) / 24);
                let is_zip = ["", "application/zip"].contains(&fields.text("mime_type").as_str());
                let number = self.blobs.add(BlobKind::NewArtifact { name, is_zip, days }, lease)?;
                ok(json!({"ok": true, "signed_upload_url": address(number)}))
            }
            "FinalizeArtifact" => {
                let id = self.finalize(&name, &fields.text("size"))?;
                ok(json!({"ok": true, "artifact_id": id.to_string()}))
            }
            "ListArtifacts" => {
                let listed = self.listed(&fields.text("name_filter"), &fields.text("id_filter"))?;
                let described = |Found { id, name, tree }| {
                    Ok(json!({
                        "workflow_run_backend_id": fields.text("workflow_run_backend_id"), "database_id": i64::to_string(&id), "name": name,
                        "workflow_job_run_backend_id": fields.text("workflow_job_run_backend_id"),
                        "size": lease.store().read_tree(tree)?.totals().bytes.to_string(),
                    }))
                };
                ok(json!({"artifacts": listed.into_iter().map(described).collect::<StepResult<Vec<_>>>()?}))
            }
            "GetSignedArtifactURL" => {
                let Some(Found { id, name, tree }) = self.listed(&name, "")?.pop() else {
                    return Ok(absent());
                };
                let artifact = self.artifacts().describe(id, name, tree);
                let withheld = self.artifacts().take_withheld(&artifact)?;
                ok(json!({"signed_url": address(self.blobs.add(BlobKind::Artifact(tree, withheld), lease)?)}))
            }
            "DeleteArtifact" => {
                let Some(Found { id, name, tree }) = self.listed(&name, "")?.pop() else {
                    return Ok(absent());
                };
                let artifact = self.artifacts().describe(id, name, tree);
                self.artifacts().delete(&artifact)?;
                ok(json!({"ok": true, "artifact_id": id.to_string()}))
            }
            _ => unknown(method),
        })
    }

    /// The build's artifacts with that name and that id, where those are given.
    fn listed(&mut self, name: &str, id: &str) -> StepResult<Vec<Found>> {
        let stored_name = self.step.log.masker.disguise(name);
        self.recall(&json!(["artifacts", name, id]), |service| {
            // An artifact that lasts only for the job has no id, and gets one that the store never gives.
            let found = |(number, AvailableArtifact { id, name, tree, .. })| Found {
                id: id.unwrap_or(i64::from(i32::MAX) + number),
                name,
                tree,
            };
            let fits = |found: &Found| {
                (name.is_empty() || found.name == stored_name)
                    && (id.is_empty() || id == found.id.to_string())
            };
            Ok((1_i64..).zip(service.artifacts().list(None)?).map(found).filter(fits).collect())
        })
    }

    /// Returns the artifact's id.
    fn finalize(&mut self, wanted: &str, size: &str) -> StepResult<i64> {
        let lease = self.job.lease;
        let screen = self.step.log.masker.screen();
        let number =
            self.blobs.latest(|kind| matches!(kind, BlobKind::NewArtifact { name, .. } if name == wanted));
        let blob = self.blobs.get(&number)?;
        let BlobKind::NewArtifact { name, is_zip, days } = blob.kind.clone() else { return Ok(0) };
        let mut file = blob.take(size)?;
        let batch = lease.packing_batch()?;
        let collector = Collector::new(lease);
        let tree = if is_zip {
            zipped::unpack(&batch, &file, &screen, &collector).map_err(|cause| {
                StepError::failed(format!("the artifact `{name}` cannot be read: {cause}"))
            })?
        } else if screen.may_be_within(&file, &self.step.limits) || screen.finds(&name) {
            file.rewind()?;
            collector.add(name.as_ref(), &mut file)?;
            Tree::default()
        } else {
            file.rewind()?;
            Tree::new(vec![file_entry(&name, 0o644, batch.add(&file)?)])?
        };
        let tree = batch.add_tree(&tree)?;
        batch.commit(Content::Tree(tree))?;
        let upload = Upload {
            name: name.clone(),
            tree,
            withheld: collector.finish(self.step.log.masker.given()),
            if_present: IfPresent::Refuse,
            retention_days: days.max(0).try_into().unwrap_or(u32::MAX),
        };
        self.artifacts().publish(upload)?;
        Ok(self.listed(&name, "")?.pop().map_or(0, |found| found.id))
    }
}
