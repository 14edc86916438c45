//! npm's registries. Nothing here is pinned, since npm has a lock of its own.

use jiff::Timestamp;
use serde_json::Value;

use crate::Recorder;
use crate::call::{Answer, Outcome, Refusal, Request};

impl Recorder<'_> {
    pub(crate) fn npm(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        let path = request.url.path();
        if path.ends_with(".tgz") && path.rsplit('/').nth(1) == Some("-") {
            return self.immutable(request, None).map(Some);
        }
        let is_client = request.header("accept").contains("vnd.npm.")
            || request.header("user-agent").contains("npm/") && request.header("accept").contains("json");
        if !is_client || request.method != "GET" {
            return Ok(None);
        }
        // Only the long form of a package's document has the times of releases.
        let asked = match self.settings.as_of {
            Some(_) => request.get(request.url.clone()).with("accept", "application/json").with_own_agent(),
            None => request.get(request.url.clone()),
        };
        let name = self.name_of("index", &request.url, asked.header("accept"));
        let mut blob = match self.bodies.named(&name)?.filter(|_| self.settings.offline) {
            Some(known) => known,
            None => self.fetch(&asked)?.0,
        };
        self.bodies.name(name, blob);
        if let Some(day) = self.settings.as_of
            && let Ok(mut document) = serde_json::from_slice::<Value>(&self.bodies.read(blob)?)
            && document["versions"].as_object().is_some_and(|versions| !versions.is_empty())
        {
            drop_newer_versions(&mut document, day).ok_or_else(|| Refusal::undated(&request.url))?;
            blob = self.bodies.add(document.to_string().as_bytes())?;
        }
        // `npm --offline` needs the documents that it has seen. Online, it asks for a stale one again.
        let answer = Answer::whole(blob)
            .with("content-type", "application/json")
            .into_index()
            .with("cache-control", "max-age=0");
        self.note_live(request.url.as_str(), &answer);
        Ok(Some(answer))
    }
}

/// Drops the versions that are not known to have been released by `day`, and the tags that name them. A dropped
/// `latest` becomes the highest release that is left. Returns `None` if no version has a time.
fn drop_newer_versions(document: &mut Value, day: Timestamp) -> Option<()> {
    let times = document.get("time")?.clone();
    let released = |version: &String| times[version].as_str()?.parse::<Timestamp>().ok();
    let versions = document.get_mut("versions")?.as_object_mut()?;
    versions.keys().find_map(released)?;
    versions.retain(|version, _| released(version).is_some_and(|time| time <= day));
    let numbers =
        |version: &str| version.split('.').map(|part| part.parse::<u64>().ok()).collect::<Option<Vec<_>>>();
    let left: Vec<String> = versions.keys().cloned().collect();
    let Some(tags) = document.get_mut("dist-tags").and_then(Value::as_object_mut) else { return Some(()) };
    tags.retain(|_, version| left.iter().any(|kept| version == kept));
    if let Some(highest) = left.iter().max_by_key(|version| numbers(version)) {
        tags.entry("latest").or_insert(highest.as_str().into());
    }
    Some(())
}
