//! How pages name refs, and which one a visitor means.

use std::cmp::Reverse;

use crate::facts::Scope;
use crate::history::{History, RefHistory};
use crate::{Error, Result, Token};

pub const USUAL_DEFAULTS: [&str; 2] = ["refs/heads/main", "refs/heads/master"];
/// A filter suggests this many refs.
const SUGGESTED: usize = 200;

/// A ref whose runs the visitor may see.
pub struct VisibleRef<'a> {
    pub history: &'a RefHistory,
    /// The ref in full, as links name it.
    pub id: String,
    /// The ref as people name it.
    pub name: String,
}

fn suffix(scope: &Scope, token: &Token) -> String {
    match &scope.owner {
        None => String::new(),
        Some(owner) if *owner == token.id => " (own)".into(),
        Some(owner) => format!(" (of {owner})"),
    }
}

pub fn id_of(scope: &Scope, token: &Token) -> String {
    scope.git_ref.clone() + &suffix(scope, token)
}

pub fn name_of(scope: &Scope, token: &Token) -> String {
    let git_ref = &scope.git_ref;
    let number = git_ref.strip_prefix("refs/pull/").and_then(|rest| rest.strip_suffix("/merge"));
    let short = git_ref.strip_prefix("refs/heads/").or(git_ref.strip_prefix("refs/")).unwrap_or(git_ref);
    number.map_or(short.into(), |number| format!("#{number}")) + &suffix(scope, token)
}

/// Lists the refs that the token may read: the default branch, and then those with the latest runs.
pub fn visible<'a>(history: &'a History, token: &Token) -> Vec<VisibleRef<'a>> {
    let mut all: Vec<_> = history.refs.iter().filter(|(scope, _)| token.reads(scope)).collect();
    all.sort_by_key(|(scope, history)| {
        let usual = USUAL_DEFAULTS.iter().position(|name| *name == scope.git_ref && scope.owner.is_none());
        (usual.unwrap_or(usize::MAX), Reverse(history.last_started))
    });
    let named =
        |(scope, history)| VisibleRef { history, id: id_of(scope, token), name: name_of(scope, token) };
    all.into_iter().map(named).collect()
}

/// Finds the ref that `given` names in full, as a branch, as a tag, or by a pull request's number. An empty name means
/// the first, of which there is none in a project without runs.
pub fn choose<'a, 'h>(all: &'a [VisibleRef<'h>], given: &str) -> Result<Option<&'a VisibleRef<'h>>> {
    let given = given.trim();
    if given.is_empty() {
        return Ok(all.first());
    }
    let spellings = [given.to_owned(), format!("tags/{given}"), format!("#{given}")];
    // A token without refs has only private runs, which the plain name then means.
    let own = spellings.iter().map(|name| format!("{name} (own)"));
    let named =
        |name: String| all.iter().find(|it| it.id == name).or_else(|| all.iter().find(|it| it.name == name));
    let found = spellings.iter().cloned().chain(own).find_map(named);
    found
        .map(Some)
        .ok_or_else(|| Error::NotFound(format!("no branch, tag or pull request `{given}` has runs here")))
}

/// Like [`choose`], for a page that has nothing to show without a ref.
pub fn require<'a, 'h>(all: &'a [VisibleRef<'h>], given: &str) -> Result<&'a VisibleRef<'h>> {
    choose(all, given)?.ok_or_else(|| Error::NotFound("the project has no runs".into()))
}

pub fn suggestions(all: &[VisibleRef]) -> Vec<String> {
    all.iter().take(SUGGESTED).map(|it| it.name.clone()).collect()
}
