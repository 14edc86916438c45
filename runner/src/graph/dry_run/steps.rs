//! Goes through a cell's steps, and into their actions.

use repro_envs::image::ImageName;
use repro_workflow::expr::Context;
use repro_workflow::{ActionRef, Runs, Step, StepBody, Value};

use super::{Planner, StepForecast, Would, how_fetched, is_unknown, verdict};
use crate::actions::{Definition, MAX_DEPTH, Place, Served, SkippedUse, served};
use crate::containers::{describe, parse_name};
use crate::job::{Inputs, Request, display_name};
use crate::{Error, Result};

pub(super) struct Walk<'w, 'a> {
    pub planner: &'w mut Planner<'a>,
    pub request: &'w Request<'w>,
    pub is_live: bool,
    pub unsupported: Vec<String>,
    pub within: Vec<Place>,
    /// The tags of the images that the steps so far would build.
    pub built: Vec<ImageName>,
}

impl Walk<'_, '_> {
    pub fn steps(&mut self, steps: &[Step], context: &Context) -> Vec<StepForecast> {
        let forecast = |step: &Step| {
            let workflow = &self.request.cell.workflow;
            let is_given = |path: &[&str]| {
                path[0] == "inputs"
                    && path.get(1).is_none_or(|name| {
                        *context.values.get("inputs").map_or(&Value::Null, |all| all.get(name)) == Value::Null
                    })
            };
            let unknown = |path: &[&str]| {
                is_unknown(workflow, context, path) || !self.within.is_empty() && is_given(path)
            };
            let why_skipped =
                self.request.why_skipped(step).filter(|_| self.objection(step, context).is_none());
            let (would, reason) =
                match (verdict(step.condition.forecast(context, &unknown)), why_skipped.clone()) {
                    (own @ (Would::Skip, _), _) | (own, None) => own,
                    (_, why) => (Would::Skip, why),
                };
            let inner = match &step.body {
                StepBody::Uses { action, .. } if would < Would::Skip || reason == why_skipped => {
                    self.action(step, &action.value, context, would)
                }
                _ => Vec::new(),
            };
            let name = if step.name.as_ref().is_some_and(|name| name.reads("steps")) {
                step.written_name.clone()
            } else {
                display_name(step, context)
            };
            StepForecast { id: step.id.clone(), name, would, reason, steps: inner }
        };
        steps.iter().map(forecast).collect()
    }

    /// Why a step whose action is usually skipped would fail, as far as its inputs tell.
    fn objection(&self, step: &Step, context: &Context) -> Option<String> {
        let is_in_doubt = self.request.is_skipped_by_default(step);
        SkippedUse::new(step, self.request.cell.file(), context).filter(|_| is_in_doubt)?.objection()
    }

    fn action(
        &mut self,
        step: &Step,
        action: &ActionRef,
        context: &Context,
        would: Would,
    ) -> Vec<StepForecast> {
        let (runner, mut inner) = (self.planner.runner, Vec::new());
        let how = match served(action, &runner.plan.config.actions) {
            Served::Skipped(_) if let Some(why) = self.objection(step, context) => {
                Err(format!("fails: {why}"))
            }
            Served::Skipped(why) => Ok(why),
            _ if would == Would::Skip => return inner,
            Served::BuiltIn(built_in) => {
                let with = if let StepBody::Uses { with, .. } = &step.body { with.as_ref() } else { None };
                let inputs = Inputs::new(with.and_then(|with| with.pairs(context).ok()).unwrap_or_default());
                built_in.images(&inputs, self.request).map(|[needed, built]| {
                    needed.iter().for_each(|name| self.note_image(name));
                    self.built.extend(built);
                    "built in".into()
                })
            }
            Served::NeedsDocker => Err("needs a Docker daemon".into()),
            Served::Image(name) => self.note_written_image(&name).map(|()| "run in its image".into()),
            Served::Files(place) => self.look_into(step, place, context, &mut inner),
        };
        let problem = how
            .as_ref()
            .err()
            .map(|why| format!("{action} {why}"))
            .filter(|problem| !self.unsupported.contains(problem));
        self.unsupported.extend(problem);
        let how = how.unwrap_or_else(|why| format!("not supported: it {why}"));
        self.planner.found.actions.extend(self.is_live.then(|| (action.to_string(), how)));
        inner
    }

    fn note_image(&mut self, name: &ImageName) {
        let how = if self.built.contains(name) {
            "built by an earlier step".into()
        } else {
            describe(self.planner.runner, name)
        };
        self.planner.found.images.extend(self.is_live.then(|| (name.to_string(), how)));
    }

    fn note_written_image(&mut self, name: &str) -> Result<(), String> {
        parse_name(name).map(|name| self.note_image(&name)).map_err(|fault| format!("cannot run: {fault}"))
    }

    fn look_into(
        &mut self,
        step: &Step,
        place: Place,
        context: &Context,
        inner: &mut Vec<StepForecast>,
    ) -> Result<String, String> {
        let runner = self.planner.runner;
        let (whence, is_within_remote) = match &place {
            Place::Remote { repository, git_ref, .. } => (how_fetched(runner, repository, git_ref), false),
            Place::Replaced(folder) => (format!("replaced by {folder}"), false),
            _ => (
                "local".into(),
                self.within.iter().any(|outer| matches!(outer, Place::Remote { .. }))
                    || self.request.cell.workflow.home().is_some(),
            ),
        };
        if self.within.contains(&place) || self.within.len() >= MAX_DEPTH {
            return Err("uses itself".into());
        }
        let peeked = if is_within_remote { Ok(None) } else { Definition::peek(runner, &place) };
        let invalid = |fault: Error| match fault {
            Error::Workflow(file, fault) => format!("is invalid at {}: {fault}", file.place(fault.span)),
            other => format!("cannot be read: {other}"),
        };
        let Some(definition) = peeked.map_err(invalid)? else {
            return Ok(if matches!(place, Place::Remote { .. }) {
                whence
            } else {
                format!("{whence}, and read when its step is reached")
            });
        };
        let token = repro_workflow::Spanned { value: "GITHUB_TOKEN".into(), span: step.span };
        self.planner.note_secrets((self.is_live && definition.takes_token()).then_some(token).into_iter());
        let kind = match &definition.action.runs {
            Runs::Docker(action) => {
                action
                    .image
                    .strip_prefix("docker://")
                    .map(|name| self.note_written_image(name))
                    .transpose()?;
                "Docker".into()
            }
            Runs::Node { version, .. } => format!("JavaScript on Node {version}"),
            Runs::Composite { .. } => "composite".into(),
        };
        let StepBody::Uses { with, .. } = &step.body else { return Ok(kind) };
        let (_, known) = definition.foresee(with.as_ref(), context);
        self.within.push(place);
        *inner = self.steps(definition.steps(), &context.with("inputs", known));
        self.within.pop();
        Ok(format!("{kind}, {whence}"))
    }
}
