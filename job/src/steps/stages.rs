//! JavaScript and Docker actions, with their `pre`, `main` and `post`.

use repro_builtins::{ActionLocation, Served};
use repro_containers::Launch;
use repro_core::{Event, Limits, Result, StepError, StepResult};
use repro_model::{Level, Outcome, StepRecord};
use repro_workflow::{DockerAction, Object, Runs, Step};

use super::{DueStep, LoadedAction, PostStep, PostWork, StepRunner};
use crate::effects::Effects;
use crate::handler::{Handler, Program, Stage};
use crate::state::Variables;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Identifies this use of an action among all of the job's.
    fn owner(&self, position: usize, step: &Step) -> String {
        let outer: Vec<usize> = self.state.scopes.iter().map(|outer| outer.start).collect();
        format!("{position} {outer:?} {}", step.span.start)
    }

    /// `hook` is the script of the action's `pre` or `post`. `None` stands for its main part.
    pub(super) fn prepare_stage(
        &mut self,
        step: &Step,
        action: &LoadedAction,
        hook: Option<&str>,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult<Launch> {
        let env = self.state.env_with(self.own_env(step)?);
        let inputs = self.inputs_of(step, action, &env)?;
        self.warn_of_empty_hashes(effects)?;
        let variable = |name: &str| format!("INPUT_{}", name.replace(' ', "_").to_uppercase());
        let mut own: Variables =
            inputs.iter().map(|(name, value)| (variable(name), value.text().into())).collect();
        // As on GitHub, only a composite action sets the path.
        let of_action = action.github().into_iter().filter(|(name, _)| *name != "action_path");
        own.extend(of_action.map(|(name, value)| (format!("GITHUB_{}", name.to_uppercase()), value)));
        let state = &self.uses.entry(effects.owner.clone()).or_default().state;
        own.extend(state.iter().map(|(name, value)| (format!("STATE_{name}"), value.clone())));
        let program = match &action.definition.action.runs {
            Runs::Node { version, main, .. } => {
                Program::Node { version: *version, script: action.folder.join(hook.unwrap_or(main)) }
            }
            Runs::Docker(docker) => self.docker_program(action, docker, hook, &inputs, &env)?,
            Runs::Composite { .. } => return Err(StepError::failed("a composite action has no stages")),
        };
        self.with_handler(effects, limits, |handler, step| {
            handler.prepare_stage(Stage { program, env, own }, step)
        })
    }

    fn docker_program(
        &self,
        action: &LoadedAction,
        docker: &DockerAction,
        hook: Option<&str>,
        inputs: &Object,
        env: &Variables,
    ) -> StepResult<Program> {
        let evaluated = self.with_context(env, |context| {
            let context = &context.with("inputs", inputs.clone());
            let arguments = docker.args.as_ref().map(|args| args.evaluate(context)).transpose()?;
            Ok((arguments, docker.env.as_ref().map(|env| env.pairs(context)).transpose()?))
        });
        let (arguments, env) = evaluated.map_err(|fault| action.definition.file.error(fault))?;
        let input =
            |name| inputs.get(name).map(|value| value.text().into_owned()).filter(|text| !text.is_empty());
        let arguments = match arguments {
            Some(list) => list.leaves().iter().map(|word| word.text().into()).collect(),
            None => shlex::split(&input("args").unwrap_or_default())
                .ok_or(StepError::failed("a quote in `args` is not closed"))?,
        };
        Ok(Program::Docker {
            image: docker.image.clone(),
            folder: action.folder.clone(),
            entrypoint: hook.map(String::from).or(docker.entrypoint.clone()).or(input("entrypoint")),
            arguments,
            env: env.unwrap_or_default(),
        })
    }

    /// As on GitHub, every `pre` runs before the first step. What it prints is in the log of its own step.
    pub(super) fn run_pre_scripts(&mut self, position: usize, step: &Step) -> Result<()> {
        let Some(Served::Files(location)) = self.spec.served(step) else { return Ok(()) };
        let is_out = self.spec.why_skipped(step).is_some() || step.condition.never_holds(&self.spec.context);
        let is_local = matches!(location, ActionLocation::Workspace(_));
        if is_out || is_local || self.handler.lacks_action(&location) || self.limits.stop().is_some() {
            return Ok(());
        }
        // A fault shows again when the step is reached.
        let Ok(action) = self.load(step, location) else { return Ok(()) };
        if action.definition.steps().is_empty() {
            return self.run_pre(position, step, &action, self.limits);
        }
        if self.enter_scope(step, &action).is_ok() {
            action.definition.steps().iter().try_for_each(|inner| self.run_pre_scripts(position, inner))?;
            self.state.scopes.pop();
        }
        Ok(())
    }

    fn run_pre(
        &mut self,
        position: usize,
        step: &Step,
        action: &LoadedAction,
        limits: Limits<'a>,
    ) -> Result<()> {
        let [Some(pre), _] = action.definition.action.runs.hooks() else { return Ok(()) };
        let owner = self.owner(position, step);
        let holds = self.with_context(&self.state.env(), |context| pre.condition.holds_as_written(context));
        let was_offered =
            std::mem::replace(&mut self.uses.entry(owner.clone()).or_default().has_offered_pre, true);
        if was_offered || holds == Ok(false) {
            return Ok(());
        }
        let mut effects = self.begin_within(position);
        let mut record = StepRecord::skipped(None, "pre".into());
        self.log.report(Event::StepStarted(&self.log.masker.mask(&format!("Pre {}", step.written_name))));
        self.handler.begin_pre(position);
        effects.owner.clone_from(&owner);
        self.leave_post(&step.written_name, step, action, &owner);
        let launch = match holds {
            Ok(_) => self.prepare_stage(step, action, Some(&pre.script), limits, &mut effects),
            Err(fault) => Err(action.definition.file.error(fault).into()),
        };
        let ended =
            self.with_handler(&mut effects, limits, |handler, step| handler.launch(&launch?, false, step));
        self.conclude(&mut record, &effects, ended)?;
        self.pass_on(&record, &effects);
        let failure =
            (record.outcome == Outcome::Failure).then(|| format!("the action's {}", record.failure()));
        self.uses.entry(owner).or_default().pre = Some((effects, failure));
        Ok(())
    }

    /// A `post` is due once `pre` or `main` has begun. It sees the scopes of the later one.
    fn leave_post(&mut self, name: &str, step: &Step, action: &LoadedAction, owner: &str) {
        let [_, Some(hook)] = action.definition.action.runs.hooks() else { return };
        let work = PostWork::Stage {
            hook: hook.clone(),
            step: step.clone().into(),
            action: action.clone().into(),
            scopes: self.state.scopes.clone(),
            owner: owner.into(),
        };
        let post = PostStep { name: name.into(), work };
        let position = *self.uses.entry(owner.into()).or_default().post.get_or_insert(self.posts.len());
        match self.posts.get_mut(position) {
            Some(of_pre) => *of_pre = post,
            None => self.posts.push(post),
        }
    }

    /// Runs the main part of an action, after its `pre` if that has not had its turn.
    pub(super) fn run_stages(
        &mut self,
        due: DueStep<'_, 'a>,
        action: &LoadedAction,
        effects: &mut Effects,
    ) -> StepResult {
        let step = due.step;
        let [pre, _] = action.definition.action.runs.hooks();
        effects.owner = self.owner(effects.step, step);
        if pre.is_some() && matches!(action.location, ActionLocation::Workspace(_)) {
            let warning = "as on GitHub, the `pre` of a local action does not run";
            effects.annotate(Level::Warning, warning, None, &mut self.log)?;
        } else {
            // An action within a local one is found only now. Its `pre` points the step's files at its own.
            let name = self.state.github("action");
            self.run_pre(effects.step, step, action, due.limits).map_err(StepError::Fatal)?;
            self.state.begin_step(&name, effects);
        }
        let of_pre = self.uses.get_mut(&effects.owner).and_then(|owner| owner.pre.take());
        let (shown, failure) = of_pre.unwrap_or_default();
        effects.absorb(shown);
        let launch = self.prepare_stage(step, action, None, due.limits, effects)?;
        self.leave_post(due.name, step, action, &effects.owner);
        if let Some(failure) = failure {
            return Err(StepError::Failed(failure));
        }
        let is_background = self.is_background(step);
        self.with_handler(effects, due.limits, |handler, step| handler.launch(&launch, is_background, step))
    }
}
