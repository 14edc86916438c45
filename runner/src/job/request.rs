//! One cell that is about to run, and what is known before it does.

use repro_envs::Base;
use repro_model::StepRecord;
use repro_sandbox::Network;
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, JobBody, Object, Origin, Step, StepBody, StepsJob, Value, check_labels};

use crate::actions::{Definition, Place, Served, retired, served, served_in_format_1};
use crate::config::Declared;
use crate::containers::{Container, ImageSource};
use crate::git::Source;
use crate::gpus::{Driver, grant};
use crate::output::Masker;
use crate::recorded::Repeat;
use crate::{Error, Plan, PlannedCell, Result, Runner, Secrets, github, named};

/// For the image of a service, the conda package that has its server.
const SERVERS: [(&str, &str); 8] = [
    ("postgres", "postgresql"),
    ("mysql", "mysql-server"),
    ("mariadb", "mysql-server"),
    ("redis", "redis-server"),
    ("mongo", "mongodb"),
    ("rabbitmq", "rabbitmq-server"),
    ("minio", "minio-server"),
    ("nginx", "nginx"),
];

pub struct Request<'a> {
    pub runner: &'a Runner<'a>,
    pub source: &'a Source<'a>,
    pub cell: PlannedCell,
    /// The workflow's contexts, with `needs`, `matrix` and `strategy`.
    pub context: Context<'static>,
    /// What `repro.toml` says about the cell, and what its steps name.
    pub declared: Declared,
    /// In a called workflow that does not inherit them, its secrets.
    pub passed_secrets: Option<Secrets>,
    pub container: Option<Container>,
    /// The run that this one replays or resumes.
    pub repeat: Option<&'a Repeat<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(runner: &'a Runner, source: &'a Source, cell: PlannedCell, context: &Context) -> Result<Self> {
        let context = with_matrix(context, &cell)
            .with("runner", github::runner_context(context, &cell.cell.runs_on))
            .with("job", github::job_context(runner, &cell, context));
        let declared = runner.plan.config.declared(runner.plan, &cell, &context)?;
        let passed_secrets = cell.workflow.passed_secrets(&runner.options.secrets)?;
        let mut request =
            Self { runner, source, cell, context, declared, passed_secrets, container: None, repeat: None };
        request.container = request.read_container()?;
        if let Some(Container { image, .. }) = &request.container {
            let stand_in = ImageSource::stand_in(&runner.plan.config.images, image).cloned();
            request.declared.start_from(stand_in.unwrap_or(ImageSource::Registry(image.clone())));
        }
        let mut spec = std::mem::take(&mut request.declared.spec);
        let is_own = |place: &Place| !matches!(place, Place::Remote { .. });
        named::add_to(&mut spec, &request, &mut |place| {
            is_own(place).then(|| Definition::peek(runner, place).ok()?)?
        });
        request.declared.spec = spec;
        Ok(request)
    }

    /// Whether it repeats a run of 0.1.0, and so must follow that release's rules.
    pub fn repeats_format_1(&self) -> bool {
        self.repeat.is_some_and(|repeat| repeat.of.record.format == 1)
    }

    pub fn error(&self, diagnostic: Diagnostic) -> Error {
        self.cell.file().error(diagnostic)
    }

    pub fn body(&self) -> Result<&StepsJob> {
        match &self.cell.job().body {
            JobBody::Steps(body) => Ok(body),
            JobBody::Call(call) => {
                let error = Diagnostic::error(
                    call.uses.span,
                    "the cells of this workflow are known only when it runs",
                );
                Err(self.error(
                    error.hint("`repro build` runs it, and `repro shell RUN` then opens any of its runs"),
                ))
            }
        }
    }

    pub fn secrets(&self) -> &Secrets {
        self.passed_secrets.as_ref().unwrap_or(&self.runner.options.secrets)
    }

    pub fn served(&self, step: &Step) -> Option<Served> {
        let StepBody::Uses { action, .. } = &step.body else { return None };
        let serve = if self.repeats_format_1() { served_in_format_1 } else { served };
        Some(serve(&action.value, &self.runner.plan.config.actions))
    }

    /// The nearest `cache-mode`: the job's, its workflow's, or a caller's.
    pub fn cache_mode(&self) -> Option<String> {
        let mut cells =
            std::iter::successors(Some(&self.cell), |cell| Some(&cell.workflow.caller.as_ref()?.cell));
        match self.repeat {
            Some(repeat) => repeat.of.inputs.cache_mode.clone(),
            None => cells
                .find_map(|cell| cell.job().cache_mode.clone().or(cell.workflow.model().cache_mode.clone())),
        }
    }

    pub fn read_container(&self) -> Result<Option<Container>> {
        let Some((body, written)) = self.body().ok().and_then(|body| Some((body, body.container.as_ref()?)))
        else {
            return Ok(None);
        };
        let context = self.context.with("secrets", self.secrets().context());
        let env = self.cell.workflow.model().env.iter().chain(&body.env);
        let env: Object = env.flat_map(|env| env.pairs(&context).unwrap_or_default()).collect();
        let value = written.evaluate(&context.with("env", env)).map_err(|fault| self.error(fault))?;
        let masker = self.masker()?;
        Container::read(&value, self.repeats_format_1())
            .map_err(|fault| self.error(Diagnostic::error(written.span, masker.mask(&fault))))
    }

    /// Each service with its image.
    pub fn services(&self) -> Result<Vec<[String; 2]>> {
        let services = self.body()?.services.as_ref().map(|services| services.evaluate(&self.context));
        Ok(match services.transpose().map_err(|fault| self.error(fault))? {
            Some(Value::Object(each)) => each
                .iter()
                .filter_map(|(name, service)| Some([name.into(), Container::image_of(service)?]))
                .collect(),
            _ => Vec::new(),
        })
    }

    /// The GPUs that the cell gets. One that is repeated asks for them if it had any.
    pub fn gpus(&self) -> Result<Option<Driver>> {
        let asks = match self.repeat {
            Some(repeat) => !repeat.of.inputs.host.gpus.is_empty(),
            None => self.container.as_ref().is_some_and(|container| container.wants_gpus),
        };
        grant(self.runner.options.gpus.as_ref(), asks.then_some(self.cell.cell.id.as_str()))
    }

    /// Fails if the cell needs another machine, or something that is not supported.
    pub fn check_runnable(&self) -> Result<()> {
        let (body, cell) = (self.body()?, &self.cell.cell);
        let refuse = |span, message: String| Err(self.error(Diagnostic::error(span, message)));
        if cell.origin == Origin::AwaitsNeeds {
            return refuse(
                self.cell.job().id.span,
                "this job's matrix is known only after its `needs` have run".into(),
            );
        }
        if cell.runs_on.is_empty() {
            let advice = if body.runs_on.reads("inputs") { ": pass its input with --input" } else { "" };
            return refuse(body.runs_on.span, format!("`runs-on` is empty for {}{advice}", cell.id));
        }
        if let Some(reason) = self.cell.why_not_runnable() {
            return refuse(body.runs_on.span, format!("{} {reason}", cell.id));
        }
        if self.declared.is_native {
            return refuse(self.cell.job().id.span, format!("{} {}", cell.id, crate::config::LEFT_OUT));
        }
        if let Some((container, written)) = self.container.as_ref().zip(body.container.as_ref())
            && let Some(option) = container.unsupported.first()
        {
            let message =
                format!("the option `{option}` is not supported, and the job might end otherwise without it");
            return refuse(written.get("options").unwrap_or(written).span, self.masker()?.mask(&message));
        }
        let services = self.services()?;
        if let Some(([name, image], written)) = services.first().zip(body.services.as_ref()) {
            let program =
                image.rsplit('/').next().and_then(|last| last.split([':', '@']).next()).unwrap_or_default();
            let remedy = match SERVERS.iter().find(|(start, _)| program.starts_with(start)) {
                Some((_, package)) => format!("add `conda = [\"{package}\"]` under [[env]] in repro.toml"),
                None => "add its conda-forge package to `conda` under [[env]] in repro.toml".into(),
            };
            let error = Diagnostic::error(
                written.span,
                format!("`services` are not supported, and this job has `{name}` ({image})"),
            );
            return Err(self.error(error.hint(format!("{remedy}, and let a step start the server instead"))));
        }
        Ok(())
    }

    /// Warnings about what runs here, and would not on GitHub: its runner's label, and retired actions.
    pub fn refused_by_github(&self) -> Result<Vec<Diagnostic>> {
        let body = self.body()?;
        let label = check_labels(&self.cell.cell.runs_on, body.runs_on.span);
        Ok(label.into_iter().chain(retired(&body.steps, self.cell.file())).collect())
    }

    pub fn base(&self) -> Base {
        self.declared.spec.base()
    }

    pub fn network(&self) -> Network {
        if self.runner.options.network.is_hosts { Network::Host } else { Network::Gateway }
    }

    /// What it starts from, as `base` is written.
    pub fn start(&self) -> String {
        let own = || self.declared.image.as_ref().map_or(self.base().to_string(), ToString::to_string);
        self.repeat.map_or_else(own, |repeat| repeat.of.record.base.clone())
    }

    /// The refs whose caches the cell may read, in order.
    pub fn cache_scopes(&self) -> Vec<String> {
        self.cell.cache_scopes()
    }

    /// Whether it is other than what CI would run for its commit.
    pub fn is_private(&self) -> bool {
        let options = self.runner.options;
        self.source.edits.is_any || !options.skip.is_empty() || options.pins.policy.as_of.is_some()
    }

    /// A masker that knows the run's secrets.
    pub fn masker(&self) -> Result<Masker> {
        let mut masker = Masker::default();
        self.runner
            .options
            .secrets
            .values()
            .chain(self.passed_secrets.iter().flat_map(Secrets::values))
            .try_for_each(|secret| masker.add(secret))
            .map_err(Error::input)?;
        Ok(masker)
    }

    /// Why the step is left out, if it is.
    pub fn why_skipped(&self, step: &Step) -> Option<String> {
        if let Some(Served::Skipped(why)) = self.served(step) {
            return Some(why);
        }
        self.why_named(step)
    }

    /// Whether the user chose to go without the step.
    pub fn is_left_out(&self, step: &Step) -> bool {
        self.served(step).is_some_and(|served| served.is_skipped_by_user()) || self.why_named(step).is_some()
    }

    /// Whether the step is skipped although nobody asked for that, and so must not change the job's result.
    pub fn is_skipped_by_default(&self, step: &Step) -> bool {
        matches!(self.served(step), Some(Served::Skipped(_)))
            && !self.is_left_out(step)
            && !self.repeats_format_1()
    }

    /// The list of steps to skip that names this one, if any does.
    fn why_named(&self, step: &Step) -> Option<String> {
        // Only the job's own steps can be named, not those within its actions.
        self.body().ok()?.steps.element_offset(step)?;
        let declared =
            if self.repeat.is_some() { "left out of the recorded run" } else { "skipped by repro.toml" };
        let lists = [("--skip", &self.runner.options.skip), (declared, &self.declared.skip)];
        let mut lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        lists
            .find(|(_, list)| names(&self.cell, step, &self.context).iter().any(|name| list.contains(name)))
            .map(|(why, _)| why.into())
    }

    /// A short way to name the step at this position that means no other, here and in its record.
    pub fn handle(&self, position: usize, ran: &StepRecord) -> Option<String> {
        let all = step_names(self.runner.plan, &self.cell);
        let is_unique =
            |name: &&String| name.len() <= 40 && all.iter().filter(|names| names.contains(name)).count() == 1;
        let names = all.get(position)?;
        ran.id
            .iter()
            .chain([&ran.name])
            .filter(|name| names.contains(name))
            .find(is_unique)
            .or(names.last())
            .cloned()
    }

    /// The position of the one step that a user calls so.
    pub fn position_of(&self, wanted: &str) -> Result<usize> {
        let names = step_names(self.runner.plan, &self.cell);
        let mut found = (0..names.len()).filter(|index| names[*index].iter().any(|name| name == wanted));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(Error::with_hint(
                format!("several steps are called `{wanted}`"),
                format!("give its number, such as {} or {}", first + 1, second + 1),
            )),
            (first, _) => first.ok_or_else(|| crate::graph::no_such_step(wanted, &names.concat())),
        }
    }

    /// `github.run_id` and `github.run_number`.
    pub fn build(&self) -> (u32, u64) {
        let own = || self.cell.workflow.build.get().map_or((0, 0), |(run, number)| (run.number(), *number));
        self.repeat.map_or_else(own, |repeat| repeat.of.inputs.build)
    }

    /// The step's id or name, ready to paste into a shell.
    pub fn quoted_name(&self, step: &Step) -> String {
        shlex::try_quote(step.id.as_ref().unwrap_or(&step.written_name)).unwrap_or_default().into()
    }
}

pub fn with_matrix(context: &Context, cell: &PlannedCell) -> Context<'static> {
    Context::new(context.values.clone())
        .with("matrix", cell.cell.matrix.clone())
        .with("strategy", cell.cell.strategy.clone())
}

/// For each of the cell's steps, what a user may call it.
pub fn step_names(plan: &Plan, cell: &PlannedCell) -> Vec<Vec<String>> {
    let JobBody::Steps(body) = &cell.job().body else { return Vec::new() };
    let context = with_matrix(&plan.context(&cell.workflow, &plan.revision.sha), cell);
    body.steps.iter().map(|step| names(cell, step, &context)).collect()
}

/// Its id, its name as shown and as written, and its number.
fn names(cell: &PlannedCell, step: &Step, context: &Context) -> Vec<String> {
    let steps = if let JobBody::Steps(body) = &cell.job().body { body.steps.as_slice() } else { &[] };
    let number =
        steps.iter().position(|other| std::ptr::eq(other, step)).map(|index| (index + 1).to_string());
    step.id
        .clone()
        .into_iter()
        .chain([display_name(step, context), step.written_name.clone()])
        .chain(number)
        .collect()
}

/// The name that GitHub shows for a step, on one line.
pub fn display_name(step: &Step, context: &Context) -> String {
    let name = step.name.as_ref().and_then(|name| name.text(context).ok()).unwrap_or_default();
    name.trim().lines().next().unwrap_or(&step.written_name).into()
}
