//! Why a lookup did not find its exact key.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::index::{json, now, time};
use crate::shared_entries::ServerEntries;
use crate::{CacheEntry, CacheRequest, Change, KeyOrigin, Loss, Result, Store};

/// How many of the newest entries are compared with a key that missed.
const COMPARED: usize = 200;

/// A lookup, as `repro cache why` shows it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub key: String,
    pub at: Timestamp,
    pub refs: Vec<String>,
    pub paths: Vec<String>,
    pub restore_keys: Vec<String>,
    /// The key of the entry that was found.
    pub matched: Option<String>,
    /// The causes of the miss, with the likeliest first. An exact hit has none.
    pub causes: Vec<Cause>,
    pub origin: KeyOrigin,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "kebab-case")]
pub enum Cause {
    Lost {
        key: String,
        how: Loss,
        at: Timestamp,
    },
    LostOnServer {
        key: String,
        /// This is false if someone removed the entry.
        evicted: bool,
        at: Timestamp,
    },
    OtherRef {
        key: String,
        saved_on: String,
        read_from: String,
    },
    OtherPaths {
        key: String,
        saved: Vec<String>,
        wanted: Vec<String>,
    },
    OtherProject {
        project: String,
    },
    Changed {
        key: String,
        saved: Timestamp,
        changes: Vec<Change>,
    },
    /// An earlier lookup missed too, and nothing was saved after it.
    NeverSaved {
        at: Timestamp,
    },
    First,
}

impl Store {
    /// Records a lookup for [`Store::last_lookup`]. Unless `found` is an exact hit, it also works out why not.
    pub fn note_lookup(&self, request: &CacheRequest, found: Option<&CacheEntry>) -> Result<Lookup> {
        let is_exact = found.is_some_and(|entry| entry.key == request.key);
        let lookup = Lookup {
            key: request.key.clone(),
            at: Timestamp::now(),
            refs: request.scopes.clone(),
            paths: request.paths.clone(),
            restore_keys: request.restore_keys.clone(),
            matched: found.map(|entry| entry.key.clone()),
            causes: if is_exact { Vec::new() } else { self.causes(request, found)? },
            origin: request.origin.clone(),
        };
        let row = (&request.project, &request.key, now(), serde_json::to_string(&lookup)?);
        self.index.execute("INSERT OR REPLACE INTO lookups VALUES (?, ?, ?, ?)", row)?;
        if !is_exact {
            let causes = Vec::from_iter(lookup.causes.iter().filter_map(Cause::abridged));
            self.report_miss(request, found, serde_json::to_value(causes)?)?;
        }
        Ok(lookup)
    }

    /// Returns the project's latest lookup of this key, or else of a key that starts with it.
    pub fn last_lookup(&self, project: &str, key: &str) -> Result<Option<Lookup>> {
        let query = "SELECT report FROM lookups WHERE project = ?1 AND substr(key, 1, length(?2)) = ?2
                     ORDER BY key = ?2 DESC, at DESC LIMIT 1";
        Ok(self.index.rows(query, (project, key), |row| json(row, 0))?.pop())
    }

    /// Returns the project's entries that are gone, with the latest loss first.
    pub fn losses(&self, project: &str) -> Result<Vec<Cause>> {
        let query = "SELECT key, cause, at FROM losses WHERE project = ? ORDER BY at DESC";
        self.index.rows(query, [project], |row| {
            Ok(Cause::Lost { key: row.get(0)?, how: json(row, 1)?, at: time(row, 2)? })
        })
    }

    fn causes(&self, request: &CacheRequest, found: Option<&CacheEntry>) -> Result<Vec<Cause>> {
        let (mut own, foreign): (Vec<_>, Vec<_>) =
            self.entries(None)?.into_iter().partition(|entry| entry.project == request.project);
        let mut losses = self.losses(&request.project)?;
        let shared = self.server_entries(request, found)?;
        own.extend(shared.entries.iter().cloned());
        own.sort_by_key(|entry| std::cmp::Reverse(entry.created));
        let dropped = shared.lost.iter();
        losses.extend(dropped.map(|it| Cause::LostOnServer {
            key: it.key.clone(),
            evicted: it.evicted,
            at: it.at,
        }));
        let lost = |wanted: &dyn Fn(&str) -> bool| {
            losses.iter().find(|cause| cause.lost_key().is_some_and(wanted)).cloned()
        };
        let exact = |entry: &&CacheEntry| entry.key == request.key;

        let mut causes = Vec::from_iter(lost(&|key| key == request.key));
        causes.extend(out_of_reach(request, own.iter().filter(exact)));
        causes.extend(self.nearest(request, found, &own, &shared)?);
        if found.is_none() {
            causes.extend(out_of_reach(request, own.iter().filter(|entry| !exact(entry))));
            let is_fallback = |key: &str| {
                key != request.key && request.restore_keys.iter().any(|prefix| key.starts_with(prefix))
            };
            causes.extend(lost(&is_fallback));
        }
        let earlier =
            self.last_lookup(&request.project, &request.key)?.filter(|lookup| lookup.key == request.key);
        if !causes.iter().any(|cause| cause.lost_key().is_some()) && !own.iter().any(|entry| exact(&entry)) {
            causes.extend(earlier.map(|lookup| Cause::NeverSaved { at: lookup.at }));
        }
        if causes.is_empty() {
            causes.push(Cause::First);
        }
        let elsewhere = foreign.iter().find(|entry| exact(entry) && entry.paths == request.paths);
        causes.extend(elsewhere.map(|entry| Cause::OtherProject { project: entry.project.clone() }));
        Ok(causes)
    }

    /// Compares the key with that of the entry that was found, or else with the readable entry whose key differs in
    /// the fewest parts. One cell of a matrix is thus compared with its own past, and not with another cell.
    fn nearest(
        &self,
        request: &CacheRequest,
        found: Option<&CacheEntry>,
        own: &[CacheEntry],
        shared: &ServerEntries,
    ) -> Result<Option<Cause>> {
        let is_rival = |entry: &&CacheEntry| {
            entry.paths == request.paths && request.scopes.contains(&entry.scope) && entry.key != request.key
        };
        let candidates = match found {
            Some(found) => vec![found],
            None => own.iter().filter(is_rival).take(COMPARED).collect(),
        };
        let mut compared = Vec::new();
        for entry in candidates {
            let origin = shared.origins.get(&entry.identity()).cloned();
            let origin = origin.map_or_else(|| self.origin_of(entry), Ok)?;
            let changes = request.origin.changes_since(&origin).filter(|parts| !parts.is_empty());
            let values =
                changes.iter().flatten().flatten().filter(|change| matches!(change, Change::Value { .. }));
            let distance = (changes.as_ref().map_or(usize::MAX, Vec::len), values.count());
            compared.push((distance, entry, changes));
        }
        Ok(compared.into_iter().min_by_key(|(distance, ..)| *distance).map(|(_, entry, changes)| {
            let whole = || vec![Change::Key { before: entry.key.clone(), after: request.key.clone() }];
            let changes = changes.map_or_else(whole, |parts| parts.concat());
            Cause::Changed { key: entry.key.clone(), saved: entry.created, changes }
        }))
    }
}

/// Names the entries that the keys would have chosen but for their ref, or but for their paths.
fn out_of_reach<'a>(
    request: &CacheRequest,
    entries: impl Iterator<Item = &'a CacheEntry> + Clone,
) -> Vec<Cause> {
    let unreadable = request.choose(entries.clone().filter(|entry| !request.scopes.contains(&entry.scope)));
    let by_ref = unreadable.map(|entry| Cause::OtherRef {
        key: entry.key.clone(),
        saved_on: entry.scope.clone(),
        read_from: request.scopes.first().cloned().unwrap_or_default(),
    });
    let by_paths =
        request.choose(entries.filter(|entry| entry.paths != request.paths)).map(|entry| Cause::OtherPaths {
            key: entry.key.clone(),
            saved: entry.paths.clone(),
            wanted: request.paths.clone(),
        });
    by_ref.into_iter().chain(by_paths).collect()
}

impl Cause {
    /// The most changes that a server is told of one cause.
    pub const MAX_REPORTED_CHANGES: usize = 100;

    fn lost_key(&self) -> Option<&str> {
        match self {
            Self::Lost { key, .. } | Self::LostOnServer { key, .. } => Some(key),
            _ => None,
        }
    }

    /// Returns what a server is told of the cause. It learns nothing of this machine's other projects.
    fn abridged(&self) -> Option<Self> {
        let mut cause = self.clone();
        if let Self::Changed { changes, .. } = &mut cause {
            changes.truncate(Self::MAX_REPORTED_CHANGES);
        }
        (!matches!(cause, Self::OtherProject { .. })).then_some(cause)
    }

    /// Describes the cause in one line.
    pub fn describe(&self) -> String {
        match self {
            Self::Lost { key, how, at } => {
                let how = match how {
                    Loss::Evicted => "evicted to keep the store within its size",
                    Loss::Removed => "removed with `repro cache rm`",
                    Loss::Damaged => "found damaged, and dropped",
                };
                format!("the entry `{key}` was {how} ({})", day(*at, Timestamp::now()))
            }
            Self::LostOnServer { key, evicted, at } => {
                let how = if *evicted { "evicted" } else { "removed" };
                format!("the entry `{key}` was {how} from the server ({})", day(*at, Timestamp::now()))
            }
            Self::OtherRef { key, saved_on, read_from } => {
                format!(
                    "the entry `{key}` is in the scope of another ref, {saved_on}, which {read_from} cannot read"
                )
            }
            Self::OtherPaths { key, saved, wanted } => format!(
                "the entry `{key}` was saved with another path list: [{}], not [{}]",
                saved.join(", "),
                wanted.join(", ")
            ),
            Self::OtherProject { project } => {
                format!("another project, {project}, has an entry with this key")
            }
            Self::Changed { saved, changes, .. } => {
                const NAMED: usize = 3;
                let named = repro_model::first_of(NAMED, changes.iter());
                format!("{} since the entry of {}", named.join(", "), day(*saved, Timestamp::now()))
            }
            Self::NeverSaved { at } => format!(
                "this key was missed before ({}) and not saved then: a job saves only if it succeeds",
                day(*at, Timestamp::now())
            ),
            Self::First => "nothing has been saved for these paths yet".into(),
        }
    }
}

/// Names a moment as in speech, such as "yesterday" or "Tuesday".
fn day(moment: Timestamp, now: Timestamp) -> String {
    let [then, now] = [moment, now].map(|time| time.to_zoned_datetime(TimeZone::system()));
    let format = match now.date().duration_since(then.date()).as_hours() / 24 {
        0 => "today at %H:%M",
        1 => "yesterday",
        2..=6 => "%A",
        _ => "%-d %B %Y",
    };
    then.strftime(format).to_string()
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    #[test]
    fn days_are_named_as_in_speech() {
        let noon = |day| {
            jiff::civil::date(2026, 3, day).at(12, 0, 0, 0).to_zoned_datetime(TimeZone::system()).unwrap()
        };
        let said = [20, 19, 17, 13].map(|day| super::day(noon(day).timestamp(), noon(20).timestamp()));
        assert_eq!(said, ["today at 12:00", "yesterday", "Tuesday", "13 March 2026"]);
    }
}
