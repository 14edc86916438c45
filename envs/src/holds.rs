//! Limits on the versions that a resolver may choose, such as `numpy<2`.

use std::fmt;

use pep440_rs::VersionSpecifiers;
use rattler_conda_types::ParseStrictness;
use repro_model::{Manager, normalised};

use crate::{Error, Result, specifier};

/// Keeps a package of conda or PyPI within a range of versions.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hold {
    /// Without one, the hold is for the package of that name in both.
    pub manager: Option<Manager>,
    pub name: String,
    pub specifier: String,
}

impl Hold {
    /// Reads `NAME` followed by a specifier. Any other text, such as a bare name or an address, gives `None`.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let text = text.trim();
        let start = text.find(|letter: char| !letter.is_ascii_alphanumeric() && !"._-".contains(letter))?;
        let (name, rest) = text.split_at(start);
        let specifier: String = rest.split_whitespace().collect();
        if name.is_empty() || !specifier.starts_with(['<', '>', '=', '!', '~']) {
            return None;
        }
        let is_valid = specifier.parse::<VersionSpecifiers>().is_ok()
            || specifier::version_spec(&specifier, ParseStrictness::Strict).is_some();
        if !is_valid {
            let message = format!("`{specifier}` in `{text}` is no range of versions, as `<2` is");
            return Some(Err(Error::Invalid(message)));
        }
        Some(Ok(Self { manager: None, name: name.into(), specifier }))
    }

    pub fn exactly(manager: Manager, name: &str, version: &str) -> Self {
        Self { manager: Some(manager), name: name.into(), specifier: format!("=={version}") }
    }

    /// Hides every release, so that an installer keeps the one that is there already.
    pub fn of_all(manager: Manager, name: &str) -> Self {
        Self { manager: Some(manager), name: name.into(), specifier: "<0".into() }
    }

    pub fn is_for(&self, manager: Manager, name: &str) -> bool {
        self.manager.is_none_or(|own| own == manager)
            && match manager {
                Manager::Pypi => normalised(&self.name) == normalised(name),
                Manager::Conda => self.name.eq_ignore_ascii_case(name),
                Manager::Apt | Manager::Download => false,
            }
    }

    /// Whether the hold names one release. As for pip, that one may then be a yanked one.
    pub fn is_exact(&self) -> bool {
        self.specifier.starts_with("==") && !self.specifier.contains(['*', ','])
    }

    pub fn admits(&self, manager: Manager, version: &str) -> bool {
        match self.specifier.parse::<VersionSpecifiers>() {
            Ok(range) if manager == Manager::Pypi => {
                version.parse().is_ok_and(|version| range.contains(&version))
            }
            _ => !specifier::excludes(&self.specifier, version),
        }
    }

    /// Returns the hold as a line of a constraints file, which lacks conda's `=1.2`.
    pub(crate) fn for_pip(&self) -> String {
        match self.specifier.strip_prefix('=').filter(|rest| !rest.starts_with('=')) {
            Some(start) => format!("{}=={}.*", self.name, start.trim_end_matches(".*")),
            None => self.to_string(),
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.name, self.specifier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_with_a_range_is_a_hold() {
        for plain in ["numpy", "g++", "team/tools@v1", "alpine:3.20", "https://a.test/x?y=1", "<2"] {
            assert!(Hold::parse(plain).is_none(), "{plain}");
        }
        assert_eq!(Hold::parse(" NumPy >= 1, <2 ").unwrap().unwrap().to_string(), "NumPy>=1,<2");
        assert!(Hold::parse("numpy<<2").unwrap().is_err());
        assert_eq!(Hold::parse("numpy=1.26").unwrap().unwrap().for_pip(), "numpy==1.26.*");
    }

    #[test]
    fn each_manager_compares_by_its_own_rules() {
        let hold = Hold::parse("My_Lib<2").unwrap().unwrap();
        assert!(hold.is_for(Manager::Pypi, "my-lib") && hold.is_for(Manager::Conda, "my_lib"));
        assert!(!hold.is_for(Manager::Conda, "my-lib") && !hold.is_for(Manager::Apt, "my_lib"));
        let admitted =
            |manager| ["1.26.4", "2.0.0rc1", "2.0", "10"].map(|version| hold.admits(manager, version));
        assert_eq!(admitted(Manager::Pypi), [true, false, false, false]);
        assert_eq!(admitted(Manager::Conda), [true, true, false, false]);
        assert!(!Hold::of_all(Manager::Pypi, "pip").admits(Manager::Pypi, "0.2"));
    }
}
