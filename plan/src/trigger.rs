//! The event that a run stands for: its name, ref, payload and inputs.

use std::sync::Arc;

use repro_core::{Error, Result};
use repro_git::{EventRefs, Refusal, Revision, Tested, short_ref};
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Input, InputKind, Object, Value, Workflow, nearest};
use serde_json::{Value as Json, json};

use crate::commits::{Commits, PULL_REQUEST_TARGET, tests_merge};
use crate::event::{EventOptions, merge};

/// The user that every event comes from.
pub const ACTOR: &str = "repro";
/// The `before` of a push that makes its ref.
pub const NO_COMMIT: &str = "0000000000000000000000000000000000000000";

pub struct Trigger {
    pub name: String,
    /// The event's ref in full, such as `refs/heads/main`.
    pub git_ref: String,
    pub payload: Json,
    pub inputs: Object,
    /// What is wrong with the inputs. It matters only if this workflow is to run.
    pub input_fault: Option<Diagnostic>,
    /// The event really happened on GitHub, so for a pull request the working tree is its merge, and not its head.
    pub is_real: bool,
    pub tested: Arc<Tested>,
    /// Why the event cannot happen. It matters only if this workflow is to run.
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
        let mut payload = json!({"repository": repo, "sender": {"login": ACTOR}});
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
        // A real push names the commit that the runner checked out. With edits, it must name their commit instead.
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

    /// Returns a field of the pull request's head, such as `sha`. It is empty unless the working tree is that head.
    pub fn own_head(&self, field: &str) -> &str {
        if self.is_real { "" } else { self.pull_request(&format!("head/{field}")) }
    }

    /// What the event does to the repository on the server.
    pub fn refs(&self, revision: &Revision) -> EventRefs {
        EventRefs {
            git_ref: self.git_ref.clone(),
            tested: self.tested.clone(),
            is_real: self.is_real,
            pushed: self.own_refs(revision),
            head_sha: self.own_head("sha").into(),
            head_ref: self.own_head("ref").into(),
        }
    }

    /// The refs that the event itself puts on the server, with their commits. Later ones win.
    fn own_refs(&self, revision: &Revision) -> Vec<(String, String)> {
        let Tested { sha, head, merge, .. } = &*self.tested;
        let mut refs = Vec::new();
        if let Ok(branch) = revision.qualify(self.own_head("ref")) {
            let pull = pull_refs(&self.payload);
            refs.push((format!("{pull}/head"), head.clone()));
            if let Some(merge) = merge {
                refs.push((format!("{pull}/merge"), merge.clone()));
            }
            let base = revision.qualify(self.pull_request("base/ref")).unwrap_or_default();
            if let Some(tip) = revision.pushed(&base) {
                refs.push((base.clone(), tip.commit.clone()));
            }
            if branch != base {
                refs.push((branch, head.clone()));
            }
        }
        refs.push((self.git_ref.clone(), sha.clone()));
        refs
    }

    /// Returns a text field of the pull request, such as `head/ref`. It is empty for other events.
    pub fn pull_request(&self, field: &str) -> &str {
        self.payload.pointer(&format!("/pull_request/{field}")).and_then(Json::as_str).unwrap_or_default()
    }
}

/// Converts text to the input's type. On failure, returns a description of what was expected.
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

/// Returns `refs/pull/N` for the payload's pull request.
fn pull_refs(payload: &Json) -> String {
    format!("refs/pull/{}", payload["pull_request"]["number"].as_f64().unwrap_or(1.0))
}

/// Refuses to build a commit under the name of a tag that points at another.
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

/// Returns the fields of this event's payload that can be worked out from the repository alone.
fn details(event: &str, git_ref: &str, repo: &Json, commits: &Commits, tested: &Tested) -> Result<Json> {
    let revision = commits.revision;
    let short_ref = short_ref(git_ref);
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
