//! The `filters` of a listing.

use std::collections::HashMap;

use fancy_regex::Regex;
use serde::Deserialize;

use crate::fault::{Fault, Outcome};

#[derive(Default)]
pub struct Filters(HashMap<String, Vec<String>>);

/// Docker's own client writes a set, and others write a list.
#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    List(Vec<String>),
    Set(HashMap<String, bool>),
}

impl Filters {
    /// Refuses any filter but the `known` ones, since a listing that ignored it would be wrong.
    pub fn parse(text: &str, known: &[&str]) -> Outcome<Self> {
        let all: HashMap<String, Values> = match text {
            "" => HashMap::new(),
            _ => serde_json::from_str(text).map_err(|_| Fault::invalid("invalid filter"))?,
        };
        if let Some(name) = all.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(Fault::invalid(format!("invalid filter '{name}'")));
        }
        let listed = |(name, values)| match values {
            Values::List(list) => (name, list),
            Values::Set(set) => (name, set.into_keys().collect()),
        };
        Ok(Self(all.into_iter().map(listed).collect()))
    }

    fn values(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, name: &str) -> bool {
        !self.values(name).is_empty()
    }

    /// Whether the filter is absent, or one of its values fits.
    pub fn allows(&self, name: &str, fits: impl Fn(&str) -> bool) -> bool {
        !self.has(name) || self.values(name).iter().any(|value| fits(value))
    }

    pub fn allows_flag(&self, name: &str, flag: bool) -> bool {
        self.allows(name, |value| ["1", "true"].contains(&value) == flag)
    }

    /// The values of this filter are regular expressions.
    pub fn allows_name(&self, name: &str) -> bool {
        self.allows("name", |pattern| {
            Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(name).unwrap_or(false))
        })
    }

    /// Unlike other filters, all labels must be there.
    pub fn allows_labels<'l>(&self, label: impl Fn(&str) -> Option<&'l String>) -> bool {
        let is_there = |wanted: &String| match wanted.split_once('=') {
            Some((key, value)) => label(key).is_some_and(|own| own == value),
            None => label(wanted).is_some(),
        };
        self.values("label").iter().all(is_there) && !self.values("label!").iter().any(is_there)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_value_of_a_filter_must_fit_but_all_labels() {
        let labels = HashMap::from([("a".to_owned(), "1".to_owned()), ("b".into(), String::new())]);
        for (text, is_allowed) in [
            ("", true),
            (r#"{"label": {"a=1": true, "b": true}, "name": ["^x$", "^/d.$"]}"#, true),
            (r#"{"label": ["a=1", "c"]}"#, false),
            (r#"{"label": ["a=2"]}"#, false),
            (r#"{"name": ["("]}"#, false),
        ] {
            let filters = Filters::parse(text, &["label", "name"]).unwrap();
            assert_eq!(
                filters.allows_labels(|key| labels.get(key)) && filters.allows_name("/db"),
                is_allowed,
                "{text}"
            );
        }
        assert_eq!(Filters::parse(r#"{"size": ["1"]}"#, &[]).err().unwrap().message, "invalid filter 'size'");
    }
}
