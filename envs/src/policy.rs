//! The rules under which a command may resolve packages and change the lock.

use jiff::civil::Date;
use repro_model::normalised;

use crate::Hold;
use crate::image_name::unversioned;

#[derive(Debug, Clone, Default)]
pub struct Policy {
    /// Fail rather than resolve anything, and never write.
    pub locked: bool,
    pub offline: bool,
    /// Resolve the packages of conda, PyPI and Ubuntu anew, as they stood on this day.
    pub as_of: Option<Date>,
    pub update: Update,
    /// What is resolved stays within these ranges.
    pub holds: Vec<Hold>,
    /// A layer whose pins do not fit together is unsolvable. Otherwise the pins that are in the way move.
    pub is_strict: bool,
    /// `ubuntu-latest` names the release that the lock has for each cell, as in a mix of two locks.
    pub keeps_runners: bool,
}

/// Which pins `--update` releases.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Update {
    #[default]
    Nothing,
    Everything,
    Packages(Vec<String>),
}

impl Update {
    pub(crate) fn moves(&self, name: &str) -> bool {
        matches!(self, Self::Packages(names) if names.iter().any(|given| is_called(name, given)))
            || *self == Self::Everything
    }
}

/// Whether `given` refers to the pin `name`. An action may be given without its ref, and an image without its
/// tag. A package of PyPI may be spelled in any of its ways.
pub(crate) fn is_called(name: &str, given: &str) -> bool {
    name == given
        || name == normalised(given)
        || unversioned(name) != name && unversioned(name).eq_ignore_ascii_case(given)
}
