//! The event that a run stands for: its name, ref, payload and inputs.

use std::path::Path;

use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Input, InputKind, Object, Value, Workflow, nearest};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use crate::git::Revision;
use crate::project::read_text;
use crate::{Error, RealRun, Result};

/// GitHub's limit on a webhook's payload.
const MAX_PAYLOAD_BYTES: usize = 25 << 20;

/// What the user says about the event. All of it is optional.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EventOptions {
    pub name: Option<String>,
    /// Laid over the payload that is made up from the repository.
    pub payload: Map<String, Json>,
    pub git_ref: Option<String>,
    pub inputs: Vec<(String, String)>,
    pub vars: Vec<(String, String)>,
    /// The run whose event this is.
    pub real: Option<RealRun>,
    /// The `inputs` of a workflow that is called on GitHub, where the event is its caller's.
    pub call_inputs: Option<Map<String, Json>>,
}

pub(crate) fn read_payload(path: &Path) -> Result<Map<String, Json>> {
    serde_json::from_str(&read_text(path, MAX_PAYLOAD_BYTES)?)
        .map_err(|error| Error::input(format!("{} is not a JSON object: {error}", path.display())))
}

impl EventOptions {
    pub fn read_payload(&mut self, path: &Path) -> Result<()> {
        read_payload(path).map(|payload| self.payload = payload)
    }

    /// Takes the event from a real run, unless another is named. What was given wins over it.
    pub fn follow(&mut self, real: RealRun) -> Result<()> {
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

pub struct Trigger {
    pub name: String,
    /// In full, such as `refs/heads/main`.
    pub git_ref: String,
    pub payload: Json,
    pub inputs: Object,
    /// What is wrong with the inputs. It matters only if this workflow is to run.
    pub input_fault: Option<Diagnostic>,
    /// It happened on GitHub, so what is built is a pull request's merge, and does not stand for its head.
    pub is_real: bool,
}

impl Trigger {
    pub fn new(
        options: &EventOptions,
        workflow: &Workflow,
        repository: &str,
        revision: &Revision,
    ) -> Result<Self> {
        let first = workflow.triggers.first().filter(|_| workflow.trigger("push").is_none());
        let name = options.name.clone().or(first.map(|first| first.event.clone())).unwrap_or("push".into());
        let declared = workflow.trigger(&name);
        let given = Json::Object(options.payload.clone());
        let real_ref =
            options.real.as_ref().and_then(|real| real.fact("ref")).filter(|_| options.git_ref.is_none());
        let named_ref = options.git_ref.as_deref().or(real_ref).or(given["ref"].as_str());
        let tag = given["release"]["tag_name"].as_str().map(|tag| format!("refs/tags/{tag}"));
        let source_ref =
            named_ref.map(|name| revision.qualify(name)).transpose()?.or(tag).unwrap_or(revision.head_ref());

        let (owner, short_name) = repository.split_once('/').unwrap_or_default();
        let repo = json!({
            "full_name": repository, "name": short_name, "owner": {"login": owner},
            "default_branch": revision.default_branch, "fork": false, "private": false,
        });
        let mut payload = json!({"repository": repo, "sender": {"login": crate::github::ACTOR}});
        let usual = match name.as_str() {
            "pull_request" | "pull_request_target" | "issues" => Some("opened"),
            "release" => Some("published"),
            _ => None,
        };
        if let Some(action) =
            declared.and_then(|declared| declared.types.first()).map(String::as_str).or(usual)
        {
            payload["action"] = json!(action);
        }
        merge(&mut payload, details(&name, &source_ref, &repo, revision));
        merge(&mut payload, given);

        let git_ref = match name.as_str() {
            _ if real_ref.is_some() || source_ref.starts_with("refs/pull/") => source_ref,
            "pull_request" | "pull_request_review" | "pull_request_review_comment" => {
                format!("refs/pull/{}/merge", payload["pull_request"]["number"].as_u64().unwrap_or(1))
            }
            "pull_request_target" if let Some(base) = payload["pull_request"]["base"]["ref"].as_str() => {
                revision.qualify(base)?
            }
            _ => source_ref,
        };
        let (inputs, is_real) =
            (options.call_inputs.clone().into_iter().flatten().collect(), options.real.is_some());
        let mut trigger = Self { name, git_ref, payload, inputs, input_fault: None, is_real };
        let declared = declared.filter(|_| options.call_inputs.is_none());
        for input in declared.map_or(&[][..], |declared| &declared.inputs) {
            trigger.add_input(input, options);
        }
        Ok(trigger)
    }

    fn add_input(&mut self, input: &Input, options: &EventOptions) {
        let name = input.name.value.as_str();
        let given = options.inputs.iter().rfind(|(given, _)| given.eq_ignore_ascii_case(name));
        let in_payload =
            self.payload["inputs"].get(name).map(|value| Value::from(value.clone()).text().into_owned());
        let vars = Object::from_iter([("vars", options.vars.iter().cloned().collect::<Object>())]);
        let default = || input.default.as_ref()?.text(&Context::new(vars)).ok();
        let text = given.map(|(_, text)| text.clone()).or(in_payload).or_else(default);
        let value = typed(input, text.as_deref()).unwrap_or_else(|expected| {
            let fault = Diagnostic::error(input.name.span, format!("the input `{name}` needs {expected}"));
            self.input_fault.get_or_insert(fault.hint(format!("pass --input {name}=VALUE")));
            Value::Null
        });
        merge(&mut self.payload, json!({"inputs": {name: value.text()}}));
        self.inputs.set(name, value);
    }

    /// Fails if the user named an input that this event does not have.
    pub fn check_names(&self, options: &EventOptions) -> Result<()> {
        let Some((name, _)) = options.inputs.iter().find(|(name, _)| self.inputs.get(name).is_none()) else {
            return Ok(());
        };
        let hint = match nearest(name, self.inputs.iter().map(|(name, _)| name)) {
            Some(known) => Some(format!("did you mean `{known}`?")),
            None => self.inputs.is_empty().then(|| "inputs come with --event workflow_dispatch".into()),
        };
        Err(Error::Input { message: format!("the event `{}` has no input `{name}`", self.name), hint })
    }

    /// A field of the pull request's head, such as `sha`, if the working tree stands for that head.
    pub fn own_head(&self, field: &str) -> &str {
        if self.is_real { "" } else { self.pull_request(&format!("head/{field}")) }
    }

    /// The refs whose caches its runs may read, in order.
    pub fn cache_scopes(&self) -> Vec<String> {
        let default_branch = self.payload["repository"]["default_branch"].as_str().unwrap_or_default();
        crate::caching::scopes(&self.git_ref, self.pull_request("base/ref"), default_branch)
    }

    /// A text field of the pull request, such as `head/ref`. Empty for other events.
    pub fn pull_request(&self, field: &str) -> &str {
        self.payload.pointer(&format!("/pull_request/{field}")).and_then(Json::as_str).unwrap_or_default()
    }
}

/// The input's value, or what it should have been.
pub fn typed(input: &Input, text: Option<&str>) -> Result<Value, String> {
    match (&input.kind, text) {
        (InputKind::Boolean, None) => Ok(false.into()),
        (InputKind::Choice(options), None) => Ok(options.first().cloned().unwrap_or_default().into()),
        (_, None) if input.required => Err("a value".into()),
        (InputKind::Number, None) => Ok(0.0.into()),
        (InputKind::Text, text) => Ok(text.unwrap_or_default().into()),
        (InputKind::Boolean, Some(text)) => {
            text.to_lowercase().parse::<bool>().map(Value::from).map_err(|_| "true or false".into())
        }
        (InputKind::Number, Some(text)) => {
            text.parse::<f64>().map(Value::from).map_err(|_| "a number".into())
        }
        (InputKind::Choice(options), Some(text)) if options.iter().any(|option| option == text) => {
            Ok(text.into())
        }
        (InputKind::Choice(options), Some(_)) => Err(format!("one of {}", options.join(", "))),
    }
}

/// The fields of this event's payload that a repository alone can give.
fn details(event: &str, git_ref: &str, repo: &Json, revision: &Revision) -> Json {
    let short_ref = crate::github::short_ref(git_ref);
    match event {
        "push" => {
            let commit = json!({"id": revision.sha, "message": revision.message});
            let before = revision.parent.clone().unwrap_or("0".repeat(40));
            json!({"ref": git_ref, "before": before, "after": revision.sha, "head_commit": commit, "commits": [commit]})
        }
        "workflow_dispatch" => json!({"ref": git_ref}),
        "release" => json!({"release": {"tag_name": short_ref, "draft": false, "prerelease": false}}),
        _ if event.starts_with("pull_request") => {
            let base = revision.refs.get(&format!("refs/heads/{}", revision.default_branch));
            json!({"number": 1, "pull_request": {
                "number": 1, "draft": false, "title": revision.message.lines().next(), "labels": [],
                "requested_reviewers": [],
                "head": {"ref": short_ref, "sha": revision.sha, "repo": repo},
                "base": {"ref": revision.default_branch, "sha": base.map_or(&revision.sha, |base| &base.commit), "repo": repo},
            }})
        }
        _ => json!({}),
    }
}

fn merge(base: &mut Json, over: Json) {
    match (base, over) {
        (Json::Object(base), Json::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Json::Null), value));
        }
        (base, over) => *base = over,
    }
}
