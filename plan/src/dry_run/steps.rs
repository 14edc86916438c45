//! Goes through a cell's steps, and into their actions.

use repro_builtins::{ActionInputs, ActionLocation, Served, SkippedUse, served};
use repro_containers::parse_name;
use repro_core::{Error, Result};
use repro_envs::image::ImageName;
use repro_workflow::expr::Context;
use repro_workflow::{ActionRef, Runs, Step, StepBody, Value};

use super::{Forecaster, StepForecast, Verdict, Would, how_fetched, how_pulled, is_unknown};
use crate::{JobSpec, MAX_DEPTH, PlannedWorkflow, display_name};

pub(super) struct StepForecaster<'w, 'a> {
    pub forecaster: &'w mut Forecaster<'a>,
    pub spec: &'w JobSpec,
    pub workflow: &'w PlannedWorkflow,
    /// The cell may run, so what its steps need is listed.
    pub is_live: bool,
    pub unsupported: Vec<String>,
    /// The actions that led to the current step.
    pub within: Vec<ActionLocation>,
    /// The tags of the images that the steps so far would build.
    pub built: Vec<ImageName>,
}

impl StepForecaster<'_, '_> {
    pub fn steps(&mut self, steps: &[Step], context: &Context) -> Vec<StepForecast> {
        let forecast = |step: &Step| {
            let workflow = self.workflow;
            let is_open_input = |path: &[&str]| {
                path[0] == "inputs"
                    && path.get(1).is_none_or(|name| {
                        *context.values.get("inputs").map_or(&Value::Null, |all| all.get(name)) == Value::Null
                    })
            };
            let unknown = |path: &[&str]| {
                is_unknown(workflow, context, path) || !self.within.is_empty() && is_open_input(path)
            };
            let why_skipped = self.spec.why_skipped(step).filter(|_| self.objection(step, context).is_none());
            let Verdict { would, reason } =
                match (Verdict::from(step.condition.forecast(context, &unknown)), &why_skipped) {
                    (own, Some(why)) if own.would != Would::Skip => Verdict::new(Would::Skip, why.clone()),
                    (own, _) => own,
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
        let is_in_doubt = self.spec.is_skipped_by_default(step);
        SkippedUse::new(step, &self.spec.file, context).filter(|_| is_in_doubt)?.objection()
    }

    fn action(
        &mut self,
        step: &Step,
        action: &ActionRef,
        context: &Context,
        would: Would,
    ) -> Vec<StepForecast> {
        let planner = self.forecaster.planner;
        let mut inner = Vec::new();
        let how = match served(action, &planner.plan.config.actions) {
            Served::Skipped(_) if let Some(why) = self.objection(step, context) => {
                Err(format!("fails: {why}"))
            }
            Served::Skipped(why) => Ok(why),
            _ if would == Would::Skip => return inner,
            Served::BuiltIn(built_in) => {
                let with = if let StepBody::Uses { with, .. } = &step.body { with.as_ref() } else { None };
                let inputs =
                    ActionInputs::new(with.and_then(|with| with.pairs(context).ok()).unwrap_or_default());
                built_in.images(&inputs, &|path| planner.plan.file(path).ok()).map(|[needed, built]| {
                    for name in &needed {
                        self.note_image(name);
                    }
                    self.built.extend(built);
                    "built in".into()
                })
            }
            Served::NeedsDocker => Err("needs BuildKit or emulation".into()),
            Served::Image(name) => self.note_written_image(&name).map(|()| "run in its image".into()),
            Served::Files(place) => self.look_into(step, place, context, &mut inner),
        };
        if let Err(why) = &how {
            let problem = format!("{action} {why}");
            if !self.unsupported.contains(&problem) {
                self.unsupported.push(problem);
            }
        }
        let how = how.unwrap_or_else(|why| format!("not supported: it {why}"));
        if self.is_live {
            self.forecaster.found.actions.insert(action.to_string(), how);
        }
        inner
    }

    fn note_image(&mut self, name: &ImageName) {
        let how = if self.built.contains(name) {
            "built by an earlier step".into()
        } else {
            how_pulled(self.forecaster.planner, name)
        };
        if self.is_live {
            self.forecaster.found.images.insert(name.to_string(), how);
        }
    }

    fn note_written_image(&mut self, name: &str) -> Result<(), String> {
        self.note_image(&parse_name(name).map_err(|fault| format!("cannot run: {fault}"))?);
        Ok(())
    }

    /// Reads an action, and forecasts its steps into `inner`. Returns how it is served, or why it cannot run.
    fn look_into(
        &mut self,
        step: &Step,
        place: ActionLocation,
        context: &Context,
        inner: &mut Vec<StepForecast>,
    ) -> Result<String, String> {
        let planner = self.forecaster.planner;
        let (whence, is_within_remote) = match &place {
            ActionLocation::Remote { repository, git_ref, .. } => {
                (how_fetched(planner, repository, git_ref), false)
            }
            ActionLocation::Replaced(folder) => (format!("replaced by {folder}"), false),
            _ => (
                "local".into(),
                self.within.iter().any(|outer| matches!(outer, ActionLocation::Remote { .. }))
                    || self.spec.home.is_some(),
            ),
        };
        if self.within.contains(&place) {
            return Err("uses itself".into());
        }
        if self.within.len() >= MAX_DEPTH {
            return Err(format!("lies within {MAX_DEPTH} others, which is the limit"));
        }
        let peeked = if is_within_remote { Ok(None) } else { planner.peek(&place) };
        let invalid = |fault: Error| match fault {
            Error::Workflow(file, fault) => format!("is invalid at {}: {fault}", file.place(fault.span)),
            other => format!("cannot be read: {other}"),
        };
        let Some(definition) = peeked.map_err(invalid)? else {
            return Ok(if matches!(place, ActionLocation::Remote { .. }) {
                whence
            } else {
                format!("{whence}, and read when its step is reached")
            });
        };
        if self.is_live && definition.takes_token() {
            let token = repro_workflow::Spanned { value: "GITHUB_TOKEN".into(), span: step.span };
            self.forecaster.note_secrets(std::iter::once(token));
        }
        let kind = match &definition.action.runs {
            Runs::Docker(action) => {
                if let Some(name) = action.image.strip_prefix("docker://") {
                    self.note_written_image(name)?;
                }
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
