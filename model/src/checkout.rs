//! How a run checked the project out, so that a resumed run can do the same with a newer commit.

use serde::{Deserialize, Serialize};

/// The inputs of `actions/checkout` that decide what a checkout holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckoutOptions {
    /// The number of commits to fetch. Zero means the whole history of every branch and tag.
    pub depth: u32,
    pub tags: bool,
    pub submodules: Submodules,
    pub lfs: bool,
    /// The folders of a sparse checkout, or its patterns if `is_cone` is false.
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

/// Describes the checkout that produced [`crate::RunInputs::sources`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceCheckout {
    pub options: CheckoutOptions,
    /// The ref is empty if the workflow asked for a bare commit.
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub commit: String,
    /// Whether the commit is a pull request's head rather than its merge commit.
    pub is_head: bool,
}
