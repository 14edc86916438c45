//! `repro.toml`: what a project adds to its cells' environments.

mod native;
mod read;

use std::path::Path;
use std::sync::Arc;

use repro_containers::ImageSource;
use repro_core::{RequestSite, Result, SourceFile, absent_as_none};
use repro_envs::{AptSource, CudaVersion, Spec};
use repro_git::{Project, Revision};
use repro_workflow::expr::Context;
use repro_workflow::{Cell, Diagnostic, Span, Step, StepBody, Template, Value};

pub use self::native::LEFT_OUT;

pub const CONFIG_FILE: &str = "repro.toml";

/// Reads a file of the project.
pub type ReadFile<'r> = &'r dyn Fn(&Path) -> std::io::Result<Vec<u8>>;

pub struct Config {
    pub file: Arc<SourceFile>,
    tables: Vec<Table>,
    /// `[actions]`, which maps an action's name to a folder or to `skip`.
    pub actions: Vec<(String, String)>,
    /// `[images]`, which maps an image's name or a pattern to its replacement.
    pub images: Vec<(String, ImageSource)>,
    pub steps: Vec<DeclaredStep>,
}

/// One `[[step]]`.
#[derive(Clone)]
pub struct DeclaredStep {
    name: String,
    span: Span,
    /// The patterns of the step's input files, one on each line.
    pub inputs: String,
}

impl DeclaredStep {
    pub fn is_about(&self, step: &Step) -> bool {
        matches!(step.body, StepBody::Run { .. })
            && (step.id.as_ref() == Some(&self.name) || step.written_name == self.name)
    }
}

/// One `[[env]]`.
#[derive(Default)]
pub struct Table {
    when: Option<Template>,
    /// The keys that hold text, with their values. A list gives one entry for each item.
    values: Vec<(Key, Template)>,
    /// The source line and the path of the key file for each apt source.
    apt_sources: Vec<[Template; 2]>,
    vars: Vec<(String, Template)>,
    replace: Vec<(String, Template)>,
    pins: Option<bool>,
    native: Option<bool>,
    compiler_cache: Option<bool>,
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

/// The settings of `repro.toml` that apply to one cell.
#[derive(Clone, Default)]
pub struct Declared {
    pub spec: Spec,
    /// The image that the cell starts from instead of a base.
    pub image: Option<ImageSource>,
    pub skip: Vec<String>,
    pub vars: Vec<(String, String)>,
    /// Maps packages of environment files to `skip` or to a replacement. The last entry for a name wins.
    pub replace: Vec<(String, String)>,
    pub origins: Vec<RequestSite>,
    /// Whether steps' installs are held to the lock. The last table that says so counts.
    pub pins: Option<bool>,
    /// The cell is left to GitHub's own runners.
    pub is_native: bool,
}

impl Declared {
    pub fn start_from(&mut self, source: ImageSource) {
        match source {
            ImageSource::Base(base) => {
                self.spec.base = Some(base);
                self.image = None;
            }
            image => {
                self.spec.base = None;
                self.image = Some(image);
            }
        }
    }
}

/// Returns the context with `github.job` set, which GitHub does only for steps.
pub fn in_job<'c>(context: &Context<'c>, job: &str) -> Context<'c> {
    let mut github = match context.values.get("github") {
        Some(Value::Object(github)) => (**github).clone(),
        _ => Default::default(),
    };
    github.set("job", job);
    context.with("github", github)
}

impl Config {
    pub fn read(project: &Project, revision: &Revision) -> Result<Self> {
        Self::read_with(&|path| project.file(path, revision))
    }

    pub fn read_with(read: ReadFile) -> Result<Self> {
        let bytes = absent_as_none(read(CONFIG_FILE.as_ref()))?.unwrap_or_default();
        let source =
            repro_core::decode(bytes.as_slice(), CONFIG_FILE.as_ref(), repro_workflow::MAX_FILE_BYTES)?;
        let tables = read::tables(&source);
        let file = Arc::new(SourceFile::new(CONFIG_FILE.into(), source));
        let read::Contents { tables, actions, images, steps } = tables.map_err(|fault| file.error(fault))?;
        Ok(Self { tables, actions, images, steps, file })
    }

    /// Returns a warning for each `[[step]]` that matches none of these steps.
    pub fn unused_steps<'s>(
        &self,
        steps: impl Iterator<Item = &'s Step> + Clone,
    ) -> impl Iterator<Item = Diagnostic> {
        self.steps.iter().filter(move |declared| !steps.clone().any(|step| declared.is_about(step))).map(
            |declared| {
                Diagnostic::warning(
                    declared.span,
                    format!("no `run` step of these workflows has the id or name `{}`", declared.name),
                )
            },
        )
    }

    pub fn declared(&self, cell: &Cell, context: &Context, read: ReadFile) -> Result<Declared> {
        let context = in_job(context, &cell.job);
        let text = |template: &Template| {
            template.text(&context).map(|text| text.trim().to_owned()).map_err(|fault| self.file.error(fault))
        };
        let mut declared = Declared {
            spec: Spec { labels: cell.runs_on.clone(), ..Spec::default() },
            ..Declared::default()
        };
        // The other keys are skipped for a native cell, since its matrix may give them invalid values.
        if self.is_native(&context, &|_| false) == Some(true) {
            return Ok(Declared { is_native: true, ..declared });
        }
        for table in &self.tables {
            let holds = table.when.as_ref().map(|when| when.evaluate(&context)).transpose();
            if holds.map_err(|fault| self.file.error(fault))?.is_some_and(|value| !value.is_truthy()) {
                continue;
            }
            declared.pins = table.pins.or(declared.pins);
            declared.spec.compiler_cache = table.compiler_cache.unwrap_or(declared.spec.compiler_cache);
            for (key, template) in &table.values {
                let value = text(template)?;
                if !value.is_empty() {
                    self.apply(&mut declared, read, *key, value, template.span)?;
                }
            }
            for [line, key] in &table.apt_sources {
                let line = text(line)?;
                let key = read(text(key)?.as_ref())
                    .map_err(|error| self.file.error(Diagnostic::error(key.span, error.to_string())))?;
                if !line.is_empty() {
                    declared.spec.apt_sources.push(AptSource { line, key });
                }
            }
            for (written, pairs) in
                [(&table.vars, &mut declared.vars), (&table.replace, &mut declared.replace)]
            {
                for (name, value) in written {
                    let value = text(value)?;
                    if !value.is_empty() {
                        pairs.push((name.clone(), value));
                    }
                }
            }
        }
        declared.origins.extend(declared.spec.pip.origins.clone());
        Ok(declared)
    }

    fn apply(
        &self,
        declared: &mut Declared,
        read: ReadFile,
        key: Key,
        value: String,
        span: Span,
    ) -> Result<()> {
        let Declared { spec, skip, origins, .. } = &mut *declared;
        let place = self.file.place(span);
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
                spec.pip.add(&value, &place, Path::new(""), read)?;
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
