//! Drivers: workflows by which GitHub runs another workflow's cells under `repro`.
//!
//! A driver has its original's triggers and jobs. In place of a job's steps it installs `repro`, and calls
//! `repro ci run`, which reads the original. So a change to steps alone seldom changes the driver.

mod job;
mod native;
mod permissions;
mod settings;
mod steps;
pub mod terms;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use repro_core::{Error, Result, SourceFile, read_text};
use repro_git::{Project, Revision, WORKFLOWS};
use repro_plan::{Config, read_workflows};
use repro_workflow::{Job, JobBody, MAX_FILE_BYTES, Workflow, read_document, write_document};
use serde_json::{Map, Value as Json, json};

pub use self::native::JobMode;
pub use self::settings::{Binary, GITHUB_ACTIONS, IdToken, Settings, is_driver};

/// A driver's file name is this prefix followed by its original's.
const PREFIX: &str = "repro-";
const TOKEN: &str = "REPRO_TOKEN";

/// A project's workflows, and the drivers that it has.
pub struct ProjectWorkflows<'a> {
    project: &'a Project,
    config: Config,
    pub originals: Vec<Arc<SourceFile>>,
    /// Every workflow of the project, chosen or not.
    all: Vec<Arc<SourceFile>>,
    pub existing: Vec<Existing>,
}

/// Tells one driver about those of other workflows, by their originals' paths.
pub struct Others<'a> {
    pub has_driver: &'a dyn Fn(&str) -> bool,
    pub settings_of: &'a dyn Fn(&str) -> Option<Settings>,
}

/// A driver that the project has already.
pub struct Existing {
    /// The driver's path, relative to the project's root.
    pub path: String,
    /// The driver's text, with LF for line ends.
    pub text: String,
    /// The settings in the driver's heading, or `None` if that is damaged.
    pub settings: Option<Settings>,
}

/// A generated driver, with the way in which it runs each job.
pub struct Driver {
    pub text: String,
    pub jobs: Vec<(String, JobMode)>,
    /// The jobs that run under `repro` and get no ID token, so that only the secret lets them reach the server.
    pub without_id_token: Vec<String>,
}

/// A workflow that is being turned into a driver.
struct Original<'a> {
    survey: &'a ProjectWorkflows<'a>,
    file: &'a SourceFile,
    model: &'a Workflow,
    settings: &'a Settings,
}

/// Returns the path of the driver for the workflow at `original`.
pub fn path_for(original: &str) -> String {
    format!("{WORKFLOWS}/{PREFIX}{}", Path::new(original).file_name().unwrap_or_default().display())
}

impl<'a> ProjectWorkflows<'a> {
    /// Reads the `chosen` workflows, or all of them if none is chosen.
    pub fn of(project: &'a Project, chosen: &[PathBuf]) -> Result<Self> {
        let working_tree = Revision::default();
        let originals = read_workflows(project, chosen)?;
        if let Some(file) = originals.iter().find(|file| is_driver(&file.source)) {
            return Err(Error::with_hint(format!("{} is a driver", file.path), "name its original"));
        }
        if let Some(file) = originals.iter().find(|file| !is_within(project, &file.path)) {
            return Err(Error::input(format!(
                "{} is outside the project, so CI could not read it",
                file.path
            )));
        }
        let mut existing = Vec::new();
        for entry in fs::read_dir(project.root.join(WORKFLOWS)).into_iter().flatten() {
            let entry = entry?;
            if let Some(text) = read_text(&entry.path(), MAX_FILE_BYTES).ok().filter(|text| is_driver(text)) {
                let path = format!("{WORKFLOWS}/{}", entry.file_name().display());
                let text = text.replace("\r\n", "\n");
                existing.push(Existing { settings: Settings::read(&path, &text)?, path, text });
            }
        }
        existing.sort_by(|left, right| left.path.cmp(&right.path));
        // A chosen workflow may lie elsewhere, in a project that has no others.
        let all = if chosen.is_empty() {
            originals.clone()
        } else {
            read_workflows(project, &[]).unwrap_or_default()
        };
        Ok(Self { project, config: Config::read(project, &working_tree)?, originals, all, existing })
    }

    /// Returns the path of the first workflow's driver, if generating it again with the same settings would change it.
    pub fn outdated(&self) -> Option<&str> {
        let driver_of = |original: &str| self.existing.iter().find(|old| old.path == path_for(original));
        let file = self.originals.first()?;
        let old = driver_of(&file.path)?;
        let others = Others {
            has_driver: &|path| driver_of(path).is_some(),
            settings_of: &|path| driver_of(path)?.settings.clone(),
        };
        let new = self.driver(file, old.settings.as_ref()?, &others).ok()?;
        (new.text != old.text).then_some(&old.path)
    }

    /// Generates a workflow's driver.
    pub fn driver(&self, file: &Arc<SourceFile>, settings: &Settings, others: &Others) -> Result<Driver> {
        let root = read_document(&file.source).map_err(|fault| file.error(fault))?;
        let has_errors = || Error::input(format!("{} has errors", file.path));
        let model = file.workflow.as_ref().ok_or_else(has_errors)?;
        let Json::Object(mut document) = root else { return Err(has_errors()) };
        let original = Original { survey: self, file, model, settings };
        let ways: Vec<_> = model
            .jobs
            .iter()
            .map(|job| (job.id.value.clone(), original.way_of(job, others.has_driver)))
            .collect();
        let written = document.shift_remove("jobs").unwrap_or_default();
        let jobs = model.jobs.iter().zip(&ways).map(|(job, (id, way))| {
            let mut keys = written[id].as_object().cloned().unwrap_or_default();
            original.permit(&mut keys, document.get("permissions"), way, others);
            original.permit_checkout(job, &mut keys, document.get("permissions"), way);
            (id.clone(), Json::from(original.job(job, keys, way, &ways)))
        });
        let jobs: Map<String, Json> = jobs.collect();

        // Without a name, `github.workflow` is the file's path.
        if !document.contains_key("name") {
            document.shift_insert(0, "name".into(), json!(file.path));
        }
        if !ways.iter().any(|(_, way)| matches!(way, JobMode::Native(_) | JobMode::Mixed)) {
            document.retain(|key, _| key != "env" && key != "defaults");
        }
        if model.trigger("workflow_call").is_some() {
            original.declare_secrets(&mut document);
        }
        document.insert("jobs".into(), jobs.into());
        let text = settings.heading() + &write_document(&document);
        if text.len() > MAX_FILE_BYTES {
            return Err(Error::input(format!("the driver of {} would be larger than 1 MiB", file.path)));
        }
        let lacks_id_token = |way: &JobMode| {
            matches!(way, JobMode::Sandboxed | JobMode::Mixed) && !original.signs_in(way, others)
        };
        let without_id_token =
            ways.iter().filter(|(_, way)| lacks_id_token(way)).map(|(id, _)| id.clone()).collect();
        Ok(Driver { text, jobs: ways, without_id_token })
    }
}

fn is_within(project: &Project, path: &str) -> bool {
    fs::canonicalize(project.root.join(path)).map_or(true, |real| real.starts_with(&project.root))
}

impl Original<'_> {
    /// Declares the server's token as a secret, so that callers can pass it. Once a workflow declares secrets it can
    /// read no others, so those that it used to inherit are declared too.
    fn declare_secrets(&self, document: &mut Map<String, Json>) {
        let on = document.entry("on").or_insert(Json::Null);
        if !on.is_object() {
            *on = self.model.triggers.iter().map(|trigger| (trigger.event.clone(), Json::Null)).collect();
        }
        let declared = &mut on["workflow_call"]["secrets"];
        let known: Vec<String> = declared.as_object().into_iter().flat_map(Map::keys).cloned().collect();
        let jobs = self.model.jobs.iter().flat_map(|job| self.properties_read(job, "secrets"));
        for name in jobs.chain([TOKEN.into()]).collect::<BTreeSet<_>>() {
            if name != "GITHUB_TOKEN" && !known.iter().any(|known| known.eq_ignore_ascii_case(&name)) {
                declared[name] = json!({"required": false});
            }
        }
    }

    /// Returns, in upper case, the properties of `context` that the job or the workflow's `env` reads.
    fn properties_read(&self, job: &Job, context: &str) -> BTreeSet<String> {
        let of_workflow = self.model.env.iter().filter(|_| matches!(job.body, JobBody::Steps(_)));
        let names = of_workflow.chain([&job.written]).flat_map(|part| part.properties_of(context));
        names.map(|name| name.value.to_uppercase()).collect()
    }

    fn reads_all_of(&self, job: &Job, context: &str) -> bool {
        self.model.env.iter().chain([&job.written]).any(|part| part.reads_all_of(context))
    }
}
