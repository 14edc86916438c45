//! Rewrites a job of the original workflow as a job of its driver.

use repro_workflow::{Job, JobBody, StepsJob};
use serde_json::{Map, Value as Json, json};

use super::native::unless_slim;
use super::steps::{Steps, expression};
use super::{JobMode, Original, TOKEN, path_for};

/// The minutes that a driver adds to a job's timeout, for building the environment and uploading the run.
const EXTRA_MINUTES: f64 = 30.0;

type Keys = Map<String, Json>;

impl Original<'_> {
    /// Returns the driver's version of a job. `keys` is the job as the original has it.
    pub(super) fn job(&self, job: &Job, mut keys: Keys, way: &JobMode, ways: &[(String, JobMode)]) -> Keys {
        match (&job.body, way) {
            (JobBody::Steps(body), JobMode::Sandboxed | JobMode::Mixed) => {
                self.replace_steps(job, body, &mut keys, *way == JobMode::Mixed, ways);
            }
            (_, JobMode::Call(path)) => {
                keys.insert("uses".into(), json!(format!("./{}", path_for(path))));
                if let Json::Object(secrets) = keys.entry("secrets").or_insert(json!({})) {
                    secrets.insert(TOKEN.into(), expression(&format!("secrets.{TOKEN}")));
                }
            }
            _ => {}
        }
        keys
    }

    fn replace_steps(
        &self,
        job: &Job,
        body: &StepsJob,
        keys: &mut Keys,
        is_mixed: bool,
        ways: &[(String, JobMode)],
    ) {
        let is_taken = |id: &String| {
            body.steps.iter().any(|step| step.id.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(id)))
        };
        let id = (0..)
            .map(|count| format!("repro{}", "_".repeat(count)))
            .find(|id| !is_taken(id))
            .unwrap_or_default();
        // The driver drops `container`, so the job's own steps cannot serve as a fallback on another processor. There,
        // `setup` fails instead.
        let mut can_sandbox = match body.container {
            Some(_) => "runner.os == 'Linux'".into(),
            None => format!("runner.os == 'Linux' && runner.arch == '{}'", self.settings.binary.arch),
        };
        can_sandbox.extend(unless_slim(&body.runs_on).map(|condition| format!(" && {condition}")));
        if self.is_left_out(job).is_none() {
            can_sandbox += &format!(" && !({})", self.survey.config.native_expression());
        }
        let written =
            if let Some(Json::Array(steps)) = keys.shift_remove("steps") { steps } else { Vec::new() };
        let mut steps =
            Steps { original: self, job, body, steps: self.steps_in(body), id: &id, ways }.all(&written);
        keys.shift_remove("container");
        if is_mixed {
            let is_guarded = |step: &&mut Json| {
                step.get("if").and_then(Json::as_str).is_some_and(|own| own.contains(&format!("steps.{id}.")))
            };
            for step in steps.iter_mut().filter(|step| !is_guarded(step)) {
                guard(step, &can_sandbox);
            }
            for mut step in written {
                guard(&mut step, &format!("!({can_sandbox})"));
                steps.push(step);
            }
        } else {
            keys.retain(|key, _| !["env", "defaults", "services"].contains(&key.as_str()));
            // repro enforces the job's own timeout. Expressions have no addition, so a computed timeout is dropped.
            match keys.get("timeout-minutes").and_then(Json::as_f64) {
                Some(minutes) => keys["timeout-minutes"] = json!((minutes + EXTRA_MINUTES).ceil() as u64),
                None => {
                    keys.shift_remove("timeout-minutes");
                }
            }
        }
        for (name, value) in keys.get_mut("outputs").and_then(Json::as_object_mut).into_iter().flatten() {
            let own = format!("steps.{id}.outputs.{name}");
            let native =
                body.outputs.as_ref().and_then(|all| all.get(name)?.as_expression()).filter(|_| is_mixed);
            *value = expression(
                &native
                    .map_or(own.clone(), |native| format!("{own} || !({can_sandbox}) && ({native}) || ''")),
            );
        }
        keys.insert("steps".into(), steps.into());
    }
}

/// Adds `condition` to a step's `if`.
fn guard(step: &mut Json, condition: &str) {
    if let Some(Json::Array(members)) = step.get_mut("parallel") {
        for member in members {
            guard(member, condition);
        }
        return;
    }
    if step.get("run").or(step.get("uses")).is_none() {
        return;
    }
    let own = match &step["if"] {
        Json::Null => None,
        Json::String(text) => without_delimiters(text).map(String::from),
        other => Some(other.to_string()),
    };
    step["if"] = expression(&own.map_or(condition.into(), |own| format!("{condition} && ({own})")));
}

/// Strips the `${{ }}` from a condition. Returns `None` if the condition is empty or has text around the expression,
/// since it is then always true.
fn without_delimiters(condition: &str) -> Option<&str> {
    let inner = condition.strip_prefix("${{").and_then(|rest| rest.strip_suffix("}}")).unwrap_or(condition);
    Some(inner.trim()).filter(|inner| !inner.is_empty() && !inner.contains("${{"))
}
