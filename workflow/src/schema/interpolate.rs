//! Finds and parses the `${{ }}` in a scalar.

use super::{Checker, Place};
use crate::expr::{self, Expr, Function, MAX_LENGTH, Scope, SyntaxErrorKind};
use crate::template::Kind;
use crate::{Diagnostic, Span, Spanned, Template, Value};

/// Whether the key is `${{ insert }}`, which merges its value into the mapping around it.
pub fn is_insert(key: &str) -> bool {
    key.strip_prefix("${{")
        .and_then(|rest| rest.strip_suffix("}}"))
        .is_some_and(|word| word.trim() == "insert")
}

impl Checker<'_> {
    pub(super) fn interpolate(&mut self, text: &str, span: Span, place: Place) -> Kind {
        let parts = match place.scope {
            Some(scope) => self.parts(text, span, scope),
            None => Err(Diagnostic::error(span, "an expression is not allowed here")),
        };
        match parts {
            Ok(parts) => {
                if parts.len() > 1 && text.chars().count() > MAX_LENGTH {
                    let message =
                        format!("GitHub refuses text with expressions past {MAX_LENGTH} characters");
                    self.report(place, Diagnostic::warning(span, message));
                }
                Kind::Parts(parts)
            }
            Err(error) => {
                self.report(place, error);
                Kind::Literal(text.into())
            }
        }
    }

    pub(super) fn condition(
        &mut self,
        value: &Value,
        span: Span,
        scope: Scope<'static>,
        place: Place,
    ) -> Kind {
        let Value::String(text) = value else { return Kind::Literal(value.clone()) };
        if text.trim().is_empty() {
            return Kind::Literal(Value::Null);
        }
        if text.contains("${{") {
            let kind = self.interpolate(text, span, Place { scope: Some(scope), ..place });
            if matches!(&kind, Kind::Parts(parts) if parts.len() > 1) {
                let warning = Diagnostic::warning(span, "this condition is always true")
                    .label("anything around `${{ }}`, even a line break, makes it a string")
                    .hint("remove `${{` and `}}`, or put the whole condition inside one pair");
                self.report(place, warning);
            }
            return kind;
        }
        match self.expression(text, span, scope) {
            Ok(value) => Kind::Parts(vec![Spanned { value, span }]),
            Err(error) => {
                self.report(place, error);
                Kind::Literal(Value::Null)
            }
        }
    }

    fn parts(&self, text: &str, span: Span, scope: Scope) -> Result<Vec<Spanned<Expr>>, Diagnostic> {
        let literal =
            |text: &str| (!text.is_empty()).then(|| Spanned { value: Expr::Literal(text.into()), span });
        let mut parts = Vec::new();
        let mut rest = text;
        let mut unread = span;
        while let Some(open) = rest.find("${{") {
            parts.extend(literal(&rest[..open]));
            rest = &rest[open..];
            let opening = self.locate("${{", unread);
            let from_here = Span { start: opening.map_or(unread.start, |found| found.start), end: span.end };
            let Some(length) = closed_length(rest) else {
                return Err(Diagnostic::error(opening.unwrap_or(span), "this `${{` has no closing `}}`"));
            };
            // Escapes and folded lines make a scalar differ from its source. The span is then only the `${{`.
            let exact = self.source[from_here.range()].starts_with(&rest[..length]);
            let whole = Span { start: from_here.start, end: from_here.start + length };
            let found = if exact { whole } else { opening.unwrap_or(span) };
            let source = rest[3..length - 2].trim();
            if source.is_empty() {
                return Err(Diagnostic::error(found, "expected an expression between `${{` and `}}`"));
            }
            parts.push(Spanned { value: self.expression(source, found, scope)?, span: found });
            unread.start = found.end;
            rest = &rest[length..];
        }
        parts.extend(literal(rest));
        Ok(parts)
    }

    fn expression(&self, source: &str, within: Span, scope: Scope) -> Result<Expr, Diagnostic> {
        expr::parse(source, scope).map_err(|error| {
            let span = self.locate(source, within).map_or(within, |found| Span {
                start: found.start + error.range.start,
                end: found.start + error.range.end,
            });
            let diagnostic = Diagnostic::error(span, error.to_string());
            let contexts: Vec<&str> =
                scope.iter().copied().filter(|name| Function::named(name).is_none()).collect();
            match &error.kind {
                SyntaxErrorKind::UnknownContext(name) => diagnostic
                    .hint(format!("the contexts here are {}", contexts.join(", ")))
                    .suggest(name, contexts),
                SyntaxErrorKind::UnknownFunction(name) if Function::named(name).is_none() => {
                    diagnostic.suggest(name, Function::names())
                }
                SyntaxErrorKind::Unexpected(token) if token.starts_with('"') => {
                    diagnostic.hint("text in an expression takes single quotes")
                }
                _ => diagnostic,
            }
        })
    }

    fn locate(&self, text: &str, within: Span) -> Option<Span> {
        let start = within.start + self.source[within.range()].find(text)?;
        Some(Span { start, end: start + text.len() })
    }
}

/// Returns the length of the `${{ ... }}` that `text` starts with. Braces in quotes do not close it.
fn closed_length(text: &str) -> Option<usize> {
    let mut quoted = false;
    let closes = |pair: &[u8]| {
        quoted ^= pair[0] == b'\'';
        !quoted && pair == b"}}"
    };
    text.as_bytes().windows(2).position(closes).map(|index| index + 2)
}

impl Template {
    /// Parses text with `${{ }}` that stands at `span` of a file other than a workflow.
    pub fn parse(source: &str, span: Span, text: &str, scope: Scope) -> Result<Self, Diagnostic> {
        Ok(Self { span, kind: Kind::Parts(Checker::new(source, Vec::new()).parts(text, span, scope)?) })
    }

    /// Parses a condition, with or without `${{ }}`, as [`Template::parse`] parses text.
    pub fn parse_condition(source: &str, span: Span, text: &str, scope: Scope) -> Result<Self, Diagnostic> {
        if text.contains("${{") {
            return Self::parse(source, span, text.trim(), scope);
        }
        let value = Checker::new(source, Vec::new()).expression(text, span, scope)?;
        Ok(Self { span, kind: Kind::Parts(vec![Spanned { value, span }]) })
    }
}
