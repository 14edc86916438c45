//! YAML whose text may hold `${{ }}`, and its evaluation.

use crate::expr::{Context, EvalError, Evaluation, Expr};
use crate::{Diagnostic, Object, Span, Spanned, Value};

/// A part of a workflow that becomes a [`Value`] once its contexts are known.
#[derive(Debug, Clone)]
pub struct Template {
    pub span: Span,
    pub(crate) kind: Kind,
}

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    Literal(Value),
    /// Literal text and expressions. A lone expression keeps its type, and more parts make text.
    Parts(Vec<Spanned<Expr>>),
    List(Vec<Template>),
    Map(Vec<Entry>),
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    /// `None` is `${{ insert }}`, which merges the value's entries into the mapping.
    pub key: Option<Template>,
    pub value: Template,
}

impl Template {
    pub fn evaluate(&self, context: &Context) -> Result<Value, Diagnostic> {
        self.value(&mut Evaluation::new(context))
    }

    fn value(&self, run: &mut Evaluation) -> Result<Value, Diagnostic> {
        let at = |span| move |error: EvalError| Diagnostic::error(span, error.to_string());
        match &self.kind {
            Kind::Literal(value) => Ok(value.clone()),
            Kind::Parts(parts) if parts.len() == 1 => run.value(&parts[0].value).map_err(at(parts[0].span)),
            Kind::Parts(parts) => {
                let mut text = String::new();
                for part in parts {
                    let value = run.value(&part.value).map_err(at(part.span))?;
                    run.append(&mut text, &value.text()).map_err(at(part.span))?;
                }
                Ok(text.into())
            }
            Kind::List(items) => {
                let mut values = Vec::new();
                for item in items {
                    match (&item.kind, item.value(run)?) {
                        // GitHub splices in a list that an expression gives.
                        (Kind::Parts(_), Value::Array(more)) => {
                            run.spend(size_of_val(more.as_slice())).map_err(at(item.span))?;
                            values.extend(more.iter().cloned());
                        }
                        (_, value) => values.push(value),
                    }
                }
                Ok(values.into())
            }
            Kind::Map(entries) => {
                let mut pairs = Vec::new();
                for Entry { key, value } in entries {
                    match (key, value.value(run)?) {
                        (Some(key), result) => pairs.push((key.value(run)?.text().into_owned(), result)),
                        (None, Value::Object(more)) => {
                            pairs.extend(more.iter().map(|(name, value)| (name.to_owned(), value.clone())));
                        }
                        (None, other) => return Err(value.mismatch("a mapping to insert", &other)),
                    }
                }
                Ok(pairs.into_iter().collect::<Object>().into())
            }
        }
    }

    /// Evaluates to text. A list or a mapping is an error.
    pub fn text(&self, context: &Context) -> Result<String, Diagnostic> {
        self.as_text(&self.evaluate(context)?)
    }

    /// Evaluates to true or false. A missing value is false.
    pub fn flag(&self, context: &Context) -> Result<bool, Diagnostic> {
        let value = self.evaluate(context)?;
        match value.text().to_lowercase().as_str() {
            "true" => Ok(true),
            "false" | "" => Ok(false),
            _ => Err(self.mismatch("true or false", &value)),
        }
    }

    /// Evaluates to a number. A missing value is zero.
    pub fn number(&self, context: &Context) -> Result<f64, Diagnostic> {
        let value = self.evaluate(context)?;
        Some(value.number())
            .filter(|number| !number.is_nan())
            .ok_or_else(|| self.mismatch("a number", &value))
    }

    /// Evaluates a mapping of names to text, such as `env` or `with`.
    pub fn pairs(&self, context: &Context) -> Result<Vec<(String, String)>, Diagnostic> {
        match self.evaluate(context)? {
            Value::Null => Ok(Vec::new()),
            Value::Object(object) => object
                .iter()
                .map(|(name, value)| Ok((name.to_owned(), self.get(name).unwrap_or(self).as_text(value)?)))
                .collect(),
            other => Err(self.mismatch("a mapping", &other)),
        }
    }

    fn as_text(&self, value: &Value) -> Result<String, Diagnostic> {
        if value.is_scalar() { Ok(value.text().into()) } else { Err(self.mismatch("text", value)) }
    }

    pub(crate) fn mismatch(&self, expected: &str, found: &Value) -> Diagnostic {
        Diagnostic::error(self.span, format!("expected {expected}, but this gives {}", found.describe()))
    }

    /// Returns the value of a scalar that holds no expression.
    pub fn literal(&self) -> Option<&Value> {
        match &self.kind {
            Kind::Literal(value) => Some(value),
            _ => None,
        }
    }

    /// Returns a literal's text and place. The text is empty for anything but a literal.
    pub(crate) fn word(&self) -> Spanned<String> {
        Spanned {
            value: self.literal().map(|value| value.text().into()).unwrap_or_default(),
            span: self.span,
        }
    }

    /// Returns a scalar's text, with its expressions as they stand in `source`.
    pub fn written(&self, source: &str) -> String {
        let Kind::Parts(parts) = &self.kind else { return self.word().value };
        let written = |part: &Spanned<Expr>| match &part.value {
            Expr::Literal(text) => text.text().into_owned(),
            _ => source[part.span.range()].to_owned(),
        };
        parts.iter().map(written).collect()
    }

    /// Splits a scalar into pairs of an expression, as it stands in `source`, and its value. Literal text has
    /// no expression.
    pub fn parts(&self, context: &Context, source: &str) -> Vec<(Option<String>, String)> {
        let Kind::Parts(parts) = &self.kind else { return vec![(None, self.word().value)] };
        let part = |part: &Spanned<Expr>| {
            let written = source[part.span.range()].trim_start_matches("${{").trim_end_matches("}}").trim();
            let value = Evaluation::new(context).value(&part.value).unwrap_or_default();
            ((!matches!(part.value, Expr::Literal(_))).then(|| written.into()), value.text().into())
        };
        parts.iter().map(part).collect()
    }

    /// Evaluates as much as possible. An expression that fails counts as empty.
    pub fn best_effort_values(&self, context: &Context) -> Vec<Value> {
        match (self.evaluate(context), &self.kind) {
            (Ok(value), _) => vec![value],
            (_, Kind::Parts(parts)) => {
                let text = |part: &Spanned<Expr>| {
                    Evaluation::new(context).value(&part.value).unwrap_or_default().text().into_owned()
                };
                vec![parts.iter().map(text).collect::<String>().into()]
            }
            (_, Kind::List(items)) => {
                items.iter().flat_map(|item| item.best_effort_values(context)).collect()
            }
            _ => self.entries().flat_map(|(_, value)| value.best_effort_values(context)).collect(),
        }
    }

    /// Rewrites a scalar as one expression, without `${{ }}`.
    pub fn as_expression(&self) -> Option<String> {
        Some(match &self.kind {
            Kind::Literal(value) => Expr::Literal(value.clone()).to_string(),
            Kind::Parts(parts) if parts.len() == 1 => parts[0].value.to_string(),
            Kind::Parts(parts) => {
                let holes: String = (0..parts.len()).map(|index| format!("{{{index}}}")).collect();
                let values: String = parts.iter().map(|part| format!(", {}", part.value)).collect();
                format!("format('{holes}'{values})")
            }
            Kind::List(_) | Kind::Map(_) => return None,
        })
    }

    /// Returns the value under a literal key of a mapping.
    pub fn get(&self, name: &str) -> Option<&Template> {
        self.entries()
            .find(|(key, _)| key.literal().is_some_and(|key| key.text() == name))
            .map(|(_, value)| value)
    }

    /// Returns the keys of a mapping, or `None` if an expression computes any of them.
    pub fn keys(&self) -> Option<Vec<Spanned<String>>> {
        let Kind::Map(entries) = &self.kind else { return self.literal().map(|_| Vec::new()) };
        entries
            .iter()
            .map(|entry| entry.key.as_ref().filter(|key| key.literal().is_some()).map(Self::word))
            .collect()
    }

    /// Lists the keys and values of a mapping.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&Template, &Template)> {
        let entries = if let Kind::Map(entries) = &self.kind { entries.as_slice() } else { &[] };
        entries.iter().filter_map(|entry| Some((entry.key.as_ref()?, &entry.value)))
    }

    /// Returns the items of a list. Null counts as an empty list, and anything else as a list of one.
    pub fn items(&self) -> &[Template] {
        match &self.kind {
            Kind::List(items) => items,
            Kind::Literal(Value::Null) => &[],
            _ => std::slice::from_ref(self),
        }
    }

    /// Calls `visit` on every expression and subexpression, with the place of its `${{ }}`.
    pub(crate) fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Expr, Span)) {
        match &self.kind {
            Kind::Literal(_) => {}
            Kind::Parts(parts) => {
                for part in parts {
                    part.value.walk(&mut |expr| visit(expr, part.span));
                }
            }
            Kind::List(items) => {
                for item in items {
                    item.walk(visit);
                }
            }
            Kind::Map(entries) => {
                for Entry { key, value } in entries {
                    if let Some(key) = key {
                        key.walk(visit);
                    }
                    value.walk(visit);
                }
            }
        }
    }

    /// Whether any expression here reads the named context.
    pub fn reads(&self, context: &str) -> bool {
        let mut found = false;
        self.walk(&mut |expr, _| found |= matches!(expr, Expr::Context(name) if name == context));
        found
    }

    /// Whether the named context is read other than by the name of a property, as in `toJSON(secrets)`.
    pub fn reads_all_of(&self, context: &str) -> bool {
        let mut uses = 0;
        self.walk(&mut |expr, _| uses += usize::from(matches!(expr, Expr::Context(name) if name == context)));
        uses > self.properties_of(context).len()
    }

    /// Lists the properties of the named context that are read by name, such as the `X` of `secrets.X`.
    pub fn properties_of(&self, context: &str) -> Vec<Spanned<String>> {
        let mut names = Vec::new();
        self.walk(&mut |expr, span| {
            if let Expr::Index(base, index) = expr
                && let (Expr::Context(base), Expr::Literal(name)) = (&**base, &**index)
                && base == context
            {
                names.push(Spanned { value: name.text().into(), span });
            }
        });
        names
    }
}
