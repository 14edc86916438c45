//! Computes an expression's value.

mod builtins;

use std::cmp::Ordering;

use super::{Comparison, Expr};
use crate::{Object, Value};

/// How many bytes of text one evaluation may build, unless [`Context::max_bytes`] says otherwise.
const MAX_BYTES: usize = 10 << 20;

/// Answers `hashFiles`, given its arguments.
pub type HashFiles<'a> = &'a dyn Fn(&[String]) -> Result<String, String>;

/// How the job has gone so far, for the status functions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Success,
    Failure,
    Cancelled,
    /// A needed job was skipped, so only `always()` holds.
    Skipped,
}

/// All that an expression can see.
#[derive(Clone)]
pub struct Context<'a> {
    /// The contexts by name, such as `github` and `matrix`.
    pub values: Object,
    pub status: Status,
    pub hash_files: Option<HashFiles<'a>>,
    pub max_bytes: usize,
}

impl Context<'_> {
    pub fn new(values: Object) -> Self {
        Self { values, status: Status::Success, hash_files: None, max_bytes: MAX_BYTES }
    }

    #[must_use]
    pub fn without(&self, names: &[&str]) -> Self {
        let kept = self.values.iter().filter(|(name, _)| !names.contains(name));
        Self { values: kept.map(|(name, value)| (name, value.clone())).collect(), ..self.clone() }
    }

    #[must_use]
    pub fn with(&self, name: &str, value: impl Into<Value>) -> Self {
        let mut context = self.clone();
        context.values.set(name, value);
        context
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum EvalError {
    #[error("`{0}` is not a valid format string")]
    Format(String),
    #[error("the format string `{0}` refers to more arguments than it is given")]
    FormatArguments(String),
    #[error("`fromJSON` was not given JSON: {0}")]
    Json(String),
    #[error("a condition of `case` must be true or false")]
    CasePredicate,
    #[error("`hashFiles` failed: {0}")]
    HashFiles(String),
    #[error("the expression builds more than {0} bytes of text")]
    TooLarge(usize),
}

impl Expr {
    pub fn evaluate(&self, context: &Context) -> Result<Value, EvalError> {
        Evaluation::new(context).value(self)
    }
}

/// One evaluation, which may span several expressions that share a memory budget.
pub(crate) struct Evaluation<'a> {
    pub context: &'a Context<'a>,
    spent: usize,
}

/// The result so far of a chain of accessors. After a `*`, further accessors apply to each item.
enum Selection {
    One(Value),
    Each(Vec<Value>),
}

impl<'a> Evaluation<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self { context, spent: 0 }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), EvalError> {
        self.spent += bytes;
        if self.spent > self.context.max_bytes {
            Err(EvalError::TooLarge(self.context.max_bytes))
        } else {
            Ok(())
        }
    }

    pub fn append(&mut self, text: &mut String, more: &str) -> Result<(), EvalError> {
        self.spend(more.len())?;
        text.push_str(more);
        Ok(())
    }

    pub fn value(&mut self, expr: &Expr) -> Result<Value, EvalError> {
        Ok(match self.select(expr)? {
            Selection::One(value) => value,
            Selection::Each(items) => items.into(),
        })
    }

    fn select(&mut self, expr: &Expr) -> Result<Selection, EvalError> {
        Ok(Selection::One(match expr {
            Expr::Literal(value) => value.clone(),
            Expr::Context(name) => self.context.values.get(name).cloned().unwrap_or_default(),
            Expr::Index(base, index) => match (self.select(base)?, self.value(index)?) {
                (Selection::One(value), index) => member(&value, &index).unwrap_or_default(),
                (Selection::Each(items), index) => {
                    return Ok(Selection::Each(
                        items.iter().filter_map(|item| member(item, &index)).collect(),
                    ));
                }
            },
            Expr::Wildcard(base) => {
                return Ok(Selection::Each(match self.select(base)? {
                    Selection::One(value) => members(&value),
                    Selection::Each(items) => items.iter().flat_map(members).collect(),
                }));
            }
            Expr::Not(operand) => (!self.value(operand)?.is_truthy()).into(),
            Expr::Compare(left, operator, right) => {
                holds(*operator, self.value(left)?.loose_order(&self.value(right)?)).into()
            }
            Expr::And(operands) => self.first_that_is(false, operands)?,
            Expr::Or(operands) => self.first_that_is(true, operands)?,
            Expr::Call(function, arguments) => function.call(arguments, self)?,
        }))
    }

    /// Returns the first operand whose truthiness is `truthy`, or else the last operand.
    fn first_that_is(&mut self, truthy: bool, operands: &[Expr]) -> Result<Value, EvalError> {
        let mut value = Value::Null;
        for operand in operands {
            value = self.value(operand)?;
            if value.is_truthy() == truthy {
                break;
            }
        }
        Ok(value)
    }
}

fn holds(operator: Comparison, order: Option<Ordering>) -> bool {
    let Some(order) = order else { return operator == Comparison::NotEqual };
    match operator {
        Comparison::Equal => order.is_eq(),
        Comparison::NotEqual => order.is_ne(),
        Comparison::Less => order.is_lt(),
        Comparison::LessOrEqual => order.is_le(),
        Comparison::Greater => order.is_gt(),
        Comparison::GreaterOrEqual => order.is_ge(),
    }
}

fn member(value: &Value, index: &Value) -> Option<Value> {
    match value {
        Value::Array(items) if index.number() >= 0.0 => items.get(index.number() as usize).cloned(),
        Value::Object(object) if index.is_scalar() => object.get(&index.text()).cloned(),
        _ => None,
    }
}

fn members(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.to_vec(),
        Value::Object(object) => object.values().cloned().collect(),
        _ => Vec::new(),
    }
}
