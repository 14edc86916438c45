//! The documents that `--json` prints. Scripts depend on these fields, so they are only ever added to.

use repro_core::CellResult;
use repro_model::{RunRecord, StepRecord};
use repro_plan::{Plan, PlannedCell};
use serde_json::{Value, json};

pub fn cell(plan: &Plan, planned: &PlannedCell) -> Value {
    let cell = &planned.cell;
    let reason = plan.why_left_out(planned);
    let matrix = Some(json!(cell.matrix)).filter(Value::is_object).unwrap_or(json!({}));
    json!({
        "id": cell.id, "workflow": planned.file().path, "job": cell.job, "name": cell.name, "matrix": matrix,
        "runs_on": cell.runs_on, "runnable": reason.is_none(), "reason": reason,
    })
}

pub fn result(result: &CellResult) -> Value {
    let unstarted = || {
        json!({
            "id": result.cell.id, "name": result.cell.name, "run": null, "result": result.result, "rootfs": null,
            "outputs": {}, "steps": [], "reason": result.reason, "clean": false,
        })
    };
    result.record.as_ref().map_or_else(unstarted, run)
}

pub fn run(record: &RunRecord) -> Value {
    json!({
        "id": record.cell, "name": record.name, "run": record.id, "result": record.result, "rootfs": record.rootfs,
        "outputs": record.outputs, "steps": record.steps.iter().map(step).collect::<Value>(), "reason": record.error,
        "workflow": record.workflow, "job": record.job, "event": record.event, "ref": record.git_ref,
        "sha": record.sha, "base": record.base, "layers": record.layers, "started": record.started, "duration_ms": record.duration_ms,
        "replayable": record.is_replayable, "repeats": record.repeats,
        "clean": record.is_clean(), "deviations": record.deviations,
        "seed": record.conditions.seed, "load": record.conditions.load, "clock": record.conditions.clock,
        "compiler_cache": record.compiler_cache,
    })
}

fn step(step: &StepRecord) -> Value {
    json!({
        "id": step.id, "name": step.name, "outcome": step.outcome, "conclusion": step.conclusion,
        "exit_code": step.exit_code, "duration_ms": step.duration_ms, "cached": step.saved_ms.is_some(),
        "saved_ms": step.saved_ms, "reason": step.reason,
        "annotations": step.annotations, "summary": step.summary, "tests": step.tests,
    })
}
