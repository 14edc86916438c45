//! The language inside `${{ }}`.

mod eval;
mod functions;
mod lexer;
mod parser;
mod print;

use std::ops::Range;

pub(crate) use eval::Evaluation;
pub use eval::{Context, EvalError, HashFiles, Status};
pub use functions::Function;
pub(crate) use lexer::is_identifier;
pub use parser::parse;

use crate::Value;

/// GitHub's limit on the characters in one expression.
pub const MAX_LENGTH: usize = 21_000;
/// GitHub's limit on how deep an expression nests.
pub const MAX_DEPTH: usize = 50;

/// The contexts and situational functions (`always`, `hashFiles`...) that a place may use.
pub type Scope<'a> = &'a [&'a str];

#[derive(Debug, Clone, PartialEq)]
pub enum Expr {
    Literal(Value),
    Context(String),
    /// `a.b` or `a[b]`.
    Index(Box<Expr>, Box<Expr>),
    /// `a.*` or `a[*]`.
    Wildcard(Box<Expr>),
    Not(Box<Expr>),
    Compare(Box<Expr>, Comparison, Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Call(Function, Vec<Expr>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Expr {
    /// Calls `visit` on this expression and on each within it.
    pub fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Expr)) {
        visit(self);
        match self {
            Self::Literal(_) | Self::Context(_) => {}
            Self::Wildcard(inner) | Self::Not(inner) => inner.walk(visit),
            Self::Index(left, right) | Self::Compare(left, _, right) => {
                left.walk(visit);
                right.walk(visit);
            }
            Self::And(operands) | Self::Or(operands) | Self::Call(_, operands) => {
                for operand in operands {
                    operand.walk(visit);
                }
            }
        }
    }
}

/// Says why some text is not an expression, and which of its bytes are at fault.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{kind}")]
pub struct SyntaxError {
    pub kind: SyntaxErrorKind,
    pub range: Range<usize>,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum SyntaxErrorKind {
    #[error("unexpected `{0}` in an expression")]
    Unexpected(String),
    #[error("the expression ends too soon")]
    UnexpectedEnd,
    #[error("there is no context `{0}` here")]
    UnknownContext(String),
    #[error("there is no function `{0}` here")]
    UnknownFunction(String),
    #[error("`{name}` takes {expected}")]
    Arguments { name: &'static str, expected: &'static str },
    #[error("the expression nests deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the expression is longer than {MAX_LENGTH} characters")]
    TooLong,
}
