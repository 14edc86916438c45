//! cargo's sparse indexes under `--as-of`. Nothing here is pinned, since cargo has a lock of its own.

use jiff::Timestamp;
use serde_json::Value;

use crate::Recorder;
use crate::call::{Answer, Outcome, Refusal, Request};
use crate::downloads::is_cargo;

impl Recorder<'_> {
    pub(crate) fn cargo(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        let is_asked = is_cargo(request) && request.method == "GET" && is_page(request.url.path());
        let Some(moment) = self.settings.unpinned_as_of.filter(|_| is_asked) else { return Ok(None) };
        let page = self.bodies.read(self.fetch(&request.get(request.url.clone()))?.0)?;
        let dated = yank_newer_versions(&page, moment).ok_or_else(|| Refusal::undated(&request.url))?;
        let answer =
            Answer::whole(self.bodies.add(dated.as_bytes())?).with("content-type", "text/plain").into_index();
        self.note_live(request.url.as_str(), &answer);
        Ok(Some(answer))
    }
}

/// Whether the path ends as that of a crate's page does, in folders that come from its name.
fn is_page(path: &str) -> bool {
    let Some((folders, name)) = path.rsplit_once('/').filter(|_| path.is_ascii()) else { return false };
    folders.ends_with(&match name.len() {
        0 => return false,
        length @ (1 | 2) => format!("/{length}"),
        3 => format!("/3/{}", &name[..1]),
        _ => format!("/{}/{}", &name[..2], &name[2..4]),
    })
}

/// cargo chooses no yanked version, but still takes one that `Cargo.lock` names. Returns `None` if no version has a time.
pub fn yank_newer_versions(page: &[u8], moment: Timestamp) -> Option<String> {
    let versions = serde_json::Deserializer::from_slice(page).into_iter::<Value>();
    let mut versions: Vec<Value> = versions.collect::<Result<_, _>>().ok()?;
    let released = |version: &Value| version["pubtime"].as_str()?.parse::<Timestamp>().ok();
    versions.iter().find_map(released)?;
    for version in versions.iter_mut().filter(|version| released(version).is_none_or(|time| time > moment)) {
        version.as_object_mut()?.insert("yanked".into(), true.into());
    }
    Some(versions.iter().map(|version| format!("{version}\n")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_known_by_its_folders() {
        let pages = ["/1/a", "/index/2/cc", "/3/s/syn", "/se/rd/serde"];
        let others =
            ["/config.json", "/api/v1/crates/serde", "/3/a/syn", "/", "/crates/serde/1.0.0/download"];
        assert!(pages.into_iter().all(is_page) && !others.into_iter().any(is_page));
    }

    #[test]
    fn later_versions_are_yanked_and_an_index_without_times_is_refused() {
        let dated =
            |page: &str| yank_newer_versions(page.as_bytes(), "2024-01-01T00:00:00Z".parse().unwrap());
        let old = "{\"pubtime\":\"2023-01-01T00:00:00Z\",\"yanked\":false}\n";
        let new = old.replace("2023", "2025");
        assert_eq!(dated(&format!("{old}{new}")), Some(format!("{old}{}", new.replace("false", "true"))));
        assert_eq!(dated("{\"vers\":\"1.0.0\"}\n"), None);
    }
}
