//! Finds the outputs of earlier steps that expressions read.

use crate::expr::Expr;
use crate::{Span, Step, StepBody, Template, Value};

/// An expression such as `steps.ID.outputs.NAME`.
#[derive(Debug, Clone, PartialEq)]
pub struct OutputRead {
    pub step: String,
    /// The output's name. It is `None` if all the outputs are read, or one whose name is computed.
    pub name: Option<String>,
    pub span: Span,
}

/// Returns the object and the name, if the expression reads a property with a literal name.
fn property(expr: &Expr) -> Option<(&Expr, &str)> {
    match expr {
        Expr::Index(base, index) if let Expr::Literal(Value::String(name)) = &**index => Some((base, name)),
        _ => None,
    }
}

/// Returns the ID, if the expression is `steps.ID.outputs`.
fn owner_of_outputs(expr: &Expr) -> Option<&str> {
    let (step, _) = property(expr).filter(|(_, name)| name.eq_ignore_ascii_case("outputs"))?;
    let (context, id) = property(step)?;
    matches!(context, Expr::Context(name) if name == "steps").then_some(id)
}

impl Template {
    pub fn outputs_read(&self) -> Vec<OutputRead> {
        let mut found = Vec::new();
        let mut named: Vec<&Expr> = Vec::new();
        // An expression is visited before its parts. So `named` already holds the `steps.ID.outputs` within a
        // `steps.ID.outputs.NAME`, which must not count as a read of all outputs.
        self.walk(&mut |expr, span| {
            if let Some((outputs, name)) = property(expr)
                && let Some(step) = owner_of_outputs(outputs)
            {
                named.push(outputs);
                found.push(OutputRead { step: step.into(), name: Some(name.into()), span });
            } else if let Some(step) = owner_of_outputs(expr)
                && !named.iter().any(|known| std::ptr::eq(*known, expr))
            {
                found.push(OutputRead { step: step.into(), name: None, span });
            }
        });
        found
    }
}

impl Step {
    /// Returns the parts that say what the step does, as opposed to whether it runs and what it is called.
    pub fn work(&self) -> impl Iterator<Item = &Template> {
        let own = match &self.body {
            StepBody::Run { script, working_directory, .. } => [Some(script), working_directory.as_ref()],
            StepBody::Uses { with, .. } => [with.as_ref(), None],
            StepBody::Wait(_) | StepBody::Cancel(_) => [None, None],
        };
        own.into_iter().flatten().chain(&self.env).chain(&self.continue_on_error)
    }
}
