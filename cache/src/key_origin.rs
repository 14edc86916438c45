//! What a key was made of, and how two keys differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyOrigin {
    /// The key's parts, in order. A key that was given as plain text has none.
    pub parts: Vec<KeyPart>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyPart {
    /// The expression that gave the value. Literal text has none.
    pub expression: Option<String>,
    pub value: String,
    /// The files whose hash is in the value, each with the start of its own digest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "kebab-case")]
pub enum Change {
    Edited {
        file: String,
    },
    Added {
        file: String,
    },
    Deleted {
        file: String,
    },
    Value {
        expression: String,
        before: String,
        after: String,
    },
    /// The keys are not written alike, so their parts cannot be compared.
    Key {
        before: String,
        after: String,
    },
}

impl KeyOrigin {
    /// Returns the changes of each part whose value differs from `before`. Returns `None` unless both keys have the
    /// same expressions and literal text.
    pub fn changes_since(&self, before: &Self) -> Option<Vec<Vec<Change>>> {
        let pairs = || before.parts.iter().zip(&self.parts);
        let is_alike = |(old, new): (&KeyPart, &KeyPart)| {
            old.expression == new.expression && (old.expression.is_some() || old.value == new.value)
        };
        if self.parts.is_empty() || self.parts.len() != before.parts.len() || !pairs().all(is_alike) {
            return None;
        }
        let changed = pairs().filter(|(old, new)| old.value != new.value);
        Some(changed.map(|(old, new)| changes(old, new)).collect())
    }
}

fn changes(old: &KeyPart, new: &KeyPart) -> Vec<Change> {
    let names: BTreeSet<&String> = old.files.keys().chain(new.files.keys()).collect();
    let of_file = |name: &String| match (old.files.get(name), new.files.get(name), name.clone()) {
        (None, _, file) => Some(Change::Added { file }),
        (_, None, file) => Some(Change::Deleted { file }),
        (before, after, file) => (before != after).then_some(Change::Edited { file }),
    };
    let mut changes: Vec<Change> = names.into_iter().filter_map(of_file).collect();
    if changes.is_empty() {
        let expression = new.expression.clone().unwrap_or_default();
        changes.push(Change::Value { expression, before: old.value.clone(), after: new.value.clone() });
    }
    changes
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Edited { file } => write!(out, "{file} changed"),
            Self::Added { file } => write!(out, "{file} was added"),
            Self::Deleted { file } => write!(out, "{file} was deleted"),
            Self::Value { expression, before, after } => {
                write!(out, "{expression} changed from `{before}` to `{after}`")
            }
            Self::Key { before, after } => write!(out, "the key changed from `{before}` to `{after}`"),
        }
    }
}
