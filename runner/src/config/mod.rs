//! `repro.toml`: what a project adds to its cells' environments.

mod native;
mod read;

use std::path::Path;
use std::sync::Arc;

use repro_envs::{AptSource, CudaVersion, Spec};
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, JobBody, Span, Step, StepBody, Template, Value};

pub use self::native::LEFT_OUT;
use crate::containers::ImageSource;
use crate::error::Origin;
use crate::git::Revision;
use crate::glob::absent_as_none;
use crate::{Plan, PlannedCell, Project, Result, WorkflowFile};

const FILE: &str = "repro.toml";

pub struct Config {
    pub file: Arc<WorkflowFile>,
    tables: Vec<Table>,
    /// `[actions]`: names, each with a folder or `skip`.
    pub actions: Vec<(String, String)>,
    /// `[images]`: names or patterns, each with its stand-in.
    pub images: Vec<(String, ImageSource)>,
    steps: Vec<DeclaredStep>,
}

/// One `[[step]]`.
pub struct DeclaredStep {
    name: String,
    span: Span,
    /// One pattern a line.
    pub inputs: String,
}

impl DeclaredStep {
    fn is_about(&self, step: &Step) -> bool {
        matches!(step.body, StepBody::Run { .. })
            && (step.id.as_ref() == Some(&self.name) || step.written_name == self.name)
    }
}

/// One `[[env]]`.
#[derive(Default)]
pub struct Table {
    when: Option<Template>,
    /// Each key's values, a list's one by one.
    values: Vec<(Key, Template)>,
    /// The line and the key file of each.
    apt_sources: Vec<[Template; 2]>,
    vars: Vec<(String, Template)>,
    replace: Vec<(String, Template)>,
    pins: Option<bool>,
    native: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Base,
    Apt,
    Gcc,
    Clang,
    Cuda,
    CudaPath,
    Conda,
    Channels,
    Python,
    Pip,
    Skip,
}

/// All that applies to one cell.
#[derive(Default)]
pub struct Declared {
    pub spec: Spec,
    /// What it starts from instead of a base.
    pub image: Option<ImageSource>,
    pub skip: Vec<String>,
    pub vars: Vec<(String, String)>,
    /// Packages of environment files, each with `skip` or what stands in for it. The last for a name counts.
    pub replace: Vec<(String, String)>,
    pub origins: Vec<Origin>,
    /// Whether steps' installs are held to the lock. The last table that says so counts.
    pub pins: Option<bool>,
    /// The cell is left to GitHub's own runners.
    pub is_native: bool,
}

impl Declared {
    pub fn start_from(&mut self, source: ImageSource) {
        (self.spec.base, self.image) = match source {
            ImageSource::Base(base) => (Some(base), None),
            image => (None, Some(image)),
        };
    }
}

/// The context with `github.job`, which GitHub gives only to steps.
pub fn in_job<'c>(context: &Context<'c>, job: &str) -> Context<'c> {
    let mut github = match context.values.get("github") {
        Some(Value::Object(github)) => (**github).clone(),
        _ => Default::default(),
    };
    github.set("job", job);
    context.with("github", github)
}

impl Config {
    pub fn of_record(actions: Vec<(String, String)>) -> Self {
        let file = WorkflowFile {
            path: FILE.into(),
            source: String::new(),
            workflow: None,
            diagnostics: Vec::new(),
        };
        Self { file: file.into(), tables: Vec::new(), actions, images: Vec::new(), steps: Vec::new() }
    }

    pub fn read(project: &Project, revision: &Revision) -> Result<Self> {
        let bytes = absent_as_none(project.file(FILE.as_ref(), revision))?.unwrap_or_default();
        let source = crate::project::decode(bytes.as_slice(), FILE.as_ref(), repro_workflow::MAX_FILE_BYTES)?;
        let tables = read::tables(&source);
        let file =
            Arc::new(WorkflowFile { path: FILE.into(), source, workflow: None, diagnostics: Vec::new() });
        let read::Contents { tables, actions, images, steps } = tables.map_err(|fault| file.error(fault))?;
        Ok(Self { tables, actions, images, steps, file })
    }

    pub fn step(&self, step: &Step) -> Option<&DeclaredStep> {
        self.steps.iter().find(|declared| declared.is_about(step))
    }

    /// A warning for each `[[step]]` that is about no script of the plan's workflows.
    pub fn unused_steps(&self, plan: &Plan) -> impl Iterator<Item = Diagnostic> {
        let steps = plan.cells.iter().flat_map(|cell| match &cell.job().body {
            JobBody::Steps(body) => body.steps.as_slice(),
            JobBody::Call(_) => &[],
        });
        self.steps.iter().filter(move |declared| !steps.clone().any(|step| declared.is_about(step))).map(
            |declared| {
                Diagnostic::warning(
                    declared.span,
                    format!("no `run` step of these workflows has the id or name `{}`", declared.name),
                )
            },
        )
    }

    pub fn declared(&self, plan: &Plan, cell: &PlannedCell, context: &Context) -> Result<Declared> {
        let context = in_job(context, &cell.cell.job);
        let text = |template: &Template| {
            template.text(&context).map(|text| text.trim().to_owned()).map_err(|fault| self.file.error(fault))
        };
        let mut declared = Declared {
            spec: Spec { labels: cell.cell.runs_on.clone(), ..Spec::default() },
            ..Declared::default()
        };
        // What the other keys make of such a cell's matrix need not be valid.
        if self.is_native(&context, &|_| false) == Some(true) {
            return Ok(Declared { is_native: true, ..declared });
        }
        for table in &self.tables {
            let holds = table.when.as_ref().map(|when| when.evaluate(&context)).transpose();
            if holds.map_err(|fault| self.file.error(fault))?.is_some_and(|value| !value.is_truthy()) {
                continue;
            }
            declared.pins = table.pins.or(declared.pins);
            for (key, template) in &table.values {
                let value = text(template)?;
                if !value.is_empty() {
                    self.apply(&mut declared, plan, *key, value, template.span)?;
                }
            }
            for [line, key] in &table.apt_sources {
                let (line, path) = (text(line)?, text(key)?);
                let read = plan.project.file(path.as_ref(), &plan.revision);
                let key =
                    read.map_err(|error| self.file.error(Diagnostic::error(key.span, error.to_string())))?;
                declared.spec.apt_sources.extend((!line.is_empty()).then_some(AptSource { line, key }));
            }
            for (written, pairs) in
                [(&table.vars, &mut declared.vars), (&table.replace, &mut declared.replace)]
            {
                for (name, value) in written {
                    pairs.extend(Some((name.clone(), text(value)?)).filter(|(_, value)| !value.is_empty()));
                }
            }
        }
        declared.origins.extend(declared.spec.pip.origins.clone());
        Ok(declared)
    }

    fn apply(&self, declared: &mut Declared, plan: &Plan, key: Key, value: String, span: Span) -> Result<()> {
        let (Declared { spec, skip, origins, .. }, place) = (&mut *declared, self.file.place(span));
        let fault = |expected: &str| Diagnostic::error(span, format!("expected {expected}, found `{value}`"));
        let refuse = |expected: &str| self.file.error(fault(expected));
        let major = || {
            value
                .split('.')
                .next()
                .and_then(|major| major.parse().ok())
                .ok_or_else(|| refuse("a major version such as 12"))
        };
        match key {
            Key::Gcc | Key::Clang | Key::Cuda | Key::Python => {
                origins.push((format!("{} {value}", read::name_of(key)), place.clone()))
            }
            Key::Apt | Key::Conda => origins.push((value.clone(), place.clone())),
            _ => {}
        }
        match key {
            Key::Base => {
                declared.start_from(read::source(&value, span).map_err(|fault| self.file.error(fault))?)
            }
            Key::Gcc => spec.gcc = Some(major()?),
            Key::Clang => spec.clang = Some(major()?),
            Key::Cuda => {
                spec.cuda = Some(CudaVersion::parse(&value).ok_or_else(|| refuse("a version such as 12.4"))?)
            }
            Key::Python => spec.python = Some(value),
            Key::CudaPath if !value.starts_with('/') => return Err(refuse("an absolute path")),
            Key::CudaPath => spec.cuda_path = Some(value.trim_end_matches('/').into()),
            Key::Apt if value.starts_with('-') || value.contains([' ', '/']) => {
                return Err(refuse("NAME or NAME=VERSION"));
            }
            Key::Apt => spec.apt.push(value),
            Key::Conda => spec.conda.push(value),
            Key::Channels => spec.channels.get_or_insert_default().push(value),
            Key::Skip => skip.push(value),
            Key::Pip => {
                spec.pip
                    .add(&value, &place, Path::new(""), &|path| plan.project.file(path, &plan.revision))?;
                if let Some(local) = spec.pip.local.first() {
                    let error = Diagnostic::error(
                        span,
                        format!("`{local}` is not from an index, so it cannot be pinned"),
                    );
                    return Err(self.file.error(error.hint("install it in a step")));
                }
            }
        }
        Ok(())
    }
}
