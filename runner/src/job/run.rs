//! A job from outside: its record, its environment and recorder, and its restarts.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use repro_cache::Lease;
use repro_model::{Outcome, RunId, RunRecord};
use repro_workflow::Diagnostic;

use super::action_files::Actions;
use super::{Job, Parts, Purpose, Request, machine, network, step, step_pins};
use crate::actions::Served;
use crate::containers::{ImageSource, Shelf};
use crate::pinning::{StepPinning, StepWitness};
use crate::{CellResult, Error, Event, Result};

pub fn run(request: &Request) -> Result<CellResult> {
    let (runner, clock) = (request.runner, Instant::now());
    let tolerated = request.body()?.continue_on_error.as_ref().map(|flag| flag.flag(&request.context));
    let tolerated = tolerated.transpose().map_err(|fault| request.error(fault))?.unwrap_or(false);
    // A run that cannot begin would become `last`, in the place of one that is to be repeated.
    request.gpus()?;
    let lease = runner.store.lease()?;
    let (id, build) = (lease.begin_run()?, &request.cell.workflow.build);
    let mut counted = Ok(0);
    build.get_or_init(|| {
        counted =
            if request.repeat.is_none() { runner.store.count_build(&runner.plan.project.id) } else { Ok(0) };
        (id.clone(), *counted.as_ref().unwrap_or(&0))
    });
    counted?;
    let mut record = new_record(request, id);
    runner.report(Event::CellStarted(&record));

    let ended = announce_gaps(request)
        .and_then(|()| with_job(request, &lease, &mut record, Purpose::Run, |job| job.run_steps()));
    let result = match &ended {
        Ok(result) => *result,
        Err(Error::Interrupted) => Outcome::Cancelled,
        Err(error) => {
            record.error = Some(request.masker()?.mask(&error.to_string()));
            Outcome::Failure
        }
    };
    (record.result, record.duration_ms) = (Some(result), clock.elapsed().as_millis() as u64);
    record.deviations.get_or_insert_with(|| request.deviations());
    let saved = lease.save_run(&record);
    match ended {
        Ok(_) | Err(Error::Interrupted) => saved?,
        Err(error) => return Err(error),
    }
    let failed_step =
        record.first_failure().and_then(|position| request.handle(position, &record.steps[position]));
    Ok(CellResult {
        cell: request.cell.cell.clone(),
        result,
        tolerated,
        record: Some(record),
        reason: None,
        failed_step,
        fault: None,
    })
}

pub(super) fn new_record(request: &Request, id: RunId) -> RunRecord {
    let (cell, workflow) = (&request.cell.cell, &request.cell.workflow);
    RunRecord {
        // The format also says which rules the run followed, and a repeat follows those of its original.
        format: request.repeat.map_or(RunRecord::FORMAT, |repeat| repeat.of.record.format),
        build: workflow.build.get().map_or(&id, |(first, _)| first).clone(),
        id,
        project: request.runner.plan.project.id.clone(),
        workflow: workflow.file.path.clone(),
        job: cell.job.clone(),
        cell: cell.id.to_string(),
        name: cell.name.clone(),
        matrix: serde_json::to_value(&cell.matrix).unwrap_or_default(),
        event: workflow.trigger.name.clone(),
        git_ref: workflow.trigger.git_ref.clone(),
        sha: request.source.revision.sha.clone(),
        started: Timestamp::now(),
        duration_ms: 0,
        result: None,
        error: None,
        base: request.start(),
        layers: Vec::new(),
        rootfs: None,
        outputs: Default::default(),
        artifacts: Default::default(),
        steps: Vec::new(),
        trees: Vec::new(),
        is_replayable: false,
        repeats: request.repeat.map(|repeat| repeat.relation()),
        imported: None,
        is_foreign: request.repeat.is_some_and(|repeat| repeat.of.record.is_foreign),
        deviations: None,
    }
}

/// Starts the cell, lets `work` run its steps, and keeps what came of that. If pins may have kept a step from
/// installing what it asks for, all that begins again with others.
pub(super) fn with_job<T>(
    request: &Request,
    lease: &Lease,
    record: &mut RunRecord,
    purpose: Purpose,
    mut work: impl FnMut(&mut Job) -> Result<T>,
) -> Result<T> {
    let gpus = if matches!(purpose, Purpose::Pin | Purpose::Export) { None } else { request.gpus()? };
    let blank = record.clone();
    let mut cell_pinning = StepPinning::new(step_pins::first_pins(request, purpose));
    if request.repeat.is_none() {
        lease.read_as(&record.project, &record.cell, request.cache_scopes());
    }
    loop {
        let (actions, spec) = Actions::fetch_ahead(request, lease);
        let mut images = Shelf::new(request);
        let mut environment = machine::environment(request, lease, &spec, &mut images)?;
        let standby = repro_sandbox::Standby::launch()?;
        let pins = cell_pinning.pins();
        let witness = Arc::new(StepWitness::default());
        let (recorder, fittings) =
            network::prepare(request, lease, &mut environment, purpose, &cell_pinning, &witness)?;
        let attempt = || {
            record.deviations = (purpose == Purpose::Run).then(|| request.deviations());
            let pinning = step_pins::Pinning::new(&mut cell_pinning, witness);
            let parts =
                Parts { environment, fittings, standby, images, actions, pins, pinning, gpus: gpus.clone() };
            let mut job = Job::start(request, lease, record, purpose, parts, recorder.as_ref())?;
            let ended = job.enter().and_then(|()| work(&mut job));
            Result::<_>::Ok((ended, job.judge_artifacts().and(job.into_kept())))
        };
        let (ended, kept) = match &recorder {
            Some(recorder) => recorder.serve_during(attempt),
            None => attempt(),
        }?;
        let kept = kept.and_then(|kept| {
            kept.finish(request, lease, record, recorder.as_ref(), ended.is_ok().then_some(&cell_pinning))
        });
        match ended {
            Err(Error::Unfit(cause)) => {
                request.runner.report(Event::Note(&cause));
                *record = blank.clone();
                (purpose == Purpose::Run).then(|| lease.clear_run(&record.id)).transpose()?;
            }
            ended => return ended.and_then(|ended| kept.map(|()| ended)),
        }
    }
}

/// Says before the first step what will not be as on GitHub.
fn announce_gaps(request: &Request) -> Result<()> {
    let (runner, body) = (request.runner, request.body()?);
    let (labels, base) = (&request.cell.cell.runs_on, request.base());
    if let Some((container, written)) = request.container.as_ref().zip(body.container.as_ref()) {
        if let Some(source) = ImageSource::stand_in(&runner.plan.config.images, &container.image) {
            runner.report(Event::Note(&format!(
                "{source} stands in for {}, as repro.toml says",
                container.image
            )));
        }
        for option in &container.ignored {
            let span =
                written.get(if option == "ports" { "ports" } else { "options" }).unwrap_or(written).span;
            let warning = Diagnostic::warning(span, format!("`{option}` is not supported, and is ignored"));
            runner
                .report(Event::Diagnostic(request.cell.file(), &super::masked(warning, &request.masker()?)));
        }
    } else if request.declared.spec.base.is_none() && request.start() == base.to_string() {
        let ubuntu = repro_envs::Base::for_labels(labels).as_ubuntu();
        let note = format!(
            "{base} stands in for {}. For Ubuntu itself, put `base = \"{ubuntu}\"` under [[env]] in repro.toml",
            labels.join(", ")
        );
        runner.report(Event::Note(&note));
    }
    for warning in request.refused_by_github()? {
        runner.report(Event::Diagnostic(request.cell.file(), &warning));
    }
    step_pins::announce(request);
    if runner.options.network.is_hosts {
        if runner.options.pins.policy.as_of.is_some() && request.repeat.is_none() {
            let cause = "on the host's network, nothing hides later releases from steps";
            return Err(repro_envs::Error::Undated(cause.into()).into());
        }
        runner.report(Event::Note(
            "on the host's network, steps are not pinned, and the run cannot be replayed",
        ));
    }
    for step in body.steps.iter().filter(|step| request.why_skipped(step).is_none()) {
        if let Some(Served::NeedsDocker) = request.served(step) {
            let gap = step::needs_docker(step);
            let hint = format!(
                "the step fails if it is reached: leave it out with --skip {}",
                request.quoted_name(step)
            );
            let warning = Diagnostic::warning(gap.span, gap.message).hint(hint);
            runner.report(Event::Diagnostic(request.cell.file(), &warning));
        }
    }
    let in_workflow = request.cell.workflow.model().env.iter().flat_map(|env| env.properties_of("secrets"));
    let named = in_workflow.chain(body.secrets.iter().cloned()).map(|name| name.value.to_uppercase());
    let missing: indexmap::IndexSet<String> = named
        .filter(|name| {
            request.secrets().get(name).is_none_or(str::is_empty)
                && runner.options.secrets.get(name).is_none()
        })
        .collect();
    for name in missing {
        runner.report(Event::Warning(&format!("the secret {name} is empty: pass --secret {name} to set it")));
    }
    Ok(())
}
