//! The `if` of a job or a step.

use crate::expr::{Context, Expr, Function, Status};
use crate::template::Kind;
use crate::{Diagnostic, Span, Spanned, Template, Value};

/// An `if`. Without a status function it also requires `success()`, and the default is `success()` alone.
#[derive(Debug, Clone, Default)]
pub struct Condition(Option<Template>);

/// What is known of a condition before anything has run.
#[derive(Debug, Clone, PartialEq)]
pub enum Forecast {
    Holds,
    /// The condition depends on this part, whose value only a run can tell.
    Depends(String),
    /// This part keeps the condition false unless something fails or is cancelled.
    OnlyAfterFailureOrCancel(String),
    /// This part is false, however the run goes.
    Never(String),
}

/// Says whether a context is unknown, given its name and the literal names that are read below it.
pub type Unknown<'a> = &'a dyn Fn(&[&str]) -> bool;

/// Returns the expression's truth value, if that is known, and the part of it that decides.
fn partial_value<'e>(expr: &'e Expr, context: &Context, unknown: Unknown) -> (Option<bool>, &'e Expr) {
    match expr {
        Expr::And(operands) | Expr::Or(operands) => {
            let deciding = matches!(expr, Expr::Or(_));
            let all = operands.iter().map(|one| partial_value(one, context, unknown));
            let with = |value| all.clone().find(|(own, _)| *own == value);
            with(Some(deciding)).or_else(|| with(None)).unwrap_or((Some(!deciding), expr))
        }
        Expr::Not(inner) => (partial_value(inner, context, unknown).0.map(|value| !value), expr),
        _ if is_unknown(expr, unknown) => (None, expr),
        _ => (expr.evaluate(context).ok().map(|value| value.is_truthy()), expr),
    }
}

fn is_unknown(expr: &Expr, unknown: Unknown) -> bool {
    fn path(expr: &Expr) -> Option<Vec<&str>> {
        match expr {
            Expr::Context(name) => Some(vec![name]),
            Expr::Index(base, index) if let Expr::Literal(Value::String(name)) = &**index => {
                Some([path(base)?, vec![name]].concat())
            }
            _ => None,
        }
    }
    let within = |inner: &Expr| is_unknown(inner, unknown);
    match expr {
        _ if let Some(path) = path(expr) => unknown(&path),
        Expr::Call(Function::HashFiles, _) => true,
        Expr::Literal(_) | Expr::Context(_) => false,
        Expr::Wildcard(inner) | Expr::Not(inner) => within(inner),
        Expr::Index(left, right) | Expr::Compare(left, _, right) => within(left) || within(right),
        Expr::And(all) | Expr::Or(all) | Expr::Call(_, all) => all.iter().any(within),
    }
}

impl Condition {
    /// Makes a condition whose default is `always()`, as for hooks and for steps that wait.
    pub(crate) fn or_always(written: Option<&Template>, span: Span) -> Self {
        let kind = Kind::Parts(vec![Spanned { value: Expr::Call(Function::Always, Vec::new()), span }]);
        Self::new(written.or(Some(&Template { span, kind })))
    }

    fn reads_status(&self) -> bool {
        let mut found = false;
        let mut look = |expr: &Expr, _| found |= matches!(expr, Expr::Call(call, _) if call.reads_status());
        if let Some(template) = &self.0 {
            template.walk(&mut look);
        }
        found
    }

    /// Predicts the condition for a run that gets here with the context's status. If it is false then, a
    /// failure and a cancellation are tried too.
    pub fn forecast(&self, context: &Context, unknown: Unknown) -> Forecast {
        let own = match self.0.as_ref().map(|template| &template.kind) {
            Some(Kind::Parts(parts)) if parts.len() == 1 => parts[0].value.clone(),
            Some(Kind::Literal(value)) => Expr::Literal(value.clone()),
            _ => Expr::Literal(true.into()),
        };
        let whole = if self.reads_status() {
            own
        } else {
            Expr::And(vec![own, Expr::Call(Function::Success, Vec::new())])
        };
        let with = |status| partial_value(&whole, &Context { status, ..context.clone() }, unknown);
        match [context.status, Status::Failure, Status::Cancelled].map(with) {
            [(Some(true), _), ..] => Forecast::Holds,
            [(None, part), ..] => Forecast::Depends(part.to_string()),
            // Of several false parts, one that is not a status function tells the user most.
            all @ [_, (Some(false), _), (Some(false), _)] => {
                let telling =
                    all.iter().find(|(_, part)| !matches!(part, Expr::Call(call, _) if call.reads_status()));
                Forecast::Never(telling.unwrap_or(&all[0]).1.to_string())
            }
            [(_, part), ..] => Forecast::OnlyAfterFailureOrCancel(part.to_string()),
        }
    }

    pub fn new(written: Option<&Template>) -> Self {
        Self(written.filter(|template| template.literal() != Some(&Value::Null)).cloned())
    }

    pub fn holds(&self, context: &Context) -> Result<bool, Diagnostic> {
        Ok((self.reads_status() || context.status == Status::Success) && self.holds_as_written(context)?)
    }

    /// Evaluates the condition without the implied `success()`, as for an action's `pre-if` and `post-if`.
    pub fn holds_as_written(&self, context: &Context) -> Result<bool, Diagnostic> {
        self.0.as_ref().map_or(Ok(true), |template| Ok(template.evaluate(context)?.is_truthy()))
    }

    /// Whether the condition is false in every run of a cell with these contexts, whatever earlier steps do.
    pub fn never_holds(&self, context: &Context) -> bool {
        let varies = |path: &[&str]| {
            ["steps", "env", "job"].contains(&path[0]) || context.values.get(path[0]).is_none()
        };
        matches!(
            self.forecast(&Context { status: Status::Success, ..context.clone() }, &varies),
            Forecast::Never(_)
        )
    }

    pub fn written(&self) -> Option<&Template> {
        self.0.as_ref()
    }

    /// Returns where the condition is written, or `None` for the default.
    pub fn span(&self) -> Option<Span> {
        self.0.as_ref().map(|template| template.span)
    }
}
