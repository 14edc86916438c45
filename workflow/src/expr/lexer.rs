//! Splits an expression into tokens.

use std::ops::Range;

use super::{Comparison, SyntaxError, SyntaxErrorKind};
use crate::{Value, number};

#[derive(Debug, Clone, PartialEq)]
pub enum Token<'a> {
    Literal(Value),
    Name(&'a str),
    Compare(Comparison),
    And,
    Or,
    /// One of `( ) [ ] , . * !`.
    Mark(char),
}

/// Longer operators come first, so that `<=` is not read as `<`.
const OPERATORS: [(&str, Token); 8] = [
    ("==", Token::Compare(Comparison::Equal)),
    ("!=", Token::Compare(Comparison::NotEqual)),
    ("<=", Token::Compare(Comparison::LessOrEqual)),
    (">=", Token::Compare(Comparison::GreaterOrEqual)),
    ("<", Token::Compare(Comparison::Less)),
    (">", Token::Compare(Comparison::Greater)),
    ("&&", Token::And),
    ("||", Token::Or),
];

pub fn tokens(source: &str) -> Result<Vec<(Token<'_>, Range<usize>)>, SyntaxError> {
    let mut tokens: Vec<(Token, Range<usize>)> = Vec::new();
    let mut rest = source.trim_start();
    while !rest.is_empty() {
        let (token, length) = next(rest, tokens.last().map(|(token, _)| token));
        let start = source.len() - rest.len();
        let range = start..start + length;
        let Some(token) = token else {
            return Err(SyntaxError { kind: SyntaxErrorKind::Unexpected(rest[..length].into()), range });
        };
        tokens.push((token, range));
        rest = rest[length..].trim_start();
    }
    Ok(tokens)
}

/// Returns the token at the start of `text`, if it is a valid one, and its length.
fn next<'a>(text: &'a str, previous: Option<&Token>) -> (Option<Token<'a>>, usize) {
    if let Some((symbol, token)) = OPERATORS.iter().find(|(symbol, _)| text.starts_with(symbol)) {
        return (Some(token.clone()), symbol.len());
    }
    // After an operand, `.` reads a property. Anywhere else it starts a number such as `.5`.
    let after_operand = matches!(previous, Some(Token::Name(_) | Token::Mark(')' | ']' | '*')));
    match text.as_bytes()[0] {
        b'\'' => string(text),
        b'.' if after_operand => (Some(Token::Mark('.')), 1),
        mark @ (b'(' | b')' | b'[' | b']' | b',' | b'*' | b'!') => (Some(Token::Mark(mark.into())), 1),
        b'0'..=b'9' | b'.' | b'+' | b'-' => {
            let word = word(text, "");
            let number = number::coerce(word);
            ((!number.is_nan()).then(|| Token::Literal(number.into())), word.len())
        }
        _ => {
            let word = word(text, ".");
            (name(word, previous == Some(&Token::Mark('.'))), word.len())
        }
    }
}

fn word<'a>(text: &'a str, more_stops: &str) -> &'a str {
    let stops = |letter: char| {
        letter.is_whitespace() || "()[],!<>=&|".contains(letter) || more_stops.contains(letter)
    };
    let end = text.char_indices().skip(1).find(|(_, letter)| stops(*letter));
    &text[..end.map_or(text.len(), |(index, _)| index)]
}

fn name(word: &str, is_property: bool) -> Option<Token<'_>> {
    let keyword = match word {
        "null" => Some(Value::Null),
        "true" | "false" => Some((word == "true").into()),
        "NaN" => Some(f64::NAN.into()),
        "Infinity" => Some(f64::INFINITY.into()),
        _ => None,
    };
    match keyword {
        Some(value) if !is_property => Some(Token::Literal(value)),
        _ => is_identifier(word).then_some(Token::Name(word)),
    }
}

/// Whether `word` may name a job, a step or a property.
pub(crate) fn is_identifier(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Reads a quoted string, in which `''` stands for one quote.
fn string(text: &str) -> (Option<Token<'_>>, usize) {
    let mut end = 1;
    while let Some(quote) = text[end..].find('\'') {
        end += quote + 1;
        if !text[end..].starts_with('\'') {
            return (Some(Token::Literal(text[1..end - 1].replace("''", "'").into())), end);
        }
        end += 1;
    }
    (None, text.len())
}
