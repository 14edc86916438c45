//! Version specifiers as requirements write them, such as `>=1.2,<2`.

use rattler_conda_types::{ParseStrictness, Version, VersionSpec};

/// Whether the specifier rules the version out. conda's rules cover PEP 440's operators. What they cannot read,
/// such as Poetry's `^1.2`, rules nothing out.
pub fn excludes(specifier: &str, version: &str) -> bool {
    let specifier = VersionSpec::from_str(specifier, ParseStrictness::Lenient);
    specifier
        .ok()
        .zip(version.parse::<Version>().ok())
        .is_some_and(|(specifier, version)| !specifier.matches(&version))
}
