//! `repro replay`, `resume`, `diff` and `bundle`, and what `shell` and `build` need of records.

use repro_cache::{Examiner, Lease, RunQuery, Store, is_bundle, size};
use repro_envs::{Pins, Policy};
use repro_model::{Aspect, Difference, Outcome, RunRecord};
use repro_runner::{CellResult, Error, Recorded, Reporter, Result, Runner, Verdict};
use serde_json::json;

use super::build::{conclude, suggest};
use crate::args::{Bundle, Devices, Global, Grants, Resume, Secrets};
use crate::failure::{Exit, SUCCESS};
use crate::output_file::would_lose;
use crate::ui::{self, BOLD, GREEN, Gauge, Live, Out, YELLOW, paint, plain};
use crate::{json, settings, signals};

/// How many differences a failed build prints.
const BRIEF: usize = 6;
/// How many of one kind `diff` prints. JSON has all.
const LISTED: usize = 40;

pub fn load(global: &Global, lease: &Lease, name: &str) -> Result<Recorded> {
    Recorded::load(lease, super::runs::find(global, lease.store(), name)?)
}

/// What the user grants to a run that is repeated. Its record grants nothing.
pub struct Granted<'a> {
    pub secrets: &'a Secrets,
    pub grants: &'a Grants,
    pub offline: bool,
    /// For a run that came in a bundle, which is otherwise offline.
    pub online: bool,
}

pub fn with_runner<T>(
    global: &Global,
    name: &str,
    granted: Granted,
    reporter: &dyn Reporter,
    work: impl FnOnce(&Runner, &Recorded) -> Result<T>,
) -> Result<T> {
    let (store, interrupt) = (&settings::store()?, signals::watch()?);
    let lease = store.lease()?;
    let recorded = load(global, &lease, name)?;
    let offline = granted.offline || recorded.record.is_foreign && !granted.online;
    let as_of = recorded.inputs.environment.as_of;
    let pins = Pins::detached(None, Policy { offline, as_of, ..Policy::default() })?;
    let options = &super::basic_options(granted.secrets, granted.grants, pins)?;
    work(&Runner { plan: &recorded.plan()?, store, options, reporter, interrupt }, &recorded)
}

pub fn replay(global: &Global, name: &str, secrets: &Secrets, devices: &Devices) -> Exit {
    let grants = &Grants { devices: devices.clone(), ..Grants::default() };
    let (out, granted) = (Out::human(global.json), Granted { secrets, grants, offline: true, online: false });
    let (result, of, verdict) =
        with_runner(global, name, granted, &Live::new(Some(out)), |runner, recorded| {
            let result = runner.replay(recorded)?;
            let verdict =
                result.record.as_ref().map(|replay| recorded.verdict_on(replay, devices.gpus.as_ref()));
            Ok((result, recorded.record.id.clone(), verdict))
        })?;
    let Verdict { steps, artifacts, host } = verdict.unwrap_or_default();
    let matched = steps.is_empty() && artifacts.is_empty();
    let heading = match (steps.is_empty(), artifacts.is_empty()) {
        (true, true) => paint(GREEN, &format!("The outcome matched run {of}")),
        (true, false) => paint(YELLOW, &format!("The outcome matched run {of}, but artifact digests differ")),
        (false, _) => paint(YELLOW, &format!("The outcome differs from run {of}")),
    };
    let lines = steps
        .iter()
        .cloned()
        .chain(artifacts.iter().map(|name| format!("artifact `{name}`: another digest")));
    let lines = lines.chain(host.iter().map(|difference| format!("host: {difference}")));
    out.line(format!("\n{heading}{}", plain(&lines.map(|line| format!("\n  {line}")).collect::<String>())));
    if !matched {
        ui::hint("a replay cannot hold still the time, randomness, the order of threads, or the hardware");
    }
    let replay = json!({"of": of, "matched": matched, "steps": steps, "artifacts": artifacts, "host": host});
    finish(global, result, &grants.options_to_go_on(global, secrets), Some(replay))
}

pub fn resume(global: &Global, arguments: &Resume) -> Exit {
    let Resume { run, from, offline, online, grants, secrets } = arguments;
    let (granted, project) =
        (Granted { secrets, grants, offline: *offline, online: *online }, super::project()?);
    let result =
        with_runner(global, run, granted, &Live::new(Some(Out::human(global.json))), |runner, recorded| {
            let record = &recorded.record;
            // A project without an origin goes by its path, which is another on another machine.
            let is_own = record.project == project.id
                || record.project.starts_with('/') && project.root.join(&record.workflow).exists();
            runner.resume(recorded, from.as_deref(), is_own.then_some(&project))
        })?;
    finish(global, result, &grants.options_to_go_on(global, secrets), None)
}

fn finish(
    global: &Global,
    result: CellResult,
    options: &[String],
    replay: Option<serde_json::Value>,
) -> Exit {
    let results = [result];
    suggest(Out::human(global.json), &results, options, |_| None);
    let mut document = json!({"cells": [json::result(&results[0])]});
    replay.into_iter().for_each(|replay| document["replay"] = replay);
    conclude(global, &results, &document)
}

pub fn bundle(global: &Global, Bundle { run, output, force, consent }: &Bundle) -> Exit {
    let store = settings::store()?;
    let lease = store.lease()?;
    let recorded = load(global, &lease, run)?;
    super::share::check_may_leave(&recorded, *consent)?;
    if output.exists() && !output.is_file() {
        return Err(Error::input(format!(
            "{} is no regular file, and cannot take a bundle",
            output.display()
        ))
        .into());
    }
    if !force && would_lose(output, is_bundle)? {
        let message = format!("{} is there already, and is no bundle", output.display());
        return Err(Error::with_hint(message, "choose another name, or pass --force").into());
    }
    let Recorded { record, inputs } = recorded;
    let bytes = lease.write_bundle(&record, output, &Gauge::new("Bundling")?)?;
    if !inputs.secrets.is_empty() {
        ui::warning("this run had secrets. Their usual encodings are left out, but no scan finds every one");
    }
    if !record.is_replayable {
        ui::warning("this run cannot be replayed");
    }
    let document = json!({"run": record.id, "path": output.to_string_lossy(), "bytes": bytes, "left_out": inputs.left_out});
    ui::answer(
        global.json,
        &document,
        &plain(&format!("Run {} is in {} ({})", record.id, output.display(), size(bytes))),
    );
    Ok(SUCCESS)
}

pub fn diff(global: &Global, before: &str, after: &str) -> Exit {
    let store = settings::store()?;
    let lease = store.lease()?;
    let (before, after) = (load(global, &lease, before)?, load(global, &lease, after)?);
    let differences = after.differences_from(&before, &store)?;
    let section =
        |kind: &[Difference]| format!("{}\n{}", paint(BOLD, title(kind[0].kind)), lines(kind, LISTED));
    let mut sections: Vec<String> =
        differences.chunk_by(|left, right| left.kind == right.kind).map(section).collect();
    sections.extend(sections.is_empty().then(|| "The records of these runs do not differ".into()));
    let document = json!({"before": before.record.id, "after": after.record.id, "differences": differences});
    ui::answer(global.json, &document, &sections.join("\n\n"));
    Ok(SUCCESS)
}

fn title(kind: Aspect) -> &'static str {
    match kind {
        Aspect::Package => "Packages",
        Aspect::Download => "Downloads",
        Aspect::Source => "Sources",
        Aspect::Variable => "Variables",
        Aspect::Cache => "Caches and artifacts taken in",
        Aspect::Host => "Host",
        Aspect::Response => "Other responses",
        Aspect::Artifact => "Artifacts",
    }
}

fn lines(differences: &[Difference], limit: usize) -> String {
    let lines = repro_model::first_of(limit, differences.iter());
    plain(&lines.iter().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n"))
}

/// Among the store's own clean runs of that cell.
pub fn last_green(store: &Store, red: &RunRecord) -> Option<RunRecord> {
    let runs = store.runs(RunQuery { project: Some(&red.project), id_prefix: "", limit: 1000 }).ok()?;
    let examiner = Examiner::default();
    let is_green = |run: &RunRecord| {
        run.cell == red.cell
            && run.result == Some(Outcome::Success)
            && run.repeats.is_none()
            && !run.is_foreign
            && store.deviations(run, &examiner).is_empty()
    };
    runs.into_iter().find(is_green)
}

/// The short form of `diff`, against the cell's last green run. There is none if that is no longer whole.
pub fn since_green(store: &Store, red: &RunRecord) -> Option<String> {
    let lease = store.lease().ok()?;
    let green = Recorded::load(&lease, last_green(store, red)?).ok()?;
    let differences = Recorded::load(&lease, red.clone()).ok()?.differences_from(&green, store).ok()?;
    let heading =
        paint(BOLD, &format!("Since the last green run (repro diff {} {}):", green.record.id, red.id));
    let body = if differences.is_empty() {
        "  nothing that is recorded has changed".into()
    } else {
        lines(&differences, BRIEF)
    };
    Some(format!("{heading}\n{body}"))
}
