//! Writes an expression as one could have typed it.

use std::fmt::{Display, Formatter, Result};

use super::lexer::is_identifier;
use super::{Comparison, Expr};
use crate::Value;

impl Expr {
    /// Prints the expression as an operand: in parentheses, unless it binds more tightly than `level`.
    fn as_operand(&self, level: u8) -> String {
        let own = match self {
            Self::Or(_) => 0,
            Self::And(_) => 1,
            Self::Compare(..) => 2,
            Self::Not(_) => 3,
            _ => 4,
        };
        if own > level { self.to_string() } else { format!("({self})") }
    }
}

impl Display for Expr {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let joined = |all: &[Self], level, sign| {
            all.iter().map(|one| one.as_operand(level)).collect::<Vec<_>>().join(sign)
        };
        match self {
            Self::Literal(Value::String(text)) => write!(out, "'{}'", text.replace('\'', "''")),
            Self::Literal(Value::Null) => out.write_str("null"),
            // `Value::text` would keep only 15 digits, and so change the number.
            Self::Literal(Value::Number(number)) if number.is_finite() => write!(out, "{number}"),
            Self::Literal(value) => out.write_str(&value.text()),
            Self::Context(name) => out.write_str(name),
            Self::Index(base, index) => match &**index {
                Self::Literal(Value::String(name)) if is_identifier(name) => {
                    write!(out, "{}.{name}", base.as_operand(3))
                }
                _ => write!(out, "{}[{index}]", base.as_operand(3)),
            },
            Self::Wildcard(base) => write!(out, "{}.*", base.as_operand(3)),
            Self::Not(inner) => write!(out, "!{}", inner.as_operand(2)),
            Self::Compare(left, comparison, right) => {
                let sign = match comparison {
                    Comparison::Equal => "==",
                    Comparison::NotEqual => "!=",
                    Comparison::Less => "<",
                    Comparison::LessOrEqual => "<=",
                    Comparison::Greater => ">",
                    Comparison::GreaterOrEqual => ">=",
                };
                write!(out, "{} {sign} {}", left.as_operand(2), right.as_operand(2))
            }
            Self::And(all) => out.write_str(&joined(all, 1, " && ")),
            Self::Or(all) => out.write_str(&joined(all, 0, " || ")),
            Self::Call(function, all) => {
                write!(
                    out,
                    "{}({})",
                    function.name(),
                    all.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_expression_prints_as_it_was_typed() {
        for text in [
            "!(a.b == 'it''s') && (a['x y'] || a.*.c >= 1.5)",
            "contains(fromJSON(a[a.b]).c, null) || !a && true",
            "a == 0.30000000000000004",
        ] {
            assert_eq!(crate::expr::parse(text, &["a"]).unwrap().to_string(), text);
        }
    }
}
