//! What steps ask package managers for. The lock ties each pin of a step to the requests that it answers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Manager {
    Apt,
    Conda,
    Pypi,
    /// A plain download, whose name is the file's address.
    Download,
}

impl Manager {
    /// Returns where the packages come from of the layer that the lock has under this key.
    pub fn of_layer(key: &str) -> Self {
        match key.split('-').next() {
            Some("conda") => Self::Conda,
            Some("pip") => Self::Pypi,
            _ => Self::Apt,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Apt => "apt",
            Self::Conda => "conda",
            Self::Pypi => "pypi",
            Self::Download => "download",
        }
    }
}

/// A name with its manager, since conda's `numpy` is not PyPI's.
pub type PinName = (Manager, String);

pub type Versions = BTreeMap<PinName, BTreeSet<String>>;

/// The name in a request that concerns every package, as `apt-get upgrade` does.
pub const EVERY_PACKAGE: &str = "*";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PinRequest {
    /// The step's name as the workflow has it.
    pub step: String,
    pub manager: Manager,
    pub name: String,
    /// The version specifiers and the options that sway the choice, such as `>=2 --upgrade`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub asks: String,
    /// The version that the step fetched for this request. It is `None` if an installed version already satisfied
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub got: Option<String>,
}

impl PinRequest {
    pub fn pin_name(&self) -> PinName {
        (self.manager, self.name.clone())
    }

    /// Whether both requests ask for the same thing. The step is ignored, so a request may move between steps.
    pub fn asks_as(&self, other: &Self) -> bool {
        (self.manager, &self.name, &self.asks) == (other.manager, &other.name, &other.asks)
    }

    /// Whether both requests asked for the same thing and got the same version.
    pub fn repeats(&self, other: &Self) -> bool {
        self.asks_as(other) && self.got == other.got
    }
}
