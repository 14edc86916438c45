//! Checks a YAML tree against GitHub's grammar, and parses the expressions in it.

mod grammar;
mod interpolate;

use std::collections::HashSet;

use crate::expr::Scope;
use crate::template::{Entry, Kind};
use crate::yaml::{self, Node};
use crate::{Diagnostic, Severity, Span, Spanned, Template, Value, number};

/// Past this many diagnostics for one file, the rest are dropped.
const MAX_DIAGNOSTICS: usize = 100;

/// Describes what may stand at some place in a workflow.
enum Shape {
    Any,
    /// A value that is not checked at all, such as a description that shows an expression.
    Ignored,
    /// Any scalar.
    Text,
    /// A scalar that is not empty.
    Name,
    Flag,
    Number,
    Nothing,
    Word(&'static [&'static str]),
    List(&'static Shape),
    /// A mapping with keys of the author's choice.
    Map(&'static Shape),
    Record(&'static Record),
    /// The first of these shapes that accepts this kind of node: scalar, list or mapping.
    Either(&'static [Shape]),
    /// A mapping whose record is chosen by the first of these keys that it has. The text is the error for a
    /// mapping with none of them.
    Keyed(&'static str, &'static [(&'static str, &'static Record)]),
    /// A shape in which expressions are allowed, with this scope.
    Within(Scope<'static>, &'static Shape),
    /// An expression, with or without `${{ }}`.
    Condition(Scope<'static>),
    /// A shape whose faults do not matter to a local run, so they are only warnings.
    Lenient(&'static Shape),
}

struct Record {
    required: &'static [&'static str],
    fields: &'static [(&'static str, Shape)],
}

/// What a node inherits from the shapes around it.
#[derive(Clone, Copy, Default)]
struct Place {
    scope: Option<Scope<'static>>,
    lenient: bool,
}

pub struct Checker<'a> {
    source: &'a str,
    pub diagnostics: Vec<Diagnostic>,
    /// Unquoted versions such as `3.10`, as they are written.
    pub lost_zeros: Vec<Spanned<String>>,
}

impl<'a> Checker<'a> {
    pub fn new(source: &'a str, diagnostics: Vec<Diagnostic>) -> Self {
        Self { source, diagnostics, lost_zeros: Vec::new() }
    }

    pub fn workflow(&mut self, root: &Node) -> Template {
        self.check(root, &Shape::Record(&grammar::WORKFLOW), Place::default())
    }

    pub fn action(&mut self, root: &Node) -> Template {
        self.check(root, &Shape::Record(&grammar::ACTION), Place::default())
    }

    fn report(&mut self, place: Place, mut diagnostic: Diagnostic) {
        if place.lenient {
            diagnostic.severity = Severity::Warning;
        }
        // The first error is kept even past the limit, or a file with many warnings would pass as valid.
        let first_error = diagnostic.is_error() && !self.diagnostics.iter().any(Diagnostic::is_error);
        // An alias repeats the faults of its anchor, so duplicates are dropped.
        if first_error || self.diagnostics.len() < MAX_DIAGNOSTICS && !self.diagnostics.contains(&diagnostic)
        {
            self.diagnostics.push(diagnostic);
        }
    }

    fn check(&mut self, node: &Node, shape: &Shape, place: Place) -> Template {
        let kind = match (shape, &node.kind) {
            (Shape::Within(scope, inner), _) => {
                return self.check(node, inner, Place { scope: Some(scope), ..place });
            }
            (Shape::Ignored, _) => Kind::Literal(Value::Null),
            (Shape::Lenient(inner), _) => return self.check(node, inner, Place { lenient: true, ..place }),
            (Shape::Condition(scope), yaml::Kind::Scalar(value)) => {
                self.condition(value, node.span, scope, place)
            }
            (_, yaml::Kind::Scalar(Value::String(text))) if text.contains("${{") => {
                self.interpolate(text, node.span, place)
            }
            (Shape::Either(shapes), _)
                if let Some(shape) = shapes.iter().find(|shape| shape.accepts(node)) =>
            {
                return self.check(node, shape, place);
            }
            (_, _) if !shape.accepts(node) => self.refuse(node, shape, place),
            (_, yaml::Kind::Scalar(value)) => {
                if !matches!(shape, Shape::Number) {
                    self.check_version(value, node.span, place);
                }
                Kind::Literal(value.clone())
            }
            (_, yaml::Kind::List(items)) => {
                let shape = if let Shape::List(item) = shape { item } else { &Shape::Any };
                Kind::List(items.iter().map(|item| self.check(item, shape, place)).collect())
            }
            (_, yaml::Kind::Map(entries)) => self.mapping(node.span, entries, shape, place),
        };
        Template { span: node.span, kind }
    }

    fn refuse(&mut self, node: &Node, shape: &Shape, place: Place) -> Kind {
        let (found, typed) = match &node.kind {
            yaml::Kind::Scalar(value) => (value.describe(), value.text()),
            yaml::Kind::List(_) => ("a list".into(), "".into()),
            yaml::Kind::Map(_) => ("a mapping".into(), "".into()),
        };
        let error = Diagnostic::error(node.span, format!("expected {}, found {found}", shape.describe()));
        self.report(place, error.suggest(&typed, shape.words()));
        Kind::Literal(Value::Null)
    }

    /// Warns of an unquoted version such as `3.10`, which YAML reads as another number.
    fn check_version(&mut self, value: &Value, span: Span, place: Place) {
        let written = &self.source[span.range()];
        let is_version =
            written.contains('.') && written.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if matches!(value, Value::Number(_)) && is_version && written.ends_with('0') {
            let warning = Diagnostic::warning(span, format!("`{written}` loses its last zero"));
            self.report(place, lost_zero(warning, written));
            self.lost_zeros.push(Spanned { value: written.into(), span });
        }
    }

    fn mapping(&mut self, span: Span, entries: &[(Node, Node)], shape: &Shape, place: Place) -> Kind {
        let has = |name: &str| entries.iter().any(|(key, _)| key.text() == Some(name));
        let record = match shape {
            Shape::Record(record) => Some(*record),
            Shape::Keyed(message, records) => {
                let found = records.iter().find(|(key, _)| has(key));
                if found.is_none() {
                    self.report(place, Diagnostic::error(span, *message));
                }
                // Checking it as the first kind still yields suggestions for misspelt keys.
                Some(found.unwrap_or(&records[0]).1)
            }
            _ => None,
        };
        for name in record.iter().flat_map(|record| record.required).filter(|name| !has(name)) {
            self.report(place, Diagnostic::error(span, format!("this mapping needs `{name}`")));
        }
        let mut seen = HashSet::new();
        let mut checked = Vec::new();
        for (key, value) in entries {
            if place.scope.is_some() && key.text().is_some_and(interpolate::is_insert) {
                checked.push(Entry { key: None, value: self.check(value, &Shape::Any, place) });
                continue;
            }
            let key = self.check(key, &Shape::Name, place);
            let name = key.word().value;
            if name == "<<" {
                self.report(
                    place,
                    Diagnostic::error(key.span, "GitHub does not support YAML's merge key `<<`"),
                );
                continue;
            }
            if !name.is_empty() && !seen.insert(name.to_lowercase()) {
                self.report(place, Diagnostic::error(key.span, format!("`{name}` is already defined")));
            }
            let shape = match (record, shape) {
                (Some(record), _) if !name.is_empty() => match self.field(record, &name, key.span, place) {
                    Some(shape) => shape,
                    None => continue,
                },
                (_, Shape::Map(shape)) => shape,
                _ => &Shape::Any,
            };
            let mut value = self.check(value, shape, place);
            // An empty value has no text to point at, so its key stands in for it.
            if self.source[value.span.range()].is_empty() {
                value.span = key.span;
            }
            checked.push(Entry { key: Some(key), value });
        }
        Kind::Map(checked)
    }

    /// Looks up the shape of a record's field. GitHub keeps adding keys, so an unknown one is only a warning.
    fn field(&mut self, record: &Record, name: &str, span: Span, place: Place) -> Option<&'static Shape> {
        let field = record.fields.iter().find(|(known, _)| *known == name);
        if field.is_none() && self.diagnostics.len() < MAX_DIAGNOSTICS {
            let warning = Diagnostic::warning(span, format!("unknown key `{name}` is ignored"));
            self.report(place, warning.suggest(name, record.fields.iter().map(|(known, _)| *known)));
        }
        field.map(|(_, shape)| shape)
    }
}

/// Explains what YAML makes of an unquoted version.
pub fn lost_zero(diagnostic: Diagnostic, written: &str) -> Diagnostic {
    diagnostic
        .label(format!("YAML reads this as the number {}", number::format(number::coerce(written))))
        .hint(format!("write \"{written}\" in quotes"))
}

impl Node {
    fn text(&self) -> Option<&str> {
        if let yaml::Kind::Scalar(Value::String(text)) = &self.kind { Some(text) } else { None }
    }
}

impl Shape {
    fn accepts(&self, node: &Node) -> bool {
        match (self, &node.kind) {
            (Self::Within(_, inner) | Self::Lenient(inner), _) => inner.accepts(node),
            (Self::Either(shapes), _) => shapes.iter().any(|shape| shape.accepts(node)),
            (Self::Name, yaml::Kind::Scalar(value)) => !value.text().is_empty(),
            (Self::Word(words), yaml::Kind::Scalar(value)) => words.contains(&&*value.text()),
            (Self::Any | Self::Ignored, _)
            | (Self::Text, yaml::Kind::Scalar(_))
            | (Self::Flag, yaml::Kind::Scalar(Value::Bool(_)))
            | (Self::Number, yaml::Kind::Scalar(Value::Number(_)))
            | (Self::Nothing, yaml::Kind::Scalar(Value::Null))
            | (Self::List(_), yaml::Kind::List(_))
            | (Self::Map(_) | Self::Record(_) | Self::Keyed(..), yaml::Kind::Map(_)) => true,
            _ => false,
        }
    }

    fn words(&self) -> Vec<&'static str> {
        match self {
            Self::Word(words) => words.to_vec(),
            Self::Either(shapes) => shapes.iter().flat_map(Self::words).collect(),
            _ => Vec::new(),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Any | Self::Ignored => "a value".into(),
            Self::Text | Self::Name => "text".into(),
            Self::Condition(_) => "a condition".into(),
            Self::Flag => "true or false".into(),
            Self::Number => "a number".into(),
            Self::Nothing => "nothing".into(),
            Self::Word(words) if words.len() > 5 => "a known name".into(),
            Self::Word(words) => format!("`{}`", words.join("` or `")),
            Self::List(_) => "a list".into(),
            Self::Map(_) | Self::Record(_) | Self::Keyed(..) => "a mapping".into(),
            Self::Either(shapes) => shapes.iter().map(Self::describe).collect::<Vec<_>>().join(" or "),
            Self::Within(_, inner) | Self::Lenient(inner) => inner.describe(),
        }
    }
}
