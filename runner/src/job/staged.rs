//! JavaScript and Docker actions, with their `pre`, `main` and `post`.

use repro_model::{Level, Outcome, StepRecord};
use repro_workflow::{Object, Runs, Step};

use super::action_files::Loaded;
use super::effects::Effects;
use super::limits::Limits;
use super::post::{Pending, When};
use super::process::Launch;
use super::state::Variables;
use super::step::Due;
use super::{Job, StepError, StepResult};
use crate::actions::{Place, Served};
use crate::{Event, Result};

/// One use of an action, between its stages.
#[derive(Default)]
pub struct Staged {
    pub state: Variables,
    /// Its position among the job's post steps.
    post: Option<usize>,
    /// What its `pre` has to show, and how that failed if it did.
    early: Option<(Effects, Option<String>)>,
}

/// One stage that is about to run.
pub struct Stage<'s, 'a> {
    pub loaded: &'s Loaded,
    /// That of a hook.
    pub script: Option<&'s str>,
    pub inputs: Object,
    /// The step's `env` context, and the variables of the inputs and the state.
    pub env: Variables,
    pub own: Variables,
    pub limits: Limits<'a>,
    pub step: usize,
}

impl<'a> Job<'a> {
    /// Names this use of an action among all of the job's.
    fn owner(&self, position: usize, step: &Step) -> String {
        format!(
            "{position} {:?} {}",
            self.state.scopes.iter().map(|outer| outer.start).collect::<Vec<_>>(),
            step.span.start
        )
    }

    /// `script` is that of a hook, or `None` for the action's main part.
    fn stage(
        &mut self,
        step: &Step,
        loaded: &Loaded,
        script: Option<&str>,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult<Launch> {
        let env = self.state.env_with(self.own_env(step)?);
        let inputs = self.inputs_of(step, loaded, &env)?;
        self.warn_of_empty_hashes(effects)?;
        let variable = |name: &str| format!("INPUT_{}", name.replace(' ', "_").to_uppercase());
        let mut own: Variables =
            inputs.iter().map(|(name, value)| (variable(name), value.text().into())).collect();
        // As on GitHub, only a composite action sets the path.
        let of_action = loaded.github().into_iter().filter(|(name, _)| *name != "action_path");
        own.extend(of_action.map(|(name, value)| (format!("GITHUB_{}", name.to_uppercase()), value)));
        let state = &self.actions.staged.entry(effects.owner.clone()).or_default().state;
        own.extend(state.iter().map(|(name, value)| (format!("STATE_{name}"), value.clone())));
        let stage = Stage { loaded, script, inputs, env, own, limits, step: effects.step };
        match &loaded.definition.action.runs {
            Runs::Node { version, main, .. } => self.javascript(*version, main, stage).map(Launch::from),
            Runs::Docker(action) => self.contained(action, stage),
            Runs::Composite { .. } => Err(StepError::failed("a composite action has no stages")),
        }
    }

    /// As on GitHub, every `pre` runs before the first step. What it prints is in the log of its own step.
    pub(super) fn run_pre_scripts(&mut self, position: usize, step: &Step) -> Result<()> {
        let Some(Served::Files(place)) = self.request.served(step) else { return Ok(()) };
        let is_out =
            self.request.why_skipped(step).is_some() || step.condition.never_holds(&self.request.context);
        if is_out
            || matches!(place, Place::Workspace(_))
            || self.actions.lacks(&place)
            || self.limits.stop().is_some()
        {
            return Ok(());
        }
        // A fault shows again when the step is reached.
        let Ok(loaded) = self.load(step, place) else { return Ok(()) };
        if loaded.definition.steps().is_empty() {
            return self.pre(position, step, &loaded, self.limits);
        }
        if self.enter_scope(step, &loaded).is_ok() {
            loaded.definition.steps().iter().try_for_each(|inner| self.run_pre_scripts(position, inner))?;
            self.state.scopes.pop();
        }
        Ok(())
    }

    fn pre(&mut self, position: usize, step: &Step, loaded: &Loaded, limits: Limits<'a>) -> Result<()> {
        let ([Some(pre), _], owner) = (loaded.definition.action.runs.hooks(), self.owner(position, step))
        else {
            return Ok(());
        };
        let holds = self.with_context(&self.state.env_with(Vec::new()), |context| {
            pre.condition.holds_as_written(context)
        });
        if !self.actions.offered_pre.insert(owner.clone()) || holds == Ok(false) {
            return Ok(());
        }
        let (mut effects, mut record) =
            (self.begin_within(position), StepRecord::skipped(None, "pre".into()));
        self.request
            .runner
            .report(Event::StepStarted(&self.log.masker.mask(&format!("Pre {}", step.written_name))));
        self.watcher.begin_step();
        self.recorder.inspect(|recorder| recorder.begin_step(position));
        effects.owner.clone_from(&owner);
        self.leave_post(&step.written_name, step, loaded, &owner);
        let command = holds.map_err(|fault| loaded.definition.file.error(fault).into());
        let command = command.and_then(|_| self.stage(step, loaded, Some(&pre.script), limits, &mut effects));
        let ended = command.and_then(|command| self.script(&command, limits, &mut effects));
        self.conclude(&mut record, &effects, ended)?;
        self.pass_on(&record, &effects);
        let failure =
            (record.outcome == Outcome::Failure).then(|| format!("the action's {}", record.failure()));
        self.actions.staged.entry(owner).or_default().early = Some((effects, failure));
        Ok(())
    }

    /// A `post` is due once `pre` or `main` has begun. It sees the scopes of the later one.
    fn leave_post(&mut self, name: &str, step: &Step, loaded: &Loaded, owner: &str) {
        let Some(post) = loaded.definition.action.runs.hooks()[1].cloned() else { return };
        let (step, loaded, scopes, own) =
            (step.clone(), loaded.clone(), self.state.scopes.clone(), owner.to_owned());
        let pending = Pending {
            name: name.into(),
            when: When::If(post.condition),
            run: Box::new(move |job, limits, effects| {
                (job.state.scopes, effects.owner) = (scopes, own);
                let command = job
                    .stage(&step, &loaded, Some(&post.script), limits, effects)
                    .map_err(|error| error.written_in(job.file()));
                job.state.scopes.clear();
                job.script(&command?, limits, effects)
            }),
        };
        match *self.actions.staged.entry(owner.into()).or_default().post.get_or_insert(self.posts.len()) {
            position if position < self.posts.len() => self.posts[position] = pending,
            _ => self.posts.push(pending),
        }
    }

    pub(super) fn staged(&mut self, due: Due<'_, 'a>, loaded: Loaded, effects: &mut Effects) -> StepResult {
        let ([pre, _], step) = (loaded.definition.action.runs.hooks(), due.step);
        effects.owner = self.owner(effects.step, step);
        if pre.is_some() && matches!(loaded.place, Place::Workspace(_)) {
            effects.annotate(
                Level::Warning,
                "as on GitHub, the `pre` of a local action does not run",
                None,
                &mut self.log,
            )?;
        } else {
            // One within a local action is found only now.
            let action = self.state.github("action");
            self.pre(effects.step, step, &loaded, due.limits).map_err(StepError::Fatal)?;
            self.state.begin_step(&action, effects);
        }
        let (early, failure) = self
            .actions
            .staged
            .get_mut(&effects.owner)
            .and_then(|staged| staged.early.take())
            .unwrap_or_default();
        effects.absorb(early);
        let command = self.stage(step, &loaded, None, due.limits, effects)?;
        self.leave_post(due.name, step, &loaded, &effects.owner);
        failure.map_or_else(|| self.launch(due, &command, effects), |failure| Err(StepError::Failed(failure)))
    }
}
