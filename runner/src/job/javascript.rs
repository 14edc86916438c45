//! JavaScript actions, with their `pre`, `main` and `post`.

use repro_envs::CondaSpec;
use repro_model::{Level, Outcome, StepRecord};
use repro_sandbox::Command;
use repro_workflow::{Runs, Step};

use super::action_files::Loaded;
use super::effects::Effects;
use super::limits::Limits;
use super::post::{Pending, When};
use super::state::Variables;
use super::step::Due;
use super::{ActionStep, Inputs, Job, StepError, StepResult};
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

impl<'a> Job<'a> {
    /// Returns the program.
    pub(super) fn add_node(&mut self, version: u32) -> StepResult<String> {
        let role = format!("node{version}");
        let prefix = format!("/opt/repro/{role}");
        if !self.environment.has_role(&role) {
            let (spec, limits) =
                (CondaSpec::tool(&prefix, [format!("nodejs={version}").as_str()]), self.limits);
            ActionStep::new(self, &Inputs::default(), &mut Effects::default(), limits)
                .add_layers(&[], |environment| environment.add_conda(&role, spec))?;
        }
        Ok(format!("{prefix}/bin/node"))
    }

    /// Names this use of an action among all of the job's.
    fn owner(&self, position: usize, step: &Step) -> String {
        format!(
            "{position} {:?} {}",
            self.state.scopes.iter().map(|outer| outer.start).collect::<Vec<_>>(),
            step.span.start
        )
    }

    fn stage(
        &mut self,
        step: &Step,
        loaded: &Loaded,
        script: &str,
        effects: &mut Effects,
    ) -> StepResult<Command> {
        let Runs::Node { version, .. } = loaded.definition.action.runs else {
            return Err(StepError::failed("the action is not JavaScript"));
        };
        let (node, script) = (self.add_node(version)?, loaded.folder.join(script));
        if self.machine.sandbox.files().metadata(&script).is_err() {
            return Err(StepError::failed(format!(
                "the action's script {} does not exist",
                script.display()
            )));
        }
        let env = self.state.env_with(self.own_env(step)?);
        let inputs = self.inputs_of(step, loaded, &env)?;
        self.warn_of_empty_hashes(effects)?;
        // As on GitHub, only a composite action sets the path.
        let of_action = loaded.github().into_iter().filter(|(name, _)| *name != "action_path");
        let mut all = self.offer_toolkit();
        all.extend(self.state.variables(&env));
        all.extend(inputs.iter().map(|(name, value)| {
            (format!("INPUT_{}", name.replace(' ', "_").to_uppercase()), value.text().into())
        }));
        all.extend(of_action.map(|(name, value)| (format!("GITHUB_{}", name.to_uppercase()), value)));
        let state = &self.actions.staged.entry(effects.owner.clone()).or_default().state;
        all.extend(state.iter().map(|(name, value)| (format!("STATE_{name}"), value.clone())));
        let command = self.command(vec![node, script.display().to_string()], self.state.workspace(), &env);
        Ok(Command { env: all.into_iter().collect(), ..command })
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
        let (Runs::Node { pre: Some(pre), .. }, owner) =
            (&loaded.definition.action.runs, self.owner(position, step))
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
        self.recorder.inspect(|recorder| recorder.begin_step(position));
        effects.owner.clone_from(&owner);
        self.leave_post(&step.written_name, step, loaded, &owner);
        let command = holds.map_err(|fault| loaded.definition.file.error(fault).into());
        let command = command.and_then(|_| self.stage(step, loaded, &pre.script, &mut effects));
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
        let Runs::Node { post: Some(post), .. } = loaded.definition.action.runs.clone() else { return };
        let (step, loaded, scopes, own) =
            (step.clone(), loaded.clone(), self.state.scopes.clone(), owner.to_owned());
        let pending = Pending {
            name: name.into(),
            when: When::If(post.condition),
            run: Box::new(move |job, limits, effects| {
                (job.state.scopes, effects.owner) = (scopes, own);
                let command = job
                    .stage(&step, &loaded, &post.script, effects)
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

    pub(super) fn javascript(
        &mut self,
        due: Due<'_, 'a>,
        loaded: Loaded,
        effects: &mut Effects,
    ) -> StepResult {
        let (Runs::Node { main, pre, .. }, step) = (loaded.definition.action.runs.clone(), due.step) else {
            return Ok(());
        };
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
        let command = self.stage(step, &loaded, &main, effects)?;
        self.leave_post(due.name, step, &loaded, &effects.owner);
        failure.map_or_else(|| self.launch(due, &command, effects), |failure| Err(StepError::Failed(failure)))
    }
}
