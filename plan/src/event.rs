//! What the user says about the event that a run stands for.

use std::path::Path;

use repro_core::Result;
use repro_git::SharedEdits;
use repro_workflow::Workflow;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::real_run::{GitHubRun, read_payload};

/// The options that describe the event. Each has a default that comes from the repository or the workflow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EventOptions {
    pub name: Option<String>,
    /// The fields that override those of the payload which is generated from the repository.
    pub payload: Map<String, Json>,
    pub git_ref: Option<String>,
    pub inputs: Vec<(String, String)>,
    pub vars: Vec<(String, String)>,
    /// The run on GitHub that this event comes from, if any.
    pub real: Option<GitHubRun>,
    /// The `inputs` of a reusable workflow that is called on GitHub. The event is then its caller's.
    pub call_inputs: Option<Map<String, Json>>,
    /// The edits as they were when the build began. Only a Slurm job has this.
    #[serde(default)]
    pub edits: Option<SharedEdits>,
}

impl EventOptions {
    pub fn read_payload(&mut self, path: &Path) -> Result<()> {
        self.payload = read_payload(path)?;
        Ok(())
    }

    /// Returns the event that the user named, else `push` if the workflow has it, else the workflow's first event.
    pub fn name_for(&self, workflow: &Workflow) -> String {
        let first = workflow.triggers.first().filter(|_| workflow.trigger("push").is_none());
        self.name.clone().or(first.map(|first| first.event.clone())).unwrap_or("push".into())
    }

    /// Takes the event from a run on GitHub, unless the user named another. The user's payload overrides the real one.
    pub fn follow(&mut self, real: GitHubRun) -> Result<()> {
        let event = real.fact("event_name");
        if self.name.as_deref().is_some_and(|name| Some(name) != event) {
            return Ok(());
        }
        let mut payload = Json::Object(real.payload()?);
        merge(&mut payload, std::mem::take(&mut self.payload).into());
        self.payload = if let Json::Object(merged) = payload { merged } else { Map::new() };
        self.name = event.map(String::from);
        self.real = Some(real);
        Ok(())
    }
}

/// Lays one JSON value over another, field by field.
pub fn merge(base: &mut Json, over: Json) {
    match (base, over) {
        (Json::Object(base), Json::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Json::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}
