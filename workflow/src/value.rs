//! The values of the expression language, with its loose comparisons.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use crate::number;

/// A JSON-like value. Clones share their contents.
///
/// `PartialEq` is structural. The language's `==` is [`Value::loosely_equals`].
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Number(f64),
    String(Arc<str>),
    Array(Arc<Vec<Value>>),
    Object(Arc<Object>),
}

/// Properties in the order written, looked up without regard to case.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Object {
    properties: IndexMap<String, Value>,
    #[serde(skip)]
    is_case_sensitive: bool,
}

impl Object {
    /// Makes lookups tell `a` from `A`, as they do in the `env` context of a Linux runner.
    pub fn case_sensitive(self) -> Self {
        Self { is_case_sensitive: true, ..self }
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.position(name).map(|index| &self.properties[index])
    }

    /// Sets a property, replacing one whose name differs only in case.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        match self.position(name) {
            Some(index) => self.properties[index] = value.into(),
            None => {
                self.properties.insert(name.to_owned(), value.into());
            }
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        match self.properties.get_index_of(name) {
            None if !self.is_case_sensitive => {
                self.properties.keys().position(|key| fold(key).eq(fold(name)))
            }
            exact => exact,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.properties.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.properties.values()
    }

    pub fn is_empty(&self) -> bool {
        self.properties.is_empty()
    }
}

impl<K: Into<String>, V: Into<Value>> FromIterator<(K, V)> for Object {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let properties = pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { properties, is_case_sensitive: false }
    }
}

/// Folds case as .NET's ordinal comparison does: each character maps to exactly one, and the dotless `ı` is
/// left alone.
pub(crate) fn fold(text: &str) -> impl Iterator<Item = char> + '_ {
    text.chars().map(|letter| {
        let mut upper = letter.to_uppercase();
        if upper.len() == 1 && letter != 'ı' { upper.next().unwrap_or(letter) } else { letter }
    })
}

impl Value {
    pub fn is_truthy(&self) -> bool {
        match self {
            Self::Null => false,
            Self::Bool(flag) => *flag,
            Self::Number(number) => *number != 0.0 && !number.is_nan(),
            Self::String(text) => !text.is_empty(),
            Self::Array(_) | Self::Object(_) => true,
        }
    }

    pub fn is_scalar(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Object(_))
    }

    /// Returns the value as `${{ }}` prints it.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "".into(),
            Self::Bool(flag) => if *flag { "true" } else { "false" }.into(),
            Self::Number(number) => number::format(*number).into(),
            Self::String(text) => Cow::Borrowed(text),
            Self::Array(_) => "Array".into(),
            Self::Object(_) => "Object".into(),
        }
    }

    pub fn number(&self) -> f64 {
        match self {
            Self::Null => 0.0,
            Self::Bool(flag) => f64::from(*flag),
            Self::Number(number) => *number,
            Self::String(text) => number::coerce(text),
            Self::Array(_) | Self::Object(_) => f64::NAN,
        }
    }

    /// Returns the named property, or null.
    pub fn get(&self, name: &str) -> &Value {
        match self {
            Self::Object(object) => object.get(name).unwrap_or(&Self::Null),
            _ => &Self::Null,
        }
    }

    /// Lists the scalars within this value, depth first.
    pub fn leaves(&self) -> Vec<&Value> {
        match self {
            Self::Array(items) => items.iter().flat_map(Self::leaves).collect(),
            Self::Object(object) => object.values().flat_map(Self::leaves).collect(),
            scalar => vec![scalar],
        }
    }

    /// Orders two values as the language does. An array or an object equals only itself.
    pub fn loose_order(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::String(left), Self::String(right)) => Some(fold(left).cmp(fold(right))),
            (Self::Array(left), Self::Array(right)) => Arc::ptr_eq(left, right).then_some(Ordering::Equal),
            (Self::Object(left), Self::Object(right)) => Arc::ptr_eq(left, right).then_some(Ordering::Equal),
            _ => self.number().partial_cmp(&other.number()),
        }
    }

    pub fn loosely_equals(&self, other: &Self) -> bool {
        self.loose_order(other) == Some(Ordering::Equal)
    }

    /// Describes the value for an error message.
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Null => "nothing".into(),
            Self::Array(_) => "a list".into(),
            Self::Object(_) => "a mapping".into(),
            Self::String(text) if text.is_empty() => "empty text".into(),
            // Quoting only a part would get a secret past the masking of logs.
            Self::String(text) if text.len() > 60 => "long text".into(),
            scalar => format!("`{}`", scalar.text()),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Number(number) if number.fract() == 0.0 && number.abs() < 1e15 => {
                serializer.serialize_i64(*number as i64)
            }
            Self::Number(number) if number.is_finite() => serializer.serialize_f64(*number),
            Self::Number(_) | Self::String(_) => serializer.serialize_str(&self.text()),
            Self::Array(items) => items.as_slice().serialize(serializer),
            Self::Object(object) => object.as_ref().serialize(serializer),
        }
    }
}

impl From<serde_json::Value> for Value {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => flag.into(),
            Json::Number(number) => number.as_f64().unwrap_or(f64::NAN).into(),
            Json::String(text) => text.into(),
            Json::Array(items) => items.into_iter().map(Self::from).collect::<Vec<_>>().into(),
            Json::Object(pairs) => pairs.into_iter().collect::<Object>().into(),
        }
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text.into())
    }
}

impl From<Vec<Value>> for Value {
    fn from(items: Vec<Value>) -> Self {
        Self::Array(items.into())
    }
}

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        Self::Object(object.into())
    }
}
