//! How a run checked the project out, so that a resumed run can do the same with a newer commit.

use serde::{Deserialize, Serialize};

/// The inputs of `actions/checkout` that decide what a checkout holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckoutOptions {
    /// How many commits of history, or 0 for all of every branch and tag.
    pub depth: u32,
    pub tags: bool,
    pub submodules: Submodules,
    pub lfs: bool,
    /// The folders, or without `is_cone` the patterns, of a sparse checkout.
    pub sparse: Vec<String>,
    pub is_cone: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Submodules {
    #[default]
    None,
    Direct,
    Recursive,
}

/// The checkout that [`crate::RunInputs::sources`] is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceCheckout {
    pub options: CheckoutOptions,
    /// Empty if a bare commit was asked for.
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub commit: String,
    /// It is of a pull request's head, and not of its merge.
    pub is_head: bool,
}
