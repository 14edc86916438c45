//! `repro bisect`

use repro_core::{Error, Result};
use repro_envs::{Hold, Pins, Policy};
use repro_runner::Options;
use repro_runner::bisect::{Bisection, Culprit, Finding, Kind, Setting};

use crate::args::{Bisect, Global};
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::progress::TrialLog;
use crate::ui::{self, BOLD, DIM, Out, RED, paint, plain};
use crate::{history, settings, setup, signals};

pub fn run(global: &Global, arguments: &Bisect) -> Exit {
    let found = find(global, arguments).inspect_err(|fault| {
        if matches!(fault, Error::Interrupted) {
            ui::note("the same command goes on from here");
        }
    })?;
    if let Some(reason) = &found.reason {
        ui::error(reason, found.hint.as_deref());
    } else {
        Out::human(global.json).line(describe(&found));
    }
    if global.json {
        Out::Stdout.json(&found);
    }
    Ok(if found.reason.is_some() { FAILED } else { SUCCESS })
}

fn find(global: &Global, arguments: &Bisect) -> Result<Finding> {
    let project = &setup::project()?;
    let store = &settings::shared_store(global, &project.id, false)?;
    let basic = setup::basic_options(
        &arguments.secrets,
        &arguments.grants,
        Pins::detached(None, Policy::default())?,
    )?;
    // At another commit, the workflow may have other events, and the job another condition.
    let options = &Options { jobs: arguments.pace.jobs.unwrap_or(1).into(), force: true, ..basic };
    let log = &TrialLog::new(Out::human(global.json));
    let setting = Setting {
        store,
        options,
        interrupt: signals::watch()?,
        project,
        reporter: log,
        tell: &|news| log.tell(news),
        repeat: arguments.pace.repeat.unwrap_or(1).into(),
    };
    let words = arguments.command.iter().map(String::as_str);
    let command = shlex::try_join(words).map_err(|fault| Error::input(fault.to_string()))?;
    let bisection = Bisection {
        setting,
        workflows: &global.workflows,
        command: Some(command).filter(|script| !script.is_empty()),
    };

    if let Some((selector, day)) = arguments.cell.as_ref().zip(arguments.since) {
        if day > jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date() {
            return Err(Error::input(format!("--since {day} lies in the future")));
        }
        let plan = setup::plan(global, &arguments.situation)?;
        return bisection.since(&plan, setup::select(&plan, |plan| plan.select_one(selector))?, day);
    }
    let lease = store.lease()?;
    let names = arguments.green.iter().chain(&arguments.red);
    // Importing a bundle changes what `last` means, so both names are looked up before anything else happens.
    let mut names: Vec<String> = names.cloned().collect();
    for name in names.iter_mut().filter(|name| *name == "last") {
        *name = history::find(global, store, name)?.id.to_string();
    }
    let green = history::load(global, &lease, &names[0])?;
    let red = history::load(global, &lease, &names[1])?;
    if let Some(run) = [&green, &red].into_iter().find(|run| run.record.is_foreign && !arguments.online) {
        let message =
            format!("run {} came from elsewhere, and its steps would reach the network", run.record.id);
        return Err(Error::with_hint(message, "if you trust its code with that, pass --online"));
    }
    bisection.between(&green, &red)
}

fn describe(found: &Finding) -> String {
    let mut lines = vec![String::new()];
    if found.culprits.len() > 1 {
        lines.push("The cell fails only with all of these:".into());
    }
    lines.extend(found.culprits.iter().map(describe_culprit));
    if !found.moved_along.is_empty() {
        lines.push(plain(&format!(
            "That needs a newer {} too, which does no harm.",
            found.moved_along.join(", ")
        )));
    }
    let row = |command: String, purpose: &str| vec![plain(&command), paint(DIM, purpose)];
    let mut next = Vec::new();
    if let (Some(green), Some(red)) = (&found.green, &found.red) {
        lines.push(format!("\nRun {green} is green and run {red} is red, and they differ in only that. The search made {} runs.", found.runs));
        next.push(row(format!("repro logs {red}"), "# read the failure"));
        next.push(row(format!("repro bundle --thin {red} -o red.repro"), "# send the proof"));
    }
    let pins = found.culprits.iter().filter(|culprit| culprit.kind.with_releases().is_some());
    if let Some(pin) =
        pins.filter_map(|culprit| culprit.pin.as_deref()).find(|pin| matches!(Hold::parse(pin), Some(Ok(_))))
    {
        next.push(row(format!("repro lock --update '{pin}'"), "# hold it back"));
    }
    lines.push(format!("\n{}\n{}", paint(BOLD, "Next:"), ui::table(&next, "  ")));
    lines.join("\n")
}

fn describe_culprit(culprit: &Culprit) -> String {
    let Culprit { kind, name, last_good, first_bad, released, author, untested, pin } = culprit;
    let heading = match (kind, first_bad) {
        (Kind::Commit, Some(commit)) => format!("The first bad commit is {commit:.10}: {name}"),
        (_, Some(version)) => format!("The culprit is {name} {version}"),
        (_, None) => format!("The culprit is that {name} is gone"),
    };
    let source = match kind {
        Kind::Pypi => Some("PyPI"),
        Kind::Conda => Some("conda"),
        Kind::Apt => Some("apt"),
        _ => None,
    };
    let is_commit = *kind == Kind::Commit;
    let unknown = source.map(|_| "its index does not say".to_owned());
    let facts = [
        ("From", source.map(String::from)),
        ("Author", author.clone()),
        (if is_commit { "Committed" } else { "Released" }, released.clone().or(unknown)),
        ("Last good", last_good.clone().or(Some("without it".into()))),
        (
            "Untestable",
            (!untested.is_empty())
                .then(|| format!("{}, so the first bad one may be among these", untested.join(", "))),
        ),
        ("Pin it with", pin.clone()),
    ];
    let rows: Vec<Vec<String>> =
        facts.into_iter().filter_map(|(label, text)| Some(vec![paint(DIM, label), plain(&text?)])).collect();
    format!("{}\n{}", paint(RED, &heading), ui::table(&rows, "  "))
}
