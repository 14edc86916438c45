//! `repro ci run`: a `repro build` of one cell, between what a driver downloads and what it uploads.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use clap::Parser;
use fs_err as fs;
use jiff::Timestamp;
use repro_cache::Lease;
use repro_model::{Digest, Level, Outcome, RunRecord};
use repro_runner::driver::{Survey, terms};
use repro_runner::gpus::Gpus;
use repro_runner::{CellResult, Error, Plan, Recorded, Result};
use repro_sandbox::Files;
use serde_json::{Map, Value, json};

use super::results::{self, Left, SPARE, folders_in};
use crate::args::{Arguments, Build, Command, Consent, Global};
use crate::commands::{self, build, share};
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::report::github::{Reach, set_output};
use crate::settings;
use crate::ui::{self, Gauge, Out};

/// What an artifact is kept for unless its step says less.
const USUAL_DAYS: i64 = 90;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn required(name: &str) -> Result<String> {
    variable(name).ok_or_else(|| {
        Error::with_hint(
            format!("{name} is not set"),
            "this command is for the drivers that `repro ci init` writes",
        )
    })
}

fn object(name: &str) -> Result<Option<Map<String, Value>>> {
    let parsed = variable(name).map(|text| serde_json::from_str::<Option<_>>(&text)).transpose();
    parsed.map(Option::flatten).map_err(|cause| Error::input(format!("{name} is not a JSON object: {cause}")))
}

/// The variables whose names start so, without that start. What GitHub lacks or withholds is empty there.
fn prefixed(start: &str) -> impl Iterator<Item = (String, String)> {
    let all =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    all.filter_map(move |(name, value)| Some((name.strip_prefix(start)?.to_owned(), value)))
        .filter(|(_, value)| !value.is_empty())
}

/// One cell of a driver's job.
struct Driven {
    workflow: String,
    job: String,
    folder: PathBuf,
    /// The digest of a reusable workflow's inputs.
    call: String,
}

/// What a cell knows of secrets in artifacts that it is handed. It does not know the secrets, so it cannot screen for them.
#[derive(Default)]
struct Inherited {
    /// The artifacts of earlier cells that may hold one.
    with_secrets: BTreeSet<String>,
    /// One of those that this cell was handed.
    received: Option<String>,
}

pub fn run(global: &Global) -> Exit {
    let inputs = object(terms::INPUTS)?;
    let mut sorted = json!(inputs);
    sorted.sort_all_objects();
    let driven = Driven {
        workflow: required(terms::WORKFLOW)?,
        job: required(terms::JOB)?,
        folder: required(terms::FOLDER)?.into(),
        call: Digest::of(sorted.to_string()).hex(),
    };
    // An empty address means no server, whatever the variable says.
    let has_token = variable("REPRO_TOKEN").is_some();
    if !has_token && settings::server(global)?.is_some() {
        ui::note("this run has no REPRO_TOKEN, as on a fork's pull request, so it goes without the server");
    }
    let remote = if has_token { global.remote.clone() } else { Some(String::new()) };
    let global = &Global {
        directory: None,
        workflows: vec![driven.workflow.clone().into()],
        json: global.json,
        remote,
    };

    let mut inherited = Inherited::default();
    let (arguments, plan, built) = build::telling_faults(global, None, || {
        let needed = Left::all_in(&driven.folder.join(terms::NEEDED), &driven.call)?;
        let needs = results::needs(object(terms::NEEDS)?.unwrap_or_default(), &needed);
        inherited.with_secrets.extend(needed.iter().flat_map(|(left, _)| left.with_secrets.clone()));
        let mut arguments = driven.arguments(global, &needs)?;
        let mut plan = driven.plan(global, &arguments, inputs)?;
        if let Some(path) = Survey::of(&plan.project, &global.workflows)?.outdated() {
            let text = format!("{path} is out of date: run `repro ci init`, and commit the result");
            ui::github::annotate_own(Out::human(global.json), Level::Warning, "repro", &text);
        }
        plan.expand(&needs);
        let matrix = json!(object(terms::MATRIX)?);
        let cell = commands::select(&plan, |plan| plan.cell_with(&driven.job, &matrix))?;
        let store = settings::store()?;
        let (lease, spare) =
            (store.lease()?, needed.iter().flat_map(|(_, folder)| folders_in(&folder.join(SPARE))));
        for folder in spare.chain(folders_in(&driven.folder.join(terms::DOWNLOADED))) {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            cell.receive_artifact(&lease, &plan.project.id, &name, &folder)?;
            if inherited.with_secrets.contains(&*name) {
                inherited.received = Some(name.into());
                arguments.push = false;
            }
        }
        let built = build::perform(global, &arguments, (&plan, &[cell]), true)?;
        Ok((arguments, plan, built))
    })?;
    let lease = built.store.lease()?;
    let reach = |index: usize| {
        let url = built.urls[index].as_deref();
        driven.hand_on(&lease, &plan, &built.results[index], url, arguments.consent(), &inherited)
    };
    let reaches = (0..built.results.len()).map(reach).collect::<Result<Vec<_>>>()?;
    built.tell_github(&plan, reaches)?;
    // Whether a failure is tolerated is for the driver's `continue-on-error` to say.
    let has_failed = built.results.iter().any(|result| result.result != Outcome::Success);
    built.conclude(global).map(|code| if code == SUCCESS && has_failed { FAILED } else { code })
}

impl Driven {
    /// GitHub has judged the event and the job's `if` already.
    fn arguments(&self, global: &Global, needs: &Value) -> Result<Build> {
        let path = self.folder.join("needs.json");
        fs::create_dir_all(&self.folder).and_then(|()| fs::write(&path, needs.to_string()))?;
        let fault = |cause: &str| {
            Error::input(format!("{}: {}", terms::OPTIONS, cause.trim_start_matches("error: ")))
        };
        let more = shlex::split(&variable(terms::OPTIONS).unwrap_or_default())
            .ok_or_else(|| fault("a quote is not closed"))?;
        let own =
            ["repro", "build", "--cell", &self.job, "--needs", &path.to_string_lossy(), "--force", "--push"]
                .map(String::from);
        let parsed = Arguments::try_parse_from(own.into_iter().chain(more));
        let parsed = parsed.map_err(|cause| fault(cause.to_string().lines().next().unwrap_or_default()))?;
        let Command::Build(mut arguments) = parsed.command else { unreachable!("the command is given") };

        arguments.push = settings::server(global)?.is_some();
        arguments
            .steps
            .secrets
            .given
            .extend(prefixed(terms::SECRET).map(|(name, value)| format!("{name}={value}")));
        let all = object(terms::VARS)?
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| Some((name, value.as_str()?.into())));
        let debug = variable("RUNNER_DEBUG").map(|_| ("ACTIONS_STEP_DEBUG".into(), "true".into()));
        arguments.situation.vars.extend(all.chain(prefixed(terms::VAR)).chain(debug));
        // The job gets what it would have had of the runner without repro.
        let devices = &mut arguments.steps.grants.devices;
        devices.gpus = devices.gpus.take().or(Path::new("/dev/nvidiactl").exists().then_some(Gpus::All));
        let volumes = variable(terms::VOLUMES).unwrap_or_default();
        let sources = volumes.lines().filter_map(|volume| Some(volume.split_once(':')?.0));
        devices.volumes.extend(sources.filter(|source| source.starts_with('/')).map(PathBuf::from));
        Ok(arguments)
    }

    fn plan(&self, global: &Global, arguments: &Build, inputs: Option<Map<String, Value>>) -> Result<Plan> {
        let (mut event, rev) = (commands::event(&arguments.situation)?, arguments.situation.rev.as_deref());
        let whole = inputs.as_ref().and_then(|_| {
            Plan::new(commands::project().ok()?, &[], rev, event.clone(), crate::settings::home).ok()
        });
        event.call_inputs = inputs;
        let mut plan = Plan::new(commands::project()?, &global.workflows, rev, event, crate::settings::home)?;
        whole.inspect(|whole| plan.take_callers_name(whole));
        Ok(plan)
    }

    /// Makes a folder for the driver to upload, and returns it.
    fn offer(&self, what: &str, artifact: &str) -> Result<PathBuf> {
        let folder = self.folder.join(what);
        fs::create_dir_all(&folder)?;
        set_output(what, artifact).map(|()| folder)
    }

    /// Lays out all that the driver uploads, and says how the run is then reached.
    fn hand_on(
        &self,
        lease: &Lease,
        plan: &Plan,
        result: &CellResult,
        url: Option<&str>,
        consent: Consent,
        inherited: &Inherited,
    ) -> Result<Reach> {
        let Some(record) = &result.record else { return Ok(Reach::default()) };
        let own = Digest::of(format!("{} {}", record.cell, self.call)).hex();
        let name = terms::results_of(&self.workflow, &self.job) + &own[..12];
        let (folder, outputs) =
            (self.offer(terms::CELL, &name)?, record.outputs.clone().into_iter().collect());
        let may_hold_secret = |name: &&String| {
            inherited.received.is_some() || !plan.withheld.of(&record.build, name).is_empty()
        };
        Left {
            with_secrets: record
                .artifacts
                .keys()
                .filter(may_hold_secret)
                .chain(&inherited.with_secrets)
                .cloned()
                .collect(),
            job: self.job.clone(),
            call: self.call.clone(),
            result: result.result,
            outputs,
            ended: Timestamp::now(),
            deviations: record.deviations.clone().unwrap_or_default(),
        }
        .write(&folder)?;
        self.lay_out_artifacts(lease, plan, record, &folder.join(SPARE))?;
        if let Some(url) = url {
            return Ok(Reach::at(url));
        }
        if let Some(name) = &inherited.received {
            let why = format!(
                "run {} stays here: the artifact `{name}` may hold a secret of another job",
                record.id
            );
            return Ok(Reach { why_not: Some(why), ..Reach::default() });
        }
        // A run that was cancelled before its first step has no inputs.
        let Ok(recorded) = Recorded::load(lease, record.clone()) else { return Ok(Reach::default()) };
        let pins = Some(format!(
            "{} && repro lock --from {}",
            download(&name),
            results::write_pins(&folder, &recorded)?
        ));
        let is_red = result.result == Outcome::Failure || record.error.is_some();
        match share::Kept::of(&recorded, consent).as_ref().map(share::Kept::parts) {
            Some((why, option)) => {
                let why =
                    format!("{why}. To share such runs, set the variable {} to {option}", terms::OPTIONS);
                Ok(Reach { replay: None, pins, why_not: Some(why) })
            }
            None if is_red => {
                let (name, file) =
                    (format!("{}.{}", terms::BUNDLE, record.id), format!("{}.repro", record.id));
                lease.write_bundle(
                    record,
                    &self.offer(terms::BUNDLE, &name)?.join(&file),
                    &Gauge::new("Bundling")?,
                )?;
                let line = format!("{} && repro replay {file}", download(&name));
                Out::Stderr.line(format!("To replay it: {line}"));
                Ok(Reach { replay: Some(line), pins, why_not: None })
            }
            None => Ok(Reach { pins, ..Reach::default() }),
        }
    }

    /// The driver has one step for each upload that the workflow shows. What others upload goes to `spare`.
    fn lay_out_artifacts(&self, lease: &Lease, plan: &Plan, record: &RunRecord, spare: &Path) -> Result<()> {
        let steps = variable(terms::UPLOADS).and_then(|count| count.parse().ok()).unwrap_or(0);
        let stored = lease.artifacts(&record.build)?;
        for (number, (name, tree)) in (1..).zip(&record.artifacts) {
            let folder = if number <= steps {
                let kept = stored.iter().find(|artifact| artifact.name == *name);
                let days = kept
                    .and_then(|kept| Some((kept.created.duration_until(kept.expires?).as_hours() + 12) / 24));
                let days = days.filter(|days| *days < USUAL_DAYS).map(|days| days.to_string());
                set_output(&terms::upload_days(number), &days.unwrap_or_default())?;
                self.offer(&terms::upload(number), name)?
            } else {
                ui::warning(&format!(
                    "the artifact `{name}` is uploaded within the cell's own, where only sandboxed jobs that need this one find it"
                ));
                fs::create_dir_all(spare.join(name)).map(|()| spare.join(name))?
            };
            lease.copy_tree(*tree, &folder, Timestamp::now().into())?;
            plan.withheld.of(&record.build, name).write_into(&Files::under(&folder)?, "".as_ref())?;
        }
        Ok(())
    }
}

/// The command that fetches an artifact of this run.
fn download(artifact: &str) -> String {
    let [run, repository] =
        ["GITHUB_RUN_ID", "GITHUB_REPOSITORY"].map(|name| variable(name).unwrap_or_default());
    let words = ["gh", "run", "download", &run, "-R", &repository, "-n", artifact];
    shlex::try_join(words).unwrap_or_default()
}
