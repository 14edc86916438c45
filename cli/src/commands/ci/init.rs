//! `repro ci init`

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use repro_cache::NewFile;
use repro_ci::{Binary, Driver, IdToken, JobMode, Others, ProjectWorkflows, Settings, path_for};
use repro_core::{Error, Result, SourceFile};
use repro_git::Project;
use serde::Serialize;
use serde_json::json;

use crate::args::{self, Global, Init};
use crate::failure::{BAD_INPUT, Exit, FAILED, SUCCESS};
use crate::io_error::cannot;
use crate::ui::{self, BOLD, DIM, Out, paint, plain};
use crate::{settings, setup};

/// Stands in for the owner when the project has no origin. No account on GitHub can have this name.
const UNKNOWN_OWNER: &str = "YOUR__ORG";

/// A driver as it should be on disk.
struct PlannedDriver<'a> {
    original: &'a Arc<SourceFile>,
    path: String,
    driver: Driver,
    state: State,
}

/// How a planned driver compares with the file on disk.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    New,
    Changed,
    Current,
}

pub fn run(global: &Global, arguments: &Init) -> Exit {
    let project = setup::project()?;
    let survey = ProjectWorkflows::of(&project, &global.workflows)?;
    let (valid, broken): (Vec<_>, Vec<_>) = survey.originals.iter().partition(|file| file.workflow.is_some());
    for file in &broken {
        for fault in file.diagnostics.iter().filter(|fault| fault.is_error()) {
            ui::diagnostic(file, fault);
        }
    }
    check_jobs(arguments, &valid)?;
    let mut resolver =
        SettingsResolver { project: &project, arguments, global, binary: None, needs_upload: false };
    let mut all = Vec::new();
    for file in valid {
        all.push((file, resolver.settings(&survey, file)?));
    }
    let planned = plan(&project, &survey, &all, !global.workflows.is_empty())?;
    let unneeded: Vec<&str> = all
        .iter()
        .map(|(file, _)| file.path.as_str())
        .filter(|path| !planned.iter().any(|one| one.original.path == *path))
        .collect();
    let is_orphan = |path: &str, settings: &Settings| {
        !project.root.join(&settings.original).exists() && !planned.iter().any(|one| one.path == path)
    };
    let orphans = survey.existing.iter().filter(|old| {
        global.workflows.is_empty() && old.settings.as_ref().is_some_and(|its| is_orphan(&old.path, its))
    });
    let orphans: Vec<&str> = orphans.map(|old| old.path.as_str()).collect();
    let is_current = orphans.is_empty() && planned.iter().all(|one| one.state == State::Current);

    if !arguments.check {
        write(&project, &planned, &orphans)?;
    }
    if global.json {
        let drivers: Vec<_> = planned.iter().map(document).collect();
        Out::Stdout.json(&json!({"up_to_date": is_current, "drivers": drivers, "removed": orphans}));
    } else if !arguments.check {
        for one in &planned {
            print(one);
        }
        for path in &orphans {
            Out::Stdout.line(plain(&format!("Removed {path}, whose original is gone")));
        }
        for path in unneeded {
            Out::Stdout
                .line(plain(&format!("{path} gets no driver, since all its jobs would keep their steps")));
        }
        if let Some((_, settings)) = all.first() {
            print_next(&project, &planned, settings, resolver.needs_upload);
        }
    } else if is_current && broken.is_empty() {
        Out::Stdout.line("The drivers are up to date");
    }
    if arguments.check && !is_current {
        let stale = planned.iter().filter(|one| one.state != State::Current);
        let stale = stale.map(|one| {
            format!("{} is {}", one.path, if one.state == State::New { "missing" } else { "out of date" })
        });
        let lines: Vec<String> =
            stale.chain(orphans.iter().map(|path| format!("{path} has lost its original"))).collect();
        ui::error(&lines.join("\n"), Some("run `repro ci init`, and commit the result"));
    }
    Ok(if !broken.is_empty() {
        BAD_INPUT
    } else if arguments.check && !is_current {
        FAILED
    } else {
        SUCCESS
    })
}

/// Writes the drivers that are not up to date, and deletes those whose original is gone.
fn write(project: &Project, planned: &[PlannedDriver], orphans: &[&str]) -> io::Result<()> {
    fs_err::create_dir_all(project.root.join(".github/workflows"))?;
    for one in planned.iter().filter(|one| one.state != State::Current) {
        NewFile::write(&project.root.join(&one.path), one.driver.text.as_bytes())?;
    }
    for path in orphans {
        fs_err::remove_file(project.root.join(path))?;
    }
    Ok(())
}

fn has_job(file: &SourceFile, id: &str) -> bool {
    file.workflow.iter().flat_map(|workflow| &workflow.jobs).any(|job| job.id.value == id)
}

fn check_jobs(Init { native, sandboxed, .. }: &Init, files: &[&Arc<SourceFile>]) -> Result<()> {
    if let Some(id) = native.iter().chain(sandboxed).find(|id| !files.iter().any(|file| has_job(file, id))) {
        return Err(Error::with_hint(
            format!("no workflow has the job `{id}`"),
            "name it by its key under `jobs`",
        ));
    }
    match native.iter().find(|id| sandboxed.contains(id)) {
        Some(id) => Err(Error::input(format!("--native and --sandboxed both name `{id}`"))),
        None => Ok(()),
    }
}

/// Works out each driver's settings. It remembers the pinned binary, which may take a download.
struct SettingsResolver<'a> {
    project: &'a Project,
    arguments: &'a Init,
    global: &'a Global,
    binary: Option<Binary>,
    /// Whether the running program is the one pinned, so that the user must still upload it to its address.
    needs_upload: bool,
}

impl SettingsResolver<'_> {
    /// Takes each setting from the command line, else from this workflow's driver or another, else from the
    /// defaults.
    fn settings(&mut self, survey: &ProjectWorkflows, file: &SourceFile) -> Result<Settings> {
        let mut known = survey.existing.iter().filter_map(|old| old.settings.as_ref());
        let own = known.clone().find(|settings| settings.original == file.path);
        let old = own.or(known.next());
        let Init { actions, native, sandboxed, .. } = self.arguments;
        let usual = || {
            let owner = self.project.id.rsplit('/').nth(1).filter(|_| !self.project.id.starts_with('/'));
            format!("{}/repro@v{}", owner.unwrap_or(UNKNOWN_OWNER), env!("CARGO_PKG_VERSION"))
        };
        let actions = actions.clone().or(old.map(|old| old.actions.clone())).unwrap_or_else(usual);
        let jobs = |earlier: Option<&Vec<String>>, given: &[String], opposite: &[String]| {
            let all = earlier
                .into_iter()
                .flatten()
                .chain(given)
                .filter(|id| !opposite.contains(id) && has_job(file, id));
            all.cloned().collect::<BTreeSet<_>>().into_iter().collect()
        };
        // REPRO_REMOTE is this user's own setting, so only --remote goes into a driver.
        let remote = self.global.remote.as_ref().map(|_| settings::server(self.global)).transpose()?;
        let id_token = match self.arguments.id_token {
            Some(args::IdToken::Sandboxed) => IdToken::Sandboxed,
            Some(args::IdToken::Mixed) => IdToken::Mixed,
            Some(args::IdToken::None) => IdToken::None,
            None => old.map_or(IdToken::Sandboxed, |old| old.id_token),
        };
        let mut uses = old.map(|old| old.uses.clone()).unwrap_or_default();
        uses.extend(self.arguments.uses.clone());
        uses.retain(|_, git_ref| !git_ref.is_empty());
        Ok(Settings {
            uses,
            id_token,
            original: file.path.clone(),
            binary: self.binary(old, &actions)?,
            remote: remote.map_or(old.and_then(|old| old.remote.clone()), |given| given.map(String::from)),
            native: jobs(own.map(|own| &own.native), native, sandboxed),
            sandboxed: jobs(own.map(|own| &own.sandboxed), sandboxed, native),
            actions,
        })
    }

    /// Chooses the address and the checksum of the program that runners download.
    fn binary(&mut self, old: Option<&Settings>, actions: &str) -> Result<Binary> {
        let Init { binary_url, binary_sha256, check, .. } = self.arguments;
        let release = |actions: &str| {
            let (repository, tag) = actions.split_once('@').unwrap_or_default();
            format!("{}/{repository}/releases/download/{tag}/repro", repro_envs::defaults::GITHUB)
        };
        // An address that the user once chose stays. The default one follows `actions`.
        let chosen =
            old.filter(|old| old.binary.url != release(&old.actions)).map(|old| old.binary.url.clone());
        let url = binary_url.clone().or(chosen).unwrap_or_else(|| release(actions));
        let old = old.map(|old| &old.binary).filter(|old| old.url == url);
        let own = || {
            Binary::of_file(&url, &std::env::current_exe().map_err(cannot("find the path of this program"))?)
        };
        let binary = match (binary_sha256, old, self.binary.take().filter(|known| known.url == url)) {
            (Some(sha256), Some(old), _) if old.sha256.eq_ignore_ascii_case(sha256) => return Ok(old.clone()),
            (Some(sha256), ..) => return Ok(Binary::with_checksum(&url, sha256)),
            (_, Some(old), _) if binary_url.is_none() || *check => return Ok(old.clone()),
            (.., Some(known)) => known,
            // The driver is out of date, whatever the checksum.
            _ if *check => Binary::with_checksum(&url, ""),
            _ => match binary_url.as_deref().map(Binary::download) {
                Some(Err(Error::Machine(cause))) if let Some(old) = old => {
                    ui::warning(&format!("{cause}. Its pin stays as it is"));
                    old.clone()
                }
                Some(Err(Error::Machine(cause))) => {
                    ui::warning(&format!("{cause}. This very program is pinned instead"));
                    self.needs_upload = true;
                    own()?
                }
                Some(downloaded) => downloaded?,
                None => {
                    self.needs_upload = true;
                    own()?
                }
            },
        };
        Ok(self.binary.insert(binary).clone())
    }
}

/// Generates the drivers. A workflow in which nothing would run under repro gets none, unless the user named
/// it or it has one already.
fn plan<'a>(
    project: &Project,
    survey: &ProjectWorkflows,
    all: &[(&'a Arc<SourceFile>, Settings)],
    is_chosen: bool,
) -> Result<Vec<PlannedDriver<'a>>> {
    let existing = |original: &str| survey.existing.iter().find(|old| old.path == path_for(original));
    let mut planned: Vec<PlannedDriver> = Vec::new();
    // A driver may make its callers need one, so this goes on until no more are found.
    loop {
        let has_driver =
            |path: &str| existing(path).is_some() || planned.iter().any(|one| one.original.path == path);
        let settings_of = |path: &str| {
            let new =
                all.iter().find(|(original, _)| original.path == path).map(|(_, settings)| settings.clone());
            new.or_else(|| existing(path)?.settings.clone())
        };
        let others = Others { has_driver: &has_driver, settings_of: &settings_of };
        let mut next = Vec::new();
        for (original, settings) in all {
            let path = path_for(&original.path);
            let driver = survey.driver(original, settings, &others)?;
            let is_idle = driver.jobs.iter().all(|(_, way)| matches!(way, JobMode::Native(_)));
            let state = match existing(&original.path) {
                Some(old) if old.text == driver.text => State::Current,
                Some(_) => State::Changed,
                None if is_idle && !is_chosen && all.len() > 1 => continue,
                None if project.root.join(&path).symlink_metadata().is_ok() => {
                    return Err(Error::with_hint(
                        format!("{path} is there already, and is no driver"),
                        "rename it",
                    ));
                }
                None => State::New,
            };
            next.push(PlannedDriver { original, path, driver, state });
        }
        if next.len() == planned.len() {
            return Ok(next);
        }
        planned = next;
    }
}

fn document(PlannedDriver { original, path, driver, state }: &PlannedDriver) -> serde_json::Value {
    let job = |(id, way): &(String, JobMode)| match way {
        JobMode::Sandboxed => json!({"id": id, "runs": "sandboxed", "reason": null}),
        JobMode::Mixed => json!({"id": id, "runs": "mixed", "reason": null}),
        JobMode::Call(_) => json!({"id": id, "runs": "call", "reason": null}),
        JobMode::Native(why) => json!({"id": id, "runs": "native", "reason": why}),
    };
    json!({"path": path, "workflow": original.path, "state": state, "without_id_token": driver.without_id_token, "jobs": driver.jobs.iter().map(job).collect::<Vec<_>>()})
}

fn print(PlannedDriver { original, path, driver, state }: &PlannedDriver) {
    if *state == State::Current {
        return Out::Stdout.line(plain(&format!("{path} is up to date")));
    }
    let row = |(id, way): &(String, JobMode)| {
        let how = match way {
            JobMode::Sandboxed => plain("runs under repro"),
            JobMode::Mixed => {
                plain("runs under repro on Linux, and keeps its steps elsewhere and where repro.toml says")
            }
            JobMode::Call(called) => plain(&format!("calls {}", path_for(called))),
            JobMode::Native(why) => paint(DIM, &format!("keeps its steps ({why})")),
        };
        vec![plain(id), how]
    };
    let rows: Vec<_> = driver.jobs.iter().map(row).collect();
    Out::Stdout.line(format!(
        "Wrote {}, for {}\n{}",
        paint(BOLD, path),
        plain(&original.path),
        ui::table(&rows, "  ")
    ));
}

/// Says how to let the drivers' jobs in to a team's server.
fn server_steps(project: &Project, planned: &[PlannedDriver], settings: &Settings) -> Vec<String> {
    let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let name = project.origin.as_ref().map_or("URL".into(), |_| quoted(&project.id));
    let server = settings.remote.as_ref().map_or("SERVER".into(), |url| quoted(url.trim_end_matches('/')));
    let mut steps = vec![format!(
        "For a team's server, set the variable REPRO_REMOTE on GitHub. No secret is needed once the server trusts the \
         repository, whose ID `gh api repos/{{owner}}/{{repo}} --jq .id` prints:\n       \
         repro trust add --project {name} --repository-id ID --audience {server}"
    )];
    let lacking: Vec<&str> =
        planned.iter().flat_map(|one| &one.driver.without_id_token).map(String::as_str).collect();
    if !lacking.is_empty() {
        steps.push(format!(
            "These jobs get no ID token, since steps outside repro could then get one too: {}. They reach the server \
             only with the secret REPRO_TOKEN. See --id-token in the manual.",
            lacking.join(", ")
        ));
    }
    steps
}

fn print_next(project: &Project, planned: &[PlannedDriver], settings: &Settings, needs_upload: bool) {
    let is_started = |one: &&PlannedDriver| {
        one.original.workflow.iter().flat_map(|it| &it.triggers).any(|on| on.event != "workflow_call")
    };
    let disable = |one: &PlannedDriver| {
        let name = Path::new(&one.original.path).file_name().unwrap_or_default().to_string_lossy();
        format!("\n       gh workflow disable {}", shlex::try_quote(&name).unwrap_or_default())
    };
    let is_new = planned.iter().any(|one| one.state == State::New);
    let originals: String =
        planned.iter().filter(|one| one.state == State::New).filter(is_started).map(disable).collect();
    let program = std::env::current_exe().unwrap_or_default();
    let mut steps = Vec::new();
    if needs_upload {
        steps.push(format!(
            "Put {} at {}, or name another place with --binary-url.",
            program.display(),
            settings.binary.url
        ));
    }
    if is_new {
        steps.push(format!(
            "See that {} has repro's `actions` folder, or name another place with --actions.",
            settings.actions
        ));
    }
    if planned.iter().any(|one| one.state != State::Current) {
        steps.push("Run `repro lock`. Commit and push repro.lock and the drivers.".into());
    }
    if !originals.is_empty() {
        steps.push(format!("Disable the originals on GitHub, so that jobs do not run twice:{originals}"));
    }
    if planned.iter().any(|one| one.state != State::Current) && settings.id_token != IdToken::None {
        steps.extend(server_steps(project, planned, settings));
    } else if is_new {
        steps.push(
            "For a team's server, set the variable REPRO_REMOTE and the secret REPRO_TOKEN on GitHub.".into(),
        );
    }
    let text: String = (1..).zip(steps).map(|(number, step)| format!("\n  {number}. {step}")).collect();
    if !text.is_empty() {
        Out::Stdout.line(format!("\n{}{}", paint(BOLD, "Next:"), plain(&text)));
    }
    if is_new {
        Out::Stdout.line("\nTo leave, delete the drivers and enable the originals again.");
    }
}
