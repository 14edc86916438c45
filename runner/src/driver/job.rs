//! A driver's job.

use repro_workflow::{Job, JobBody, StepsJob};
use serde_json::{Map, Value as Json, json};

use super::steps::{Steps, expression};
use super::{Original, TOKEN, Way, path_for};

/// What a job has beyond its own limit, to build its environment and to hand its run on.
const EXTRA_MINUTES: f64 = 30.0;

type Keys = Map<String, Json>;

impl Original<'_> {
    /// `keys` is the job as it is written.
    pub(super) fn job(&self, job: &Job, mut keys: Keys, way: &Way, ways: &[(String, Way)]) -> Keys {
        match (&job.body, way) {
            (JobBody::Steps(body), Way::Sandboxed | Way::Mixed) => {
                self.replace_steps((job, body), &mut keys, *way == Way::Mixed, ways);
            }
            (_, Way::Call(path)) => {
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
        (job, body): (&Job, &StepsJob),
        keys: &mut Keys,
        is_mixed: bool,
        ways: &[(String, Way)],
    ) {
        let is_taken = |id: &String| {
            body.steps.iter().any(|step| step.id.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(id)))
        };
        let id = (0..)
            .map(|count| format!("repro{}", "_".repeat(count)))
            .find(|id| !is_taken(id))
            .unwrap_or_default();
        // Another processor's cell would lose its container, so there `setup` is left to refuse.
        let mut fits = match body.container {
            Some(_) => "runner.os == 'Linux'".into(),
            None => format!("runner.os == 'Linux' && runner.arch == '{}'", self.settings.binary.arch),
        };
        if self.is_left_out(job).is_none() {
            fits += &format!(" && !({})", self.survey.config.native_expression());
        }
        let written =
            if let Some(Json::Array(steps)) = keys.shift_remove("steps") { steps } else { Vec::new() };
        let mut steps =
            Steps { original: self, job, body, found: self.steps_in(body), id: &id, ways }.all(&written);
        keys.shift_remove("container");
        if is_mixed {
            let is_guarded = |step: &&mut Json| {
                step.get("if").and_then(Json::as_str).is_some_and(|own| own.contains(&format!("steps.{id}.")))
            };
            steps.iter_mut().filter(|step| !is_guarded(step)).for_each(|step| guard(step, &fits));
            steps.extend(written.into_iter().map(|mut step| {
                guard(&mut step, &format!("!({fits})"));
                step
            }));
        } else {
            keys.retain(|key, _| !["env", "defaults", "services"].contains(&key.as_str()));
            // The cell keeps its own time, and expressions cannot add.
            match keys.get("timeout-minutes").and_then(Json::as_f64) {
                Some(minutes) => keys["timeout-minutes"] = json!((minutes + EXTRA_MINUTES).ceil() as u64),
                None => drop(keys.shift_remove("timeout-minutes")),
            }
        }
        for (name, value) in keys.get_mut("outputs").and_then(Json::as_object_mut).into_iter().flatten() {
            let own = format!("steps.{id}.outputs.{name}");
            let native =
                body.outputs.as_ref().and_then(|all| all.get(name)?.as_expression()).filter(|_| is_mixed);
            *value = expression(
                &native.map_or(own.clone(), |native| format!("{own} || !({fits}) && ({native}) || ''")),
            );
        }
        keys.insert("steps".into(), steps.into());
    }
}

/// Lets a step run only where `condition` holds too.
fn guard(step: &mut Json, condition: &str) {
    if let Some(Json::Array(members)) = step.get_mut("parallel") {
        return members.iter_mut().for_each(|member| guard(member, condition));
    }
    if step.get("run").or(step.get("uses")).is_none() {
        return;
    }
    let own = match &step["if"] {
        Json::Null => None,
        Json::String(text) => bare(text).map(String::from),
        other => Some(other.to_string()),
    };
    step["if"] = expression(&own.map_or(condition.into(), |own| format!("{condition} && ({own})")));
}

/// A condition without its `${{ }}`. One with text around that is always true, and so says nothing.
fn bare(condition: &str) -> Option<&str> {
    let inner = condition.strip_prefix("${{").and_then(|rest| rest.strip_suffix("}}")).unwrap_or(condition);
    Some(inner.trim()).filter(|inner| !inner.is_empty() && !inner.contains("${{"))
}
