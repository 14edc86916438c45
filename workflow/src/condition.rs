//! The `if` of a job or a step.

use crate::expr::{Context, Expr, Status};
use crate::{Diagnostic, Span, Template, Value};

/// Without a status function, a condition also requires `success()`. The default is just that.
#[derive(Debug, Clone, Default)]
pub struct Condition(Option<Template>);

impl Condition {
    pub(crate) fn new(written: Option<&Template>) -> Self {
        Self(written.filter(|template| template.literal() != Some(&Value::Null)).cloned())
    }

    pub fn holds(&self, context: &Context) -> Result<bool, Diagnostic> {
        let succeeded = context.status == Status::Success;
        let Some(template) = &self.0 else { return Ok(succeeded) };
        let mut reads_status = false;
        template
            .walk(&mut |expr, _| reads_status |= matches!(expr, Expr::Call(call, _) if call.reads_status()));
        Ok((reads_status || succeeded) && template.evaluate(context)?.is_truthy())
    }

    /// Whether it is false in every run of a cell with these contexts, whatever earlier steps do.
    pub fn never_holds(&self, context: &Context) -> bool {
        let varies = self
            .0
            .as_ref()
            .is_some_and(|template| ["steps", "env", "job"].iter().any(|name| template.reads(name)));
        let fails_with = |status| self.holds(&Context { status, ..context.clone() }) == Ok(false);
        !varies && [Status::Success, Status::Failure, Status::Cancelled].into_iter().all(fails_with)
    }

    /// Where the condition is written, if it is.
    pub fn span(&self) -> Option<Span> {
        self.0.as_ref().map(|template| template.span)
    }
}
