//! Finds the green run to compare a red one with.

use std::collections::HashSet;

use jiff::Timestamp;

use super::{CommitRuns, History, RefHistory, RunRow};
use crate::facts::{Scope, Verdict};

pub struct Green<'a> {
    pub scope: &'a Scope,
    pub run: &'a RunRow,
    pub at: &'a CommitRuns,
    pub relation: Relation,
}

/// How the green run's commit stands to the red one's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Relation {
    Same,
    Ancestor,
    /// The commit is older, and no run says whether it is an ancestor.
    Older,
}

impl History {
    /// Returns the cell's green run that is nearest to the commit `sha`, which has these ancestors and this date.
    /// Where several scopes have one for a commit, the first wins.
    pub fn nearest_green(
        &self,
        scopes: &[Scope],
        cell: &str,
        sha: &str,
        ancestors: &[String],
        time: Timestamp,
    ) -> Option<Green<'_>> {
        let histories: Vec<_> = scopes.iter().filter_map(|scope| self.refs.get_key_value(scope)).collect();
        let green_at = |sha: &str, relation| {
            histories
                .iter()
                .find_map(|(scope, history)| green_of(scope, history, history.commit(sha)?, cell, relation))
        };
        let ancestors_of = |sha: &str| {
            let known =
                histories.iter().filter_map(|(_, history)| history.commit(sha)).map(CommitRuns::ancestors);
            known.max_by_key(|ancestors| ancestors.len()).unwrap_or_default()
        };
        if let Some(green) = green_at(sha, Relation::Same) {
            return Some(green);
        }
        // Each list of ancestors is short, so the walk goes on with the list of every commit that it meets.
        let mut seen = HashSet::from([sha]);
        let mut lists = vec![ancestors_of(sha).iter(), ancestors.iter()];
        while let Some(list) = lists.last_mut() {
            let Some(ancestor) = list.next() else {
                lists.pop();
                continue;
            };
            if seen.insert(ancestor) {
                if let Some(green) = green_at(ancestor, Relation::Ancestor) {
                    return Some(green);
                }
                lists.push(ancestors_of(ancestor).iter());
            }
        }
        histories.iter().find_map(|(scope, history)| {
            let commits = history.newest_first();
            let own = commits.iter().position(|at| at.sha == sha);
            let mut older =
                commits.into_iter().skip(own.unwrap_or(0)).filter(|at| own.is_some() || at.time() <= time);
            older.find_map(|at| green_of(scope, history, at, cell, Relation::Older))
        })
    }
}

fn green_of<'a>(
    scope: &'a Scope,
    history: &RefHistory,
    at: &'a CommitRuns,
    cell: &str,
    relation: Relation,
) -> Option<Green<'a>> {
    let cell = history.position_of(cell)?;
    let greens = at.counted().filter(|run| run.cell == cell && run.verdict == Verdict::Passed);
    Some(Green { scope, run: greens.max_by_key(|run| run.started)?, at, relation })
}
