//! `repro lock`

use std::collections::{BTreeMap, BTreeSet};

use repro_core::{Error, Result};
use repro_envs::{Hold, Pins, Policy, Update};
use repro_model::{Lock as LockFile, Package};
use repro_plan::{Plan, PlannedCell};
use repro_runner::bisect::{Held, KeepGreen, KeptGreen, Setting};
use repro_runner::{Locked, Options, Recorded, Runner};
use serde::Serialize;
use serde_json::json;

use crate::args::{Global, Lock};
use crate::failure::{self, Exit, FAILED, SUCCESS};
use crate::progress::{Live, TrialLog};
use crate::ui::{self, Out};
use crate::{history, settings, setup, signals};

/// Past this many changes, added and removed packages are only counted. It also limits a list of cells.
const LISTED: usize = 30;

pub fn run(global: &Global, arguments: &Lock) -> Exit {
    let plan = setup::plan(global, &arguments.situation)?;
    let cells = setup::select(&plan, |plan| choose(plan, &arguments.cells))?;
    let only_checks = arguments.check || arguments.steps.locked;
    if arguments.situation.rev.is_some() && !only_checks {
        return Err(Error::input("the lock of a past commit cannot be changed: --rev needs --check").into());
    }
    if !only_checks && Pins::resolve_merge_conflict(&plan.project.root)? {
        ui::note("both sides of the merge conflict in repro.lock are joined");
    }
    let (update, holds) = read_update(arguments.update.as_deref())?;
    let pins =
        plan.pins(Policy { locked: only_checks, update, holds, ..setup::policy(&arguments.steps) }, false)?;
    let before = pins.lock();
    if let Some(run) = &arguments.from {
        let (cell, inputs) = match super::ci::read_pins(run)? {
            Some(pins) => pins,
            None => {
                let Recorded { record, inputs } = history::read(global, &settings::store()?.lease()?, run)?;
                (record.cell, inputs)
            }
        };
        if !plan.cells.iter().any(|planned| planned.covers(&cell)) {
            return Err(Error::input(format!("run {run} is of {cell}, which this project lacks")).into());
        }
        pins.adopt(&cell, &inputs)?;
        return Ok(report(
            global,
            &before,
            &pins.lock(),
            &Locked { pinned: [cell].into(), faults: Vec::new() },
            None,
        ));
    }
    let options = Options { all: true, ..setup::options(&arguments.steps, pins)? };
    let store = settings::shared_store(global, &plan.project.id, arguments.steps.offline)?;
    let interrupt = signals::watch()?;
    // Only a look at every workflow tells which cells are gone.
    let saw_all = arguments.cells.is_empty() && global.workflows.is_empty() && plan.faults().next().is_none();
    let exists = |id: &str| plan.cells.iter().any(|planned| planned.covers(id));
    let pin = |runner: Runner, cells: &[&PlannedCell]| {
        let locked = runner.lock(cells)?;
        runner.options.pins.tidy(&locked.pinned, saw_all.then_some(&exists))?;
        Ok(locked)
    };
    if arguments.keep_green {
        let log = &TrialLog::new(Out::human(global.json));
        // The update is for the workflow's other events too, so a job's condition must not keep it untested.
        let options =
            &Options { all: false, force: true, jobs: arguments.pace.jobs.unwrap_or(1).into(), ..options };
        let setting = Setting {
            store: &store,
            options,
            interrupt,
            project: &plan.project,
            reporter: log,
            tell: &|news| log.tell(news),
            repeat: arguments.pace.repeat.unwrap_or(1).into(),
        };
        let kept = KeepGreen { setting, plan: &plan, cells: &cells, pin: &pin }.update()?;
        options.pins.replace(&kept.lock)?;
        return Ok(report(global, &before, &options.pins.lock(), &kept.locked, Some(&kept)));
    }
    let reporter = &Live::new(None);
    let runner = Runner { plan: &plan, store: &store, options: &options, reporter, interrupt };
    let locked = match pin(runner, &cells) {
        Err(missing @ Error::Environment(repro_envs::Error::NotLocked(_))) if arguments.check => {
            return Ok(out_of_date(global, &missing.to_string()));
        }
        locked => locked?,
    };
    let after = options.pins.lock();
    if only_checks && after != before {
        return Ok(out_of_date(
            global,
            "repro.lock has entries that its cells no longer use, or lacks some cells",
        ));
    }
    for hold in &options.pins.policy.holds {
        let is_outside = |(manager, pin): &(_, &Package)| {
            hold.is_for(*manager, &pin.name) && !hold.admits(*manager, &pin.version)
        };
        if let Some((_, pin)) =
            after.pinned().find(is_outside).filter(|_| saw_all && locked.faults.is_empty())
        {
            ui::warning(&format!(
                "{} {} stays pinned for a step that failed or did not run",
                pin.name, pin.version
            ));
        }
    }
    Ok(report(global, &before, &after, &locked, None))
}

/// Reads the values of `--update`. A name with a range of versions is updated, and held within that range.
fn read_update(given: Option<&[String]>) -> Result<(Update, Vec<Hold>)> {
    let mut names = Vec::new();
    let mut holds = Vec::new();
    for text in given.unwrap_or_default() {
        let hold = Hold::parse(text).transpose()?;
        names.push(hold.as_ref().map_or(text, |hold| &hold.name).clone());
        holds.extend(hold);
    }
    let update = match given {
        None => Update::Nothing,
        Some([]) => Update::Everything,
        Some(_) => Update::Packages(names),
    };
    Ok((update, holds))
}

fn report(
    global: &Global,
    before: &LockFile,
    after: &LockFile,
    Locked { pinned, faults }: &Locked,
    kept: Option<&KeptGreen>,
) -> u8 {
    let changes = changes(before, after);
    if !global.json {
        print(&changes, pinned.len(), after == before);
        kept.iter().flat_map(|kept| &kept.held).for_each(print_held);
    }
    let unpinned = faults.iter().map(|(cell, fault)| json!({"id": cell, "reason": fault.to_string()}));
    let mut document = json!({
        "up_to_date": after == before && faults.is_empty(), "cells": pinned, "changes": changes,
        "unpinned": unpinned.collect::<Vec<_>>(),
    });
    if let Some(kept) = kept {
        document["held"] = json!(kept.held);
        document["runs"] = json!(kept.runs);
    }
    for (cell, fault) in faults {
        Out::Stderr.line(ui::plain(&format!("\n{cell}:")));
        failure::show(fault);
    }
    let code = faults.iter().map(|(_, fault)| failure::code_of(fault)).max();
    if let Some(code) = code {
        let cells = repro_model::first_of(LISTED, faults.iter().map(|(cell, _)| cell));
        let message = format!("repro.lock lacks {}", cells.join(", "));
        let hint = "to leave a cell to GitHub's own runners, put `native = true` and a `when` under [[env]] in repro.toml";
        ui::error(&message, Some(hint));
        document["error"] = json!({"message": message, "hint": hint, "exit_code": code});
    }
    if global.json {
        Out::Stdout.json(&document);
    }
    code.unwrap_or(SUCCESS)
}

fn choose<'a>(plan: &'a Plan, selectors: &[String]) -> Result<Vec<&'a PlannedCell>> {
    if selectors.is_empty() {
        return Ok(plan.select_all());
    }
    Ok(selectors.iter().map(|selector| plan.select(selector)).collect::<Result<Vec<_>>>()?.concat())
}

fn out_of_date(global: &Global, cause: &str) -> u8 {
    ui::error(cause, Some("run `repro lock`, and commit the result"));
    if global.json {
        Out::Stdout.json(&json!({"up_to_date": false, "cells": [], "changes": []}));
    }
    FAILED
}

#[derive(Serialize)]
struct Change {
    package: String,
    /// The versions that only the old lock has.
    before: Vec<String>,
    /// The versions that only the new lock has.
    after: Vec<String>,
}

fn changes(before: &LockFile, after: &LockFile) -> Vec<Change> {
    let mut versions: BTreeMap<&str, [BTreeSet<String>; 2]> = BTreeMap::new();
    for (side, lock) in [before, after].into_iter().enumerate() {
        let packages = lock.packages().map(|package| (&package.name, package.version.clone()));
        let packages = packages
            .chain(lock.actions.iter().map(|(name, action)| (name, format!("{:.10}", action.commit))));
        let downloads = lock.steps.values().flat_map(|pins| &pins.downloads);
        for (name, version) in
            packages.chain(downloads.map(|file| (&file.url, format!("{:.19}", file.sha256.to_string()))))
        {
            versions.entry(name).or_default()[side].insert(version);
        }
    }
    let only = |one: &BTreeSet<String>, other| one.difference(other).cloned().collect();
    let changed = versions.iter().filter(|(_, [old, new])| old != new);
    changed
        .map(|(name, [old, new])| Change {
            package: (*name).into(),
            before: only(old, new),
            after: only(new, old),
        })
        .collect()
}

fn print_held(Held { name, kept, refused, cell, run, .. }: &Held) {
    let [kept, refused] = [kept, refused].map(|version| version.as_deref().unwrap_or("(none)"));
    let run = run.as_ref().map(|run| format!(" in run {run}")).unwrap_or_default();
    Out::Stdout
        .line(ui::plain(&format!("Held back: {name} {kept} → {refused}, with which {cell} fails{run}")));
}

fn print(changes: &[Change], cells: usize, is_same: bool) {
    let is_long = changes.len() > LISTED;
    let mut unlisted = 0;
    for Change { package, before, after } in changes {
        let old = before.join(", ");
        let new = after.join(", ");
        if !old.is_empty() && !new.is_empty() {
            Out::Stdout.line(format!("  {package} {old} → {new}"));
        } else if is_long {
            unlisted += 1;
        } else {
            Out::Stdout.line(format!("{} {package} {old}{new}", if old.is_empty() { '+' } else { '-' }));
        }
    }
    if unlisted > 0 {
        Out::Stdout.line(format!("  {unlisted} packages were added or removed"));
    }
    let state = if is_same { "is up to date" } else { "was written" };
    Out::Stdout.line(format!("repro.lock {state} for {cells} {}", if cells == 1 { "cell" } else { "cells" }));
}
