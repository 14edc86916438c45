//! `repro replay`, `resume` and `diff`, and what `shell` shares with them.

use repro_core::{CellResult, Host, Reporter, Result};
use repro_envs::{Pins, Policy};
use repro_model::Difference;
use repro_runner::{ClockStart, Recorded, Verdict};
use serde_json::json;

use crate::args::{Clock, Devices, Global, Grants, Resume, Secrets};
use crate::conclusion::{conclude, suggest};
use crate::failure::{Exit, SUCCESS};
use crate::progress::Live;
use crate::ui::differences::{lines, title};
use crate::ui::{self, BOLD, GREEN, Out, YELLOW, paint, plain};
use crate::{history, json, settings, setup, signals};

/// How many differences of one kind `diff` prints. Its JSON has them all.
const LISTED: usize = 40;

/// What the user grants to a run that is repeated. Its record grants nothing.
pub struct Granted<'a> {
    pub secrets: &'a Secrets,
    pub grants: &'a Grants,
    pub offline: bool,
    /// Lets a run that came in a bundle use the network. Such a run is otherwise offline.
    pub online: bool,
}

pub fn with_recorded<T>(
    global: &Global,
    name: &str,
    granted: Granted,
    reporter: &dyn Reporter,
    work: impl FnOnce(Host, &Recorded) -> Result<T>,
) -> Result<T> {
    let store = &settings::store()?;
    let interrupt = signals::watch()?;
    let lease = store.lease()?;
    let recorded = history::load(global, &lease, name)?;
    let offline = granted.offline || recorded.record.is_foreign && !granted.online;
    let as_of = recorded.inputs.environment.as_of;
    let pins = Pins::detached(None, Policy { offline, as_of, ..Policy::default() })?;
    let options = &setup::basic_options(granted.secrets, granted.grants, pins)?;
    work(options.host(store, reporter, interrupt), &recorded)
}

pub fn replay(global: &Global, name: &str, secrets: &Secrets, devices: &Devices, clock: Clock) -> Exit {
    let grants = &Grants { devices: devices.clone(), ..Grants::default() };
    let out = Out::human(global.json);
    let granted = Granted { secrets, grants, offline: true, online: false };
    let (result, of, verdict) =
        with_recorded(global, name, granted, &Live::new(Some(out)), |host, recorded| {
            let result = recorded.with_clock(clock.start, false).replay(host)?;
            let verdict = result.record.as_ref().map(|replay| recorded.verdict_on(replay, &host));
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
        if clock.start != Some(ClockStart::AsInRun) {
            ui::hint(&format!("`repro replay {of} --clock run` starts the clock at the run's own time"));
        }
        ui::hint(&format!("`repro flake {of}` tries it with many seeds, and keeps the runs that fail"));
    }
    let replay = json!({"of": of, "matched": matched, "steps": steps, "artifacts": artifacts, "host": host});
    finish(global, result, &grants.resume_options(global, secrets), Some(replay))
}

pub fn resume(global: &Global, arguments: &Resume) -> Exit {
    let Resume { run, from, offline, online, grants, secrets } = arguments;
    let granted = Granted { secrets, grants, offline: *offline, online: *online };
    let project = setup::project()?;
    history::check_offline(global, run, *offline)?;
    let result =
        with_recorded(global, run, granted, &Live::new(Some(Out::human(global.json))), |host, recorded| {
            let record = &recorded.record;
            // A project without an origin is identified by its path, which differs between machines.
            let is_own = record.project == project.id
                || record.project.starts_with('/') && project.root.join(&record.workflow).exists();
            recorded.with_failure(host)?.resume(host, from.as_deref(), is_own.then_some(&project))
        })?;
    finish(global, result, &grants.resume_options(global, secrets), None)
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
    if let Some(replay) = replay {
        document["replay"] = replay;
    }
    conclude(global, &results, &document)
}

pub fn diff(global: &Global, before: &str, after: &str) -> Exit {
    let store = settings::store()?;
    let lease = store.lease()?;
    let before = history::read(global, &lease, before)?;
    let after = history::read(global, &lease, after)?;
    let differences = after.differences_from(&before, &store)?;
    let section =
        |kind: &[Difference]| format!("{}\n{}", paint(BOLD, title(kind[0].kind)), lines(kind, LISTED));
    let mut sections: Vec<String> =
        differences.chunk_by(|left, right| left.kind == right.kind).map(section).collect();
    if sections.is_empty() {
        sections.push("The records of these runs do not differ".into());
    }
    let document = json!({"before": before.record.id, "after": after.record.id, "differences": differences});
    ui::answer(global.json, &document, &sections.join("\n\n"));
    Ok(SUCCESS)
}
