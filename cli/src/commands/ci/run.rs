//! `repro ci run`: a `repro build` of one cell, between what a driver downloads and what it uploads.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use clap::Parser;
use fs_err as fs;
use jiff::Timestamp;
use repro_cache::Lease;
use repro_ci::{ProjectWorkflows, terms};
use repro_core::gpus::{GpuDriver, Gpus};
use repro_core::{CellResult, Error, Result};
use repro_model::{Digest, Level, Outcome, RunRecord};
use repro_plan::Plan;
use repro_runner::Recorded;
use repro_sandbox::Files;
use serde_json::{Map, Value, json};

use super::results::{self, CellReport, EXTRA_ARTIFACTS, folders_in};
use crate::args::{Arguments, Build, Command, Consent, Global};
use crate::commands::{build, bundle};
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::report::github::{RunCommands, set_output};
use crate::sharing::Refusal;
use crate::ui::{self, Out};
use crate::{settings, setup};

/// How many days GitHub keeps an artifact, unless its step asks for fewer.
const DEFAULT_RETENTION_DAYS: i64 = 90;
/// Among the options for `build`, this one has a red cell upload a full bundle instead of a thin one.
const FULL_BUNDLE: &str = "--full-bundle";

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

fn more_options() -> Result<Vec<String>> {
    shlex::split(&variable(terms::OPTIONS).unwrap_or_default())
        .ok_or_else(|| bad_options("a quote is not closed"))
}

fn bad_options(cause: &str) -> Error {
    Error::input(format!("{}: {}", terms::OPTIONS, cause.trim_start_matches("error: ")))
}

/// Reads a variable that holds a JSON object or `null`.
fn object(name: &str) -> Result<Option<Map<String, Value>>> {
    let parsed = variable(name).map(|text| serde_json::from_str::<Option<_>>(&text)).transpose();
    parsed.map(Option::flatten).map_err(|cause| Error::input(format!("{name} is not a JSON object: {cause}")))
}

/// Lists the variables whose names have this prefix, with the prefix removed. Empty ones are left out, since
/// GitHub sets what it lacks or withholds to nothing.
fn prefixed(start: &str) -> impl Iterator<Item = (String, String)> {
    let all =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    all.filter_map(move |(name, value)| Some((name.strip_prefix(start)?.to_owned(), value)))
        .filter(|(_, value)| !value.is_empty())
}

/// One cell of a driver's job.
struct DriverJob {
    workflow: String,
    job: String,
    folder: PathBuf,
    /// The digest of a reusable workflow's inputs.
    call: String,
}

/// Tracks which artifacts of earlier cells may hold a secret. This cell does not know those secrets, so it
/// cannot screen for them.
#[derive(Default)]
struct InheritedSecrets {
    /// The names of those artifacts.
    with_secrets: BTreeSet<String>,
    /// One of those artifacts that this cell was given, if it was given any.
    received: Option<String>,
}

pub fn run(global: &Global) -> Exit {
    let inputs = object(terms::INPUTS)?;
    let mut sorted = json!(inputs);
    // Every job of one call must get the same digest, in whatever order GitHub lists the inputs.
    sorted.sort_all_objects();
    let job = DriverJob {
        workflow: required(terms::WORKFLOW)?,
        job: required(terms::JOB)?,
        folder: required(terms::FOLDER)?.into(),
        call: Digest::of(sorted.to_string()).hex(),
    };
    let has_token = settings::has_credentials();
    if !has_token && settings::server(global)?.is_some() {
        ui::note(
            "this run has no REPRO_TOKEN and no ID token, as on a fork's pull request, so it goes without the server",
        );
    }
    // An empty address means no server, whatever REPRO_REMOTE says.
    let remote = if has_token { global.remote.clone() } else { Some(String::new()) };
    let global = &Global { directory: None, workflows: vec![job.workflow.clone().into()], remote, ..*global };

    let mut inherited = InheritedSecrets::default();
    let (arguments, plan, built) = build::reporting_errors(global, None, || {
        let needed = CellReport::all_in(&job.folder.join(terms::NEEDED), &job.call)?;
        let needs = results::needs(object(terms::NEEDS)?.unwrap_or_default(), &needed);
        inherited.with_secrets.extend(needed.iter().flat_map(|(report, _)| report.with_secrets.clone()));
        let mut arguments = job.arguments(global, &needs)?;
        let mut plan = job.plan(global, &arguments, inputs)?;
        if let Some(path) = ProjectWorkflows::of(&plan.project, &global.workflows)?.outdated() {
            let text = format!("{path} is out of date: run `repro ci init`, and commit the result");
            ui::github::annotate_own(Out::human(global.json), Level::Warning, "repro", &text);
        }
        plan.expand(&needs);
        let matrix = json!(object(terms::MATRIX)?);
        let cell = setup::select(&plan, |plan| plan.cell_with(&job.job, &matrix))?;
        let store = settings::store()?;
        let lease = store.lease()?;
        let spare = needed.iter().flat_map(|(_, folder)| folders_in(&folder.join(EXTRA_ARTIFACTS)));
        for folder in spare.chain(folders_in(&job.folder.join(terms::DOWNLOADED))) {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(terms::MARKER) {
                continue;
            }
            repro_runner::receive_artifact(&lease, &plan.project.id, cell, &name, &folder)?;
            if inherited.with_secrets.contains(&*name) {
                inherited.received = Some(name.into());
                arguments.push = false;
            }
        }
        let built = build::perform(global, &arguments, &plan, &[cell], true)?;
        Ok((arguments, plan, built))
    })?;
    let lease = built.store.lease()?;
    let stage = |index: usize| {
        let url = built.urls[index].as_deref();
        job.stage_uploads(&lease, &plan, &built.results[index], url, arguments.consent(), &inherited)
    };
    let commands = (0..built.results.len()).map(stage).collect::<Result<Vec<_>>>()?;
    built.report_to_github(&plan, commands)?;
    // Whether a failure is tolerated is for the driver's `continue-on-error` to say.
    let has_failed = built.results.iter().any(|result| result.result != Outcome::Success);
    let code = built.conclude(global)?;
    Ok(if code == SUCCESS && has_failed { FAILED } else { code })
}

impl DriverJob {
    /// Builds the arguments of `repro build`. They include `--force`, since GitHub has already judged the
    /// event and the job's `if`.
    fn arguments(&self, global: &Global, needs: &Value) -> Result<Build> {
        let path = self.folder.join("needs.json");
        fs::create_dir_all(&self.folder)?;
        fs::write(&path, needs.to_string())?;
        let more = more_options()?.into_iter().filter(|option| option != FULL_BUNDLE);
        let own =
            ["repro", "build", "--cell", &self.job, "--needs", &path.to_string_lossy(), "--force", "--push"]
                .map(String::from);
        let parsed = Arguments::try_parse_from(own.into_iter().chain(more));
        let parsed =
            parsed.map_err(|cause| bad_options(cause.to_string().lines().next().unwrap_or_default()))?;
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
        // The job gets the GPUs and volumes that it would have had on the runner without repro.
        let devices = &mut arguments.steps.grants.devices;
        // A broken GPU driver counts as GPUs too, so that the cell reports it instead of running without them.
        if devices.gpus.is_none() && !matches!(GpuDriver::find(), Ok(None)) {
            devices.gpus = Some(Gpus::All);
        }
        let volumes = variable(terms::VOLUMES).unwrap_or_default();
        let sources = volumes.lines().filter_map(|volume| Some(volume.split_once(':')?.0));
        devices.volumes.extend(sources.filter(|source| source.starts_with('/')).map(PathBuf::from));
        Ok(arguments)
    }

    fn plan(&self, global: &Global, arguments: &Build, inputs: Option<Map<String, Value>>) -> Result<Plan> {
        let mut event = setup::event(&arguments.situation)?;
        let rev = arguments.situation.rev.as_deref();
        // A reusable workflow runs under its caller's name, which only a plan of all workflows knows.
        let whole = inputs
            .as_ref()
            .and_then(|_| Plan::new(setup::project().ok()?, &[], rev, event.clone(), settings::home).ok());
        event.call_inputs = inputs;
        let mut plan = Plan::new(setup::project()?, &global.workflows, rev, event, settings::home)?;
        if let Some(whole) = &whole {
            plan.adopt_caller_ids(whole);
        }
        Ok(plan)
    }

    /// Creates the folder `what` for the driver to upload, and sets the output of that name to the artifact's
    /// name.
    fn upload_folder(&self, what: &str, artifact: &str) -> Result<PathBuf> {
        let folder = self.folder.join(what);
        fs::create_dir_all(&folder)?;
        set_output(what, artifact)?;
        Ok(folder)
    }

    /// Lays out all that the driver uploads, and returns the commands that reach the run from another
    /// machine.
    fn stage_uploads(
        &self,
        lease: &Lease,
        plan: &Plan,
        result: &CellResult,
        url: Option<&str>,
        consent: Consent,
        inherited: &InheritedSecrets,
    ) -> Result<RunCommands> {
        let Some(record) = &result.record else { return Ok(RunCommands::default()) };
        let own = Digest::of(format!("{} {}", record.cell, self.call)).hex();
        let name = terms::results_of(&self.workflow, &self.job) + &own[..12];
        let folder = self.upload_folder(terms::CELL, &name)?;
        let outputs = record.outputs.clone().into_iter().collect();
        let may_hold_secret = |name: &&String| {
            inherited.received.is_some() || !plan.withheld.of(&record.build, name).is_empty()
        };
        CellReport {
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
        self.lay_out_artifacts(lease, plan, record, &folder.join(EXTRA_ARTIFACTS))?;
        if let Some(url) = url {
            return Ok(RunCommands::at(url));
        }
        if let Some(name) = &inherited.received {
            let why = format!(
                "run {} stays here: the artifact `{name}` may hold a secret of another job",
                record.id
            );
            return Ok(RunCommands { why_not: Some(why), ..RunCommands::default() });
        }
        // A run that was cancelled before its first step has no inputs.
        let Ok(recorded) = Recorded::load(lease, record.clone()) else { return Ok(RunCommands::default()) };
        let pins = Some(format!(
            "{} && repro lock --from {}",
            download(&name),
            results::write_pins(&folder, &recorded)?
        ));
        let is_red = result.result == Outcome::Failure || record.error.is_some();
        match Refusal::of(&recorded, consent) {
            Some(refusal) => {
                let why = format!(
                    "{}. To share such runs, set the variable {} to {}",
                    refusal.reason(),
                    terms::OPTIONS,
                    refusal.option()
                );
                Ok(RunCommands { replay: None, pins, why_not: Some(why) })
            }
            None if is_red => {
                let name = format!("{}.{}", terms::BUNDLE, record.id);
                let file = format!("{}.repro", record.id);
                let path = self.upload_folder(terms::BUNDLE, &name)?.join(&file);
                let is_thin = !more_options()?.iter().any(|option| option == FULL_BUNDLE);
                bundle::write(lease, &recorded, &path, is_thin)?;
                let line = format!("{} && repro replay {file}", download(&name));
                Out::Stderr.line(format!("To replay it: {line}"));
                Ok(RunCommands { replay: Some(line), pins, why_not: None })
            }
            None => Ok(RunCommands { pins, ..RunCommands::default() }),
        }
    }

    /// Copies the run's artifacts to where the driver uploads them. The driver has one step for each upload
    /// that the workflow shows, and further artifacts go to `spare`.
    fn lay_out_artifacts(&self, lease: &Lease, plan: &Plan, record: &RunRecord, spare: &Path) -> Result<()> {
        let steps = variable(terms::UPLOADS).and_then(|count| count.parse().ok()).unwrap_or(0);
        let stored = lease.artifacts(&record.build)?;
        for (number, (name, tree)) in (1..).zip(&record.artifacts) {
            let folder = if number <= steps {
                let kept = stored.iter().find(|artifact| artifact.name == *name);
                let days = kept
                    .and_then(|kept| Some((kept.created.duration_until(kept.expires?).as_hours() + 12) / 24));
                let days = days.filter(|days| *days < DEFAULT_RETENTION_DAYS).map(|days| days.to_string());
                set_output(&terms::upload_days(number), &days.unwrap_or_default())?;
                self.upload_folder(&terms::upload(number), name)?
            } else {
                ui::warning(&format!(
                    "the artifact `{name}` is uploaded within the cell's own, where only sandboxed jobs that need this one find it"
                ));
                let folder = spare.join(name);
                fs::create_dir_all(&folder)?;
                folder
            };
            lease.copy_tree(*tree, &folder, Timestamp::now().into())?;
            let files = Files::under(&folder)?;
            plan.withheld.of(&record.build, name).write_into(&files, "".as_ref())?;
        }
        Ok(())
    }
}

/// Returns the command that fetches an artifact of this run on GitHub.
fn download(artifact: &str) -> String {
    let run = variable("GITHUB_RUN_ID").unwrap_or_default();
    let repository = variable("GITHUB_REPOSITORY").unwrap_or_default();
    let words = ["gh", "run", "download", &run, "-R", &repository, "-n", artifact];
    shlex::try_join(words).unwrap_or_default()
}
