//! Work that actions leave for the end of the job.

use repro_model::StepRecord;
use repro_workflow::Condition;
use repro_workflow::expr::{Context, Status};

use super::effects::Effects;
use super::limits::Limits;
use super::{ActionStep, Inputs, Job, StepResult};
use crate::Result;
use crate::actions::Post;

pub struct Pending {
    pub name: String,
    pub when: When,
    pub run: Work,
}

type Work = Box<dyn for<'a> FnOnce(&mut Job<'a>, Limits<'a>, &mut Effects) -> StepResult>;

pub enum When {
    AfterSuccess,
    Always,
    If(Condition),
}

impl Pending {
    pub fn of_built_in(name: &str, inputs: Inputs, post: Post) -> Self {
        Self {
            name: name.into(),
            when: if post.only_after_success { When::AfterSuccess } else { When::Always },
            run: Box::new(move |job, limits, effects| {
                (post.run)(&mut ActionStep::new(job, &inputs, effects, limits))
            }),
        }
    }
}

impl Job<'_> {
    pub(super) fn post_step(&mut self, Pending { name, when, run }: Pending) -> Result<()> {
        let mut effects = self.begin(None);
        let mut record = StepRecord::skipped(None, self.log.masker.mask(&format!("Post {name}")));
        let holds = |status| match &when {
            When::AfterSuccess => Ok(status == Status::Success),
            When::Always => Ok(true),
            When::If(condition) => self.with_context(&self.state.env_with(Vec::new()), |context| {
                condition.holds_as_written(&Context { status, ..context.clone() })
            }),
        };
        let (runs, limits) =
            (holds(self.state.status), self.limits.for_step(None, holds(Status::Cancelled) == Ok(true)));
        if limits.stop().is_none() && runs != Ok(false) {
            self.perform(&mut record, &mut effects, |job, effects| {
                runs.map_err(|fault| super::StepError::failed(format!("`post-if`: {fault}")))?;
                run(job, limits, effects).map_err(|error| error.stopped_by(limits))
            })?;
        }
        self.finish(record, effects);
        Ok(())
    }
}
