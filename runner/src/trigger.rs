//! The event that a run stands for: its name, ref, payload and inputs.

use std::path::Path;
use std::sync::Arc;

use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Input, InputKind, Object, Value, Workflow, nearest};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use crate::commits::{Commits, PULL_REQUEST_TARGET, tests_merge};
use crate::git::{Refusal, Revision, SharedEdits, Tested};
use crate::project::read_text;
use crate::{Error, RealRun, Result};

/// GitHub's limit on a webhook's payload.
const MAX_PAYLOAD_BYTES: usize = 25 << 20;
/// The `before` of a push that makes its ref.
pub(crate) const NO_COMMIT: &str = "0000000000000000000000000000000000000000";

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
    /// On a Slurm node: the edits as they were when the build began.
    #[serde(default)]
    pub edits: Option<SharedEdits>,
}

pub(crate) fn read_payload(path: &Path) -> Result<Map<String, Json>> {
    serde_json::from_str(&read_text(path, MAX_PAYLOAD_BYTES)?)
        .map_err(|error| Error::input(format!("{} is not a JSON object: {error}", path.display())))
}

impl EventOptions {
    pub fn read_payload(&mut self, path: &Path) -> Result<()> {
        read_payload(path).map(|payload| self.payload = payload)
    }

    /// The event that was named, else `push`, else the workflow's first.
    pub(crate) fn name_for(&self, workflow: &Workflow) -> String {
        let first = workflow.triggers.first().filter(|_| workflow.trigger("push").is_none());
        self.name.clone().or(first.map(|first| first.event.clone())).unwrap_or("push".into())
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
    pub tested: Arc<Tested>,
    /// Why the event cannot happen. That too matters only if this workflow is to run.
    pub refusal: Option<Refusal>,
}

impl Trigger {
    pub fn new(commits: &Commits, workflow: &Workflow, repository: &str) -> Result<Self> {
        let Commits { options, revision, .. } = *commits;
        let name = options.name_for(workflow);
        let tested = commits.tested_at(&name)?;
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
        merge(&mut payload, details(&name, &source_ref, &repo, commits, &tested)?);
        merge(&mut payload, given);
        // A real push names the runner's commit, which the commit of the edits follows.
        for field in ["/after", "/head_commit/id"] {
            if let Some(id) = payload.pointer_mut(field).filter(|id| **id == *revision.sha) {
                *id = json!(revision.head);
            }
        }

        let git_ref = match name.as_str() {
            _ if real_ref.is_some() || source_ref.starts_with("refs/pull/") => source_ref,
            event if tests_merge(event) => format!("{}/merge", pull_refs(&payload)),
            PULL_REQUEST_TARGET => revision.default_ref(),
            _ => source_ref,
        };
        let inputs = options.call_inputs.clone().into_iter().flatten().collect();
        let is_real = options.real.is_some();
        let refusal = tested.refusal.clone().or_else(|| moved_tag(&git_ref, revision).filter(|_| !is_real));
        let mut trigger =
            Self { name, git_ref, payload, inputs, input_fault: None, is_real, tested, refusal };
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

    /// The refs that the event itself puts on the server, with their commits. Later ones win.
    pub fn own_refs(&self, revision: &Revision) -> Vec<(String, String)> {
        let Tested { sha, head, merge, .. } = &*self.tested;
        let mut refs = Vec::new();
        if let Ok(branch) = revision.qualify(self.own_head("ref")) {
            let pull = pull_refs(&self.payload);
            refs.push((format!("{pull}/head"), head.clone()));
            refs.extend(merge.clone().map(|merge| (format!("{pull}/merge"), merge)));
            let base = revision.qualify(self.pull_request("base/ref")).unwrap_or_default();
            refs.extend(revision.pushed(&base).map(|tip| (base.clone(), tip.commit.clone())));
            refs.extend((branch != base).then(|| (branch, head.clone())));
        }
        refs.push((self.git_ref.clone(), sha.clone()));
        refs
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

/// What the refs of the payload's pull request start with.
fn pull_refs(payload: &Json) -> String {
    format!("refs/pull/{}", payload["pull_request"]["number"].as_f64().unwrap_or(1.0))
}

/// A tag names one commit for good, so a run of another commit cannot go by its name.
fn moved_tag(git_ref: &str, revision: &Revision) -> Option<Refusal> {
    let tag = git_ref.strip_prefix("refs/tags/")?;
    let tagged = &revision.refs.get(git_ref).filter(|tagged| tagged.commit != revision.head)?.commit;
    let message = if *tagged == revision.sha {
        format!("the tag {tag} does not have your uncommitted edits")
    } else {
        format!("the tag {tag} is at {tagged:.10}, and the commit to build is {:.10}", revision.sha)
    };
    Some(Refusal {
        message,
        hint: Some(format!("build the tag with --rev {tag}, or name a new tag with --ref")),
    })
}

/// The fields of this event's payload that a repository alone can give.
fn details(event: &str, git_ref: &str, repo: &Json, commits: &Commits, tested: &Tested) -> Result<Json> {
    let revision = commits.revision;
    let short_ref = crate::github::short_ref(git_ref);
    Ok(match event {
        "push" => {
            let push = commits.push(git_ref)?;
            let commit = |id: &str, message: &str| json!({"id": id, "message": message});
            let pushed: Vec<Json> = push.commits.iter().map(|(id, message)| commit(id, message)).collect();
            json!({
                "ref": git_ref, "before": push.before.as_deref().unwrap_or(NO_COMMIT), "after": revision.head,
                "created": push.before.is_none(), "deleted": false, "commits": pushed,
                "head_commit": commit(&revision.head, revision.head_message.as_ref().unwrap_or(&revision.message)),
            })
        }
        "workflow_dispatch" => json!({"ref": git_ref}),
        "release" => json!({"release": {"tag_name": short_ref, "draft": false, "prerelease": false}}),
        _ if event.starts_with("pull_request") => json!({"number": 1, "pull_request": {
            "number": 1, "draft": false, "title": revision.message.lines().next(), "labels": [],
            "requested_reviewers": [], "merge_commit_sha": tested.merge,
            "head": {"ref": short_ref, "sha": tested.head, "repo": repo},
            "base": {"ref": revision.default_branch, "sha": tested.base.as_ref().unwrap_or(&tested.head), "repo": repo},
        }}),
        _ => json!({}),
    })
}

fn merge(base: &mut Json, over: Json) {
    match (base, over) {
        (Json::Object(base), Json::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Json::Null), value));
        }
        (base, over) => *base = over,
    }
}
