//! Named values that are compared between runs.

use std::collections::BTreeMap;

/// Maps the name that a message gives each thing, such as a file or a package, to its value.
pub type Facts = BTreeMap<String, String>;
