//! The `with` of a step whose action is built in.

use indexmap::IndexMap;
use repro_core::SourceFile;
use repro_workflow::{ActionRef, Spanned, Step, StepBody};

use crate::{CacheKey, Release};

/// A step's evaluated inputs. The values are trimmed, and the names are in lower case.
#[derive(Default)]
pub struct ActionInputs {
    values: IndexMap<String, String>,
    /// The step's `PATH:LINE`.
    pub(crate) place: String,
    /// The action's name, without its ref.
    pub(crate) action: String,
    pub(crate) git_ref: String,
    /// The release that `git_ref` names, if any.
    pub(crate) release: Option<Release>,
    /// The input `key`, with the expression that gave each part of it.
    pub(crate) key: CacheKey,
}

impl ActionInputs {
    pub fn new(given: Vec<(String, String)>) -> Self {
        let values =
            given.into_iter().map(|(name, value)| (name.to_lowercase(), value.trim().into())).collect();
        Self { values, ..Self::default() }
    }

    /// The inputs that the step gives, by their names in lower case.
    pub fn given(&self) -> &IndexMap<String, String> {
        &self.values
    }

    /// Adds what the workflow's text says about the step: its place, its action and the parts of its cache key.
    pub fn of_step(self, file: &SourceFile, step: &Step, key: CacheKey) -> Self {
        let mut inputs = Self { place: file.place(step.span), release: Release::of(step, file), key, ..self };
        if let StepBody::Uses { action: Spanned { value: ActionRef::Remote { name, git_ref }, .. }, .. } =
            &step.body
        {
            inputs.action.clone_from(name);
            inputs.git_ref.clone_from(git_ref);
        }
        inputs
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Returns the names of the inputs that are not among `known`, except those that are empty or `false`.
    pub fn beyond(&self, known: &[&str]) -> impl Iterator<Item = &String> {
        let asks = |value: &str| !value.is_empty() && !value.eq_ignore_ascii_case("false");
        let unknown =
            self.values.iter().filter(move |(name, value)| asks(value) && !known.contains(&name.as_str()));
        unknown.map(|(name, _)| name)
    }
}
