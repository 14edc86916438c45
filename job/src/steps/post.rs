//! Work that actions leave for the end of the job.

use repro_builtins::ActionContext;
use repro_core::{Limits, Result, StepError, StepResult};
use repro_model::StepRecord;
use repro_workflow::expr::{Context, Status};

use super::{PostStep, PostWork, StepRunner};
use crate::effects::Effects;
use crate::handler::Handler;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    pub(super) fn run_post_step(&mut self, PostStep { name, work }: PostStep) -> Result<()> {
        let mut effects = self.begin(None);
        let mut record = StepRecord::skipped(None, self.log.masker.mask(&format!("Post {name}")));
        let holds = |status| match &work {
            PostWork::BuiltIn { post, .. } => Ok(!post.only_after_success || status == Status::Success),
            PostWork::Stage { hook, .. } => self.with_context(&self.state.env(), |context| {
                hook.condition.holds_as_written(&Context { status, ..context.clone() })
            }),
        };
        let is_due = holds(self.state.status);
        let limits = self.limits.for_step(None, holds(Status::Cancelled) == Ok(true));
        if limits.stop().is_none() && is_due != Ok(false) {
            self.perform(&mut record, &mut effects, |this, effects| {
                is_due.map_err(|fault| StepError::failed(format!("`post-if`: {fault}")))?;
                this.do_post_work(work, limits, effects).map_err(|error| error.stopped_by(limits))
            })?;
        }
        self.finish(record, effects);
        Ok(())
    }

    fn do_post_work(&mut self, work: PostWork, limits: Limits<'a>, effects: &mut Effects) -> StepResult {
        match work {
            PostWork::BuiltIn { post, inputs, env } => {
                let mut run = Some(post.run);
                let mut work = |step: &mut ActionContext| run.take().map_or(Ok(()), |run| run(step));
                self.with_handler(effects, limits, |handler, step| {
                    handler.run_built_in(repro_builtins::Role::Other, &inputs, &env, &mut work, step)
                })
            }
            PostWork::Stage { hook, step, action, scopes, owner } => {
                // The step's inputs are evaluated again, within the composite actions that it was written in.
                self.state.scopes = scopes;
                effects.owner = owner;
                let launch = self.prepare_stage(&step, &action, Some(&hook.script), limits, effects);
                let launch = launch.map_err(|error| error.written_in(self.file()));
                self.state.scopes.clear();
                self.with_handler(effects, limits, |handler, step| handler.launch(&launch?, false, step))
            }
        }
    }
}
