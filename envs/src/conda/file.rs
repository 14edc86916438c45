//! `environment.yml`, and conda's plain lists of packages.

use indexmap::IndexMap;
use serde::Deserialize;
use serde_yaml::Value;

use crate::{Error, Result};

#[derive(Debug, Default, PartialEq)]
pub struct EnvironmentFile {
    pub name: Option<String>,
    pub channels: Vec<String>,
    pub packages: Vec<String>,
    /// The lines of the `pip:` section.
    pub pip: Vec<String>,
    pub variables: Vec<(String, String)>,
}

#[derive(Default, Deserialize)]
struct Written {
    name: Option<String>,
    channels: Option<Vec<String>>,
    dependencies: Option<Vec<Value>>,
    variables: Option<IndexMap<String, String>>,
}

impl EnvironmentFile {
    /// Parses a file's text. `path` decides the format, and appears in messages.
    pub fn parse(path: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |cause: String| Error::Invalid(format!("{path}: {cause}"));
        if !path.to_lowercase().ends_with(".yml") && !path.to_lowercase().ends_with(".yaml") {
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
            let packages: Vec<String> = lines.map(String::from).collect();
            if packages.iter().any(|line| line == "@EXPLICIT") {
                return Err(invalid(
                    "explicit lists of addresses are not supported: repro.lock pins packages instead".into(),
                ));
            }
            return Ok(Self { packages, ..Self::default() });
        }
        let written = serde_yaml::from_str::<Option<Written>>(text)
            .map_err(|error| invalid(error.to_string()))?
            .unwrap_or_default();
        let mut file = Self {
            name: written.name,
            channels: written
                .channels
                .into_iter()
                .flatten()
                .filter(|channel| channel != "nodefaults")
                .collect(),
            variables: written.variables.into_iter().flatten().collect(),
            ..Self::default()
        };
        for entry in written.dependencies.into_iter().flatten() {
            let selected = ["sel(linux)", "sel(unix)"].into_iter().find_map(|key| entry.get(key));
            match (selected.unwrap_or(&entry), entry.get("pip")) {
                (Value::String(spec), _) => file.packages.push(spec.clone()),
                (_, Some(Value::Null)) => {}
                (_, Some(pip)) => file.pip.extend(
                    Vec::<String>::deserialize(pip).map_err(|error| invalid(format!("pip: {error}")))?,
                ),
                _ if entry.get("sel(win)").or(entry.get("sel(osx)")).is_some() => {}
                _ => {
                    return Err(invalid(format!(
                        "`{}` is no dependency",
                        serde_yaml::to_string(&entry).unwrap_or_default().trim()
                    )));
                }
            }
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_section_is_read() {
        let text = "\u{feff}name: app\r\nchannels: [a, nodefaults]\r\nvariables: {LEVEL: 3.10}\r\ndependencies:\r\n\
                    - python=3.7 # note\r\n- sel(win): m2\r\n- sel(linux): gcc\r\n- pip:\r\n  - six\r\n";
        let expected = EnvironmentFile {
            name: Some("app".into()),
            channels: vec!["a".into()],
            packages: vec!["python=3.7".into(), "gcc".into()],
            pip: vec!["six".into()],
            variables: vec![("LEVEL".into(), "3.10".into())],
        };
        assert_eq!(EnvironmentFile::parse("environment.YML", text).unwrap(), expected);
        let fault = EnvironmentFile::parse("e.yml", "dependencies: [numpy: 1]").unwrap_err();
        assert_eq!(fault.to_string(), "e.yml: `numpy: 1` is no dependency");
    }
}
