//! What changed between a run and the nearest green one.

use repro_cache::Tree;
use repro_model::{RunRecord, Side, differences};

use super::frame::Frame;
use super::refs::{self, USUAL_DEFAULTS};
use super::widgets::CommitLabel;
use crate::facts::{Commit, Root, Scope};
use crate::history::Relation;
use crate::http::Caller;
use crate::{Error, Result};

const DIFFERENCES: usize = 50;
const MAX_BASE_REFS: usize = 4;

pub struct Changes {
    /// The green run's id.
    pub green: String,
    pub href: String,
    pub commit: CommitLabel,
    /// How the green run's commit stands to this run's.
    pub relation: &'static str,
    pub lines: Vec<String>,
}

/// Compares a run with the cell's clean, green run of the nearest ancestor, on its own ref or on that ref's base.
/// Packages that `failure_log` names come first.
pub fn since_green(
    caller: &Caller,
    frame: &Frame,
    root: &Root,
    run: &RunRecord,
    papers: &Tree,
    failure_log: &str,
) -> Result<Option<Changes>> {
    let Caller { project, token, .. } = caller;
    let bases =
        run.commit.iter().flat_map(|commit| &commit.base_refs).take(MAX_BASE_REFS).map(String::as_str);
    let others = [run.git_ref.as_str()].into_iter().chain(bases).chain(USUAL_DEFAULTS);
    let mut scopes: Vec<Scope> = vec![root.scope.clone()];
    for scope in others.flat_map(|name| token.scopes_of(name)) {
        if !scopes.contains(&scope) {
            scopes.push(scope);
        }
    }
    let unknown = || Commit { time: run.started, ..Commit::default() };
    let commit = project.commit_of(run, papers)?.as_ref().map_or_else(unknown, Commit::of);

    let history = project.history();
    let Some(green) = history.nearest_green(&scopes, &run.cell, &run.sha, &commit.ancestors, commit.time)
    else {
        return Ok(None);
    };
    let green_root = green.run.root;
    let mut changes = Changes {
        green: green.run.name.clone(),
        href: frame.run(&green.run.name),
        commit: CommitLabel::of(frame, green.at, &refs::id_of(green.scope, token)),
        relation: match green.relation {
            Relation::Same => "It passed on this very commit:",
            Relation::Ancestor => "The nearest ancestor on which it passed:",
            Relation::Older => {
                "It is not known to have passed on an ancestor. The latest older commit on which it did:"
            }
        },
        lines: Vec::new(),
    };
    drop(history);
    let Some(green) = project.root(green_root)? else { return Ok(None) };

    let inputs = |papers: &Tree| {
        let inputs = project.inputs(papers)?;
        let sources = inputs.sources.as_ref().map(|(tree, _)| project.tree(*tree)).transpose()?;
        Result::<_>::Ok((inputs, sources.unwrap_or_default().source_facts()))
    };
    let compare = || {
        let earlier = project.tree(green.tree)?;
        let (record, _) = project.record(&earlier)?;
        let (old, old_files) = inputs(&earlier)?;
        let (new, new_files) = inputs(papers)?;
        let before = Side { record: &record, inputs: &old, files: old_files };
        let after = Side { record: run, inputs: &new, files: new_files };
        Result::<_>::Ok(differences(&before, &after, failure_log))
    };
    changes.lines = match compare() {
        Ok(all) => repro_model::first_of(DIFFERENCES, all.iter()),
        Err(error @ (Error::TooLarge(_) | Error::Invalid(_))) => {
            vec![format!("Use `repro diff` for these runs: {error}")]
        }
        Err(error) => return Err(error),
    };
    Ok(Some(changes))
}
