//! The version ranges that setup actions take, as conda specs, and the files that hold them.

use std::path::{Path, PathBuf};

use repro_core::{HOME, StepError, StepResult};
use repro_envs::{CondaSpec, Prefix};
use serde_json::Value;

use crate::ActionContext;

/// Returns the conda spec for `package` in a PEP 440 range, or in a semver range such as `3.x`, `^20.1` or `>=3.9
/// <3.12`.
pub fn spec(package: &str, range: &str) -> String {
    let options: Vec<String> = range.split("||").map(bounds).filter(|bounds| !bounds.is_empty()).collect();
    format!("{package} {}", options.join("|")).trim_end().into()
}

fn bounds(range: &str) -> String {
    if let Some((low, high)) = range.split_once(" - ") {
        return format!(">={},<{}", low.trim(), after(&numbers(high)));
    }
    let mut words: Vec<String> = Vec::new();
    for word in range.split([' ', ',']).filter(|word| !word.is_empty()) {
        match words.last_mut().filter(|last| last.ends_with(['<', '>', '=', '~', '^'])) {
            Some(operator) => operator.push_str(word),
            None => words.push(word.into()),
        }
    }
    words.iter().filter_map(|word| bound(word)).collect::<Vec<_>>().join(",")
}

fn bound(word: &str) -> Option<String> {
    let version = word.trim_start_matches(['<', '>', '=', '!', '~', '^']);
    let operator = &word[..word.len() - version.len()];
    let numbers = numbers(version);
    let joined = numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
    let is_understood =
        version.split(['.', '-']).nth(numbers.len()).is_none_or(|rest| !rest.starts_with(char::is_numeric));
    Some(match operator {
        _ if ["latest", "*", "x"].contains(&word) => return None,
        // Text that is not a version passes through, so that the solver's error quotes it.
        _ if numbers.is_empty() || !is_understood => word.into(),
        "" | "=" | "==" => format!("{joined}.*"),
        "^" => format!(
            ">={joined},<{}",
            after(&numbers[..=numbers.iter().position(|number| *number > 0).unwrap_or(0)])
        ),
        "~" => format!(">={joined},<{}", after(&numbers[..numbers.len().min(2)])),
        "<=" => format!("<{}", after(&numbers)),
        _ => format!("{operator}{version}"),
    })
}

/// Returns a version's leading numbers, without a suffix such as `.x` or `-dev`.
fn numbers(version: &str) -> Vec<u32> {
    version.trim().trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

/// Returns the first version above all that start with these numbers: `3.13` for `3.12`.
fn after(numbers: &[u32]) -> String {
    let raised = numbers
        .iter()
        .enumerate()
        .map(|(index, number)| number.saturating_add((index + 1 == numbers.len()).into()));
    raised.map(|number| number.to_string()).collect::<Vec<_>>().join(".")
}

/// Adds a layer with these packages. Returns its prefix and the version of the first package.
pub fn install(step: &mut ActionContext, role: &str, spec: CondaSpec) -> StepResult<(Prefix, String)> {
    let origins: Vec<_> = spec.packages.iter().take(2).map(|package| step.origin(package)).collect();
    let first = CondaSpec::name_of(&spec.packages[0]).to_owned();
    let prefix = step.add_layers(&origins, |environment| environment.add_conda(role, spec))?;
    let version = prefix.layer.version_of(&first).unwrap_or_default().to_owned();
    step.print(&format!("{first} {version} is at {}", prefix.path))?;
    Ok((prefix, version))
}

/// Returns the lines of a version file that are neither blank nor comments, trimmed.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Returns the versions that asdf's `.tool-versions` lists for `tool`, the preferred one first.
pub fn in_tool_versions<'t>(text: &'t str, tool: &str) -> Vec<&'t str> {
    let versions = lines(text).find_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        (words.next()? == tool).then(|| words.map(|word| word.trim_start_matches('v')).collect())
    });
    versions.unwrap_or_default()
}

/// Returns the version of `tool` in a parsed `mise.toml`.
pub fn in_mise<'d>(document: &'d Value, tool: &str) -> Option<&'d str> {
    let entry = &document["tools"][tool];
    entry.as_str().or(entry["version"].as_str())
}

/// Parses a TOML file into a JSON value, in which a missing key gives null.
pub fn parse_toml(file: &str, text: &str) -> StepResult<Value> {
    toml::from_str(text).map_err(|error| StepError::failed(format!("{file} is not valid TOML: {error}")))
}

/// Makes an input's path absolute. It starts at `folder`, or with `~` at the home folder.
pub fn absolute(folder: &Path, path: &str) -> String {
    let path = path.strip_prefix('~').map_or(path.into(), |rest| format!("{HOME}{rest}"));
    folder.join(path).components().collect::<PathBuf>().to_string_lossy().into_owned()
}

/// Reads a version as records of format 1 did: from the line for `tool`, or else from the first line.
pub fn in_plain_file(text: &str, tool: &str) -> String {
    lines(text)
        .find_map(|line| line.strip_prefix(tool)?.strip_prefix(' '))
        .or(lines(text).next())
        .unwrap_or_default()
        .trim()
        .into()
}

/// Returns the string at a dotted path of a TOML document.
pub fn in_toml(text: &str, path: &str) -> Option<String> {
    let root = toml::Value::Table(text.parse().ok()?);
    path.split('.').try_fold(&root, |table, key| table.get(key))?.as_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn ranges_become_specs() {
        for (range, spec) in [
            ("", "p"),
            ("latest", "p"),
            ("3.x", "p 3.*"),
            ("v20.11.1", "p 20.11.1.*"),
            ("3.14-dev", "p 3.14.*"),
            ("3.14rc1", "p 3.14rc1"),
            ("^0.5.2", "p >=0.5.2,<0.6"),
            ("~3.25.1", "p >=3.25.1,<3.26"),
            (">= 3.9 <=3.12", "p >=3.9,<3.13"),
            (">=3.9,!=3.10.*,<4", "p >=3.9,!=3.10.*,<4"),
            ("3.9 - 3.11 || ^4", "p >=3.9,<3.12|>=4,<5"),
        ] {
            assert_eq!(super::spec("p", range), spec);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn any_range_gives_a_spec_of_its_own_package(range in "([0-9]{1,2}|4294967295|[ .,xv*é^~<>=!|-]| - ){0,12}") {
            let spec = super::spec("p", &range);
            prop_assert_eq!(spec.split(' ').next(), Some("p"));
        }

        #[test]
        fn tool_versions_read_alike_however_the_file_is_saved(
            before in "( |\t|# python 1\r?\n|ruby 3\r?\n|\r?\n){0,4}",
            gap in "[ \t]{1,3}",
            after in "[ \t]{0,2}(# 3\\.9)?(\r\n|\n|\r)?",
        ) {
            let text = format!("{before}python{gap}3.12.1{after}");
            prop_assert_eq!(super::in_tool_versions(&text, "python"), ["3.12.1"]);
        }
    }
}
