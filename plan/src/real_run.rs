//! The run on GitHub Actions that this process is a part of.

use std::collections::BTreeMap;
use std::path::Path;

use repro_core::{Error, Result, read_text};
use repro_git::Address;
use repro_workflow::{Object, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

/// GitHub's limit on a webhook's payload.
const MAX_PAYLOAD_BYTES: usize = 25 << 20;

/// The properties of the `github` context that are taken from the variables which mirror them.
const FACTS: [&str; 18] = [
    "actor",
    "actor_id",
    "api_url",
    "base_ref",
    "event_name",
    "graphql_url",
    "head_ref",
    "ref",
    "repository",
    "repository_id",
    "repository_owner",
    "repository_owner_id",
    "retention_days",
    "run_attempt",
    "run_id",
    "run_number",
    "server_url",
    "triggering_actor",
];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GitHubRun {
    facts: BTreeMap<String, String>,
    is_protected: bool,
    event_path: Option<String>,
}

impl GitHubRun {
    /// Returns `None` outside GitHub Actions. `variable` returns an environment variable that is set and not empty.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let is_true = |name| variable(name).is_some_and(|value| value == "true");
        let fact =
            |name: &str| Some((name.to_owned(), variable(&format!("GITHUB_{}", name.to_uppercase()))?));
        is_true("GITHUB_ACTIONS").then(|| Self {
            facts: FACTS.into_iter().filter_map(fact).collect(),
            is_protected: is_true("GITHUB_REF_PROTECTED"),
            event_path: variable("GITHUB_EVENT_PATH"),
        })
    }

    /// Returns a property of the real run, by its name in the `github` context.
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }

    pub fn payload(&self) -> Result<Map<String, Json>> {
        self.event_path.as_ref().map_or(Ok(Map::new()), |path| read_payload(path.as_ref()))
    }

    pub fn address(&self) -> Option<Address> {
        let server = self.fact("server_url").unwrap_or(repro_envs::defaults::GITHUB);
        Address::parse(&format!("{}/{}", server.trim_end_matches('/'), self.fact("repository")?))
    }

    /// Overwrites a `github` context with the real values. It leaves `ref` alone, which the trigger has decided.
    pub fn correct(&self, github: &mut Object) {
        for (name, value) in self.facts.iter().filter(|(name, _)| *name != "ref") {
            github.set(name, value.as_str());
        }
        github.set("ref_protected", Value::from(self.is_protected));
    }
}

pub fn read_payload(path: &Path) -> Result<Map<String, Json>> {
    serde_json::from_str(&read_text(path, MAX_PAYLOAD_BYTES)?)
        .map_err(|error| Error::input(format!("{} is not a JSON object: {error}", path.display())))
}
