//! The `if` of a job or a step.

use crate::expr::{Context, Expr, Function, Status};
use crate::template::Kind;
use crate::{Diagnostic, Span, Spanned, Template, Value};

/// Without a status function, a condition also requires `success()`. The default is just that.
#[derive(Debug, Clone, Default)]
pub struct Condition(Option<Template>);

/// What can be said of a condition before anything has run.
#[derive(Debug, Clone, PartialEq)]
pub enum Forecast {
    Holds,
    /// It turns on this part, which only a run can tell.
    Depends(String),
    /// It is false while all goes well, because of this part.
    OnlyAfterTrouble(String),
    /// This part is false, however the run goes.
    Never(String),
}

/// Says whether a context is unknown, given its name and the literal names that are read below it.
pub type Unknown<'a> = &'a dyn Fn(&[&str]) -> bool;

/// The value, if it is known, and the part that decides it.
fn judge<'e>(expr: &'e Expr, context: &Context, unknown: Unknown) -> (Option<bool>, &'e Expr) {
    match expr {
        Expr::And(operands) | Expr::Or(operands) => {
            let (deciding, all) =
                (matches!(expr, Expr::Or(_)), operands.iter().map(|one| judge(one, context, unknown)));
            let with = |value| all.clone().find(|(own, _)| *own == value);
            with(Some(deciding)).or_else(|| with(None)).unwrap_or((Some(!deciding), expr))
        }
        Expr::Not(inner) => (judge(inner, context, unknown).0.map(|value| !value), expr),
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
    pub(crate) fn or_always(written: Option<&Template>, span: Span) -> Self {
        let kind = Kind::Parts(vec![Spanned { value: Expr::Call(Function::Always, Vec::new()), span }]);
        Self::new(written.or(Some(&Template { span, kind })))
    }

    fn reads_status(&self) -> bool {
        let mut found = false;
        let mut look = |expr: &Expr, _| found |= matches!(expr, Expr::Call(call, _) if call.reads_status());
        self.0.iter().for_each(|template| template.walk(&mut look));
        found
    }

    /// For a run that gets here with the context's status, unless something fails or is cancelled.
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
        let with = |status| judge(&whole, &Context { status, ..context.clone() }, unknown);
        match [context.status, Status::Failure, Status::Cancelled].map(with) {
            [(Some(true), _), ..] => Forecast::Holds,
            [(None, part), ..] => Forecast::Depends(part.to_string()),
            // Of several false parts, one that is no status function says most.
            all @ [_, (Some(false), _), (Some(false), _)] => {
                let telling =
                    all.iter().find(|(_, part)| !matches!(part, Expr::Call(call, _) if call.reads_status()));
                Forecast::Never(telling.unwrap_or(&all[0]).1.to_string())
            }
            [(_, part), ..] => Forecast::OnlyAfterTrouble(part.to_string()),
        }
    }

    pub fn new(written: Option<&Template>) -> Self {
        Self(written.filter(|template| template.literal() != Some(&Value::Null)).cloned())
    }

    pub fn holds(&self, context: &Context) -> Result<bool, Diagnostic> {
        Ok((self.reads_status() || context.status == Status::Success) && self.holds_as_written(context)?)
    }

    /// An action's `pre-if` and `post-if` imply no `success()`.
    pub fn holds_as_written(&self, context: &Context) -> Result<bool, Diagnostic> {
        self.0.as_ref().map_or(Ok(true), |template| Ok(template.evaluate(context)?.is_truthy()))
    }

    /// Whether it is false in every run of a cell with these contexts, whatever earlier steps do.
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

    /// Where the condition is written, if it is.
    pub fn span(&self) -> Option<Span> {
        self.0.as_ref().map(|template| template.span)
    }
}
