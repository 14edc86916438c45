//! Version specifiers as requirements write them, such as `>=1.2,<2`.

use rattler_conda_types::{MatchSpec, ParseStrictness, Version, VersionSpec};

use crate::{Error, Result};

/// rattler's parsers recurse at each parenthesis, and have no limit of their own.
const MAX_PARENTHESES: usize = 32;

fn is_shallow(text: &str) -> bool {
    text.matches('(').count() <= MAX_PARENTHESES
}

pub(crate) fn version_spec(text: &str, strictness: ParseStrictness) -> Option<VersionSpec> {
    is_shallow(text).then(|| VersionSpec::from_str(text, strictness).ok())?
}

/// Parses a request for a conda package, without the channel that it may name.
pub fn match_spec(text: &str) -> Result<MatchSpec> {
    if !is_shallow(text) {
        let name = crate::CondaSpec::name_of(text);
        return Err(Error::Invalid(format!("the spec of `{name}` has over {MAX_PARENTHESES} parentheses")));
    }
    MatchSpec::from_str(text.rsplit("::").next().unwrap_or(text), ParseStrictness::Lenient)
        .map_err(|error| Error::Invalid(format!("`{text}` is not a conda package spec: {error}")))
}

/// Whether the specifier rules the version out. conda's rules cover PEP 440's operators. What they cannot read,
/// such as Poetry's `^1.2`, rules nothing out.
pub fn excludes(specifier: &str, version: &str) -> bool {
    version_spec(specifier, ParseStrictness::Lenient)
        .zip(version.parse::<Version>().ok())
        .is_some_and(|(specifier, version)| !specifier.matches(&version))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hold;

    #[test]
    fn parentheses_nest_up_to_the_limit_and_any_more_are_refused() {
        let nested = |depth| format!(">=1,{}<2{}", "(".repeat(depth), ")".repeat(depth));
        assert!(excludes(&nested(MAX_PARENTHESES), "3"));
        assert!(match_spec(&format!("six {}", nested(MAX_PARENTHESES))).is_ok());

        let deep = nested(100_000);
        assert!(!excludes(&deep, "3"));
        assert!(Hold::parse(&format!("six{deep}")).unwrap().is_err());
        let refusal = match_spec(&format!("six {deep}")).unwrap_err();
        assert_eq!(refusal.to_string(), "the spec of `six` has over 32 parentheses");
    }
}
