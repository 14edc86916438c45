//! The names of the built-in functions, and how many arguments each takes.

use super::SyntaxErrorKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    Always,
    Cancelled,
    Case,
    Contains,
    EndsWith,
    Failure,
    Format,
    FromJson,
    HashFiles,
    Join,
    StartsWith,
    Success,
    ToJson,
}

/// Lists the functions in the order of the enum, which [`Function::name`] relies on.
const NAMES: [(Function, &str); 13] = [
    (Function::Always, "always"),
    (Function::Cancelled, "cancelled"),
    (Function::Case, "case"),
    (Function::Contains, "contains"),
    (Function::EndsWith, "endsWith"),
    (Function::Failure, "failure"),
    (Function::Format, "format"),
    (Function::FromJson, "fromJSON"),
    (Function::HashFiles, "hashFiles"),
    (Function::Join, "join"),
    (Function::StartsWith, "startsWith"),
    (Function::Success, "success"),
    (Function::ToJson, "toJSON"),
];

impl Function {
    pub(crate) fn names() -> impl Iterator<Item = &'static str> {
        NAMES.iter().map(|(_, name)| *name)
    }

    pub(super) fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|(function, _)| *function)
    }

    pub(crate) fn reads_status(self) -> bool {
        matches!(self, Self::Always | Self::Cancelled | Self::Failure | Self::Success)
    }

    /// Whether only some places in a workflow offer this function.
    pub(crate) fn is_situational(self) -> bool {
        self.reads_status() || self == Self::HashFiles
    }

    pub(super) fn check_arity(self, count: usize) -> Result<(), SyntaxErrorKind> {
        let (fits, expected) = match self {
            Self::Success | Self::Failure => return Ok(()),
            Self::Always | Self::Cancelled => (count == 0, "no arguments"),
            Self::FromJson | Self::ToJson => (count == 1, "one argument"),
            Self::Join => (count == 1 || count == 2, "one or two arguments"),
            Self::Contains | Self::StartsWith | Self::EndsWith => (count == 2, "two arguments"),
            Self::Format | Self::HashFiles => ((1..=255).contains(&count), "1 to 255 arguments"),
            Self::Case => (count >= 3 && count % 2 == 1, "pairs of a condition and a value, then a default"),
        };
        if fits { Ok(()) } else { Err(SyntaxErrorKind::Arguments { name: self.name(), expected }) }
    }
}
