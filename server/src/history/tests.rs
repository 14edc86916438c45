use jiff::Timestamp;
use repro_model::Outcome;

use super::{History, Relation};
use crate::facts::{Commit, Id, Run, RunDetails, Scope, Verdict};

fn scope(git_ref: &str) -> Scope {
    Scope { git_ref: git_ref.into(), owner: None }
}

fn second(number: i64) -> Timestamp {
    Timestamp::from_second(number).unwrap()
}

fn shas(letters: &str) -> Vec<String> {
    letters.chars().map(String::from).collect()
}

/// Each line is a run, in the order in which they started: `REF COMMITS DATE CELL VERDICT`. `COMMITS` is the commit's
/// letter followed by those of its ancestors.
fn history(runs: &str) -> History {
    let mut history = History::default();
    for (number, line) in (1000..).zip(runs.lines().filter(|line| !line.trim().is_empty())) {
        let [git_ref, commits, date, cell, word] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let verdict = match word {
            "passed" | "edited" => Verdict::Passed,
            "failed" => Verdict::Failed,
            "tolerated" => Verdict::Tolerated,
            _ => Verdict::Cancelled,
        };
        let run = Run {
            cell: cell.into(),
            title: cell.into(),
            sha: commits[..1].into(),
            result: Outcome::Success,
            started: second(number),
            is_repeat: false,
        };
        let commit = Commit {
            time: second(date.parse().unwrap()),
            ancestors: shas(&commits[1..]),
            ..Commit::default()
        };
        let details = RunDetails {
            is_clean: word != "edited",
            verdict,
            duration_ms: 0,
            slowest_steps: Vec::new(),
            commit: Some(commit),
        };
        history.add(Id([number as u8; 16]), &scope(git_ref), &number.to_string(), &run, &details);
    }
    history
}

fn order(runs: &str) -> String {
    history(runs).refs[&scope("main")].newest_first().iter().map(|at| at.sha.as_str()).collect()
}

#[test]
fn commits_are_ordered_by_ancestry_and_then_by_date() {
    assert_eq!(order("main a 1 x passed\nmain ba 2 x passed\nmain a 1 x passed"), "ba");
    // The dates lie, and `c` was never run.
    assert_eq!(order("main dcb 1 x passed\nmain a 9 x passed\nmain ba 5 x passed"), "dba");
    // Shallow clones leave a gap.
    assert_eq!(order("main dc 4 x passed\nmain a 1 x passed\nmain ba 2 x passed"), "dba");
    assert_eq!(order("main a 1 x passed\nmain ba 2 x edited"), "a");
    assert_eq!(order("main ab 1 x passed\nmain ba 2 x passed\nmain cc 3 x passed"), "cba");
}

#[test]
fn a_cell_is_red_since_the_first_failure_after_its_last_pass() {
    let history = history(
        "main a 1 old failed
         main a 1 broken passed
         main a 1 flaky failed
         main a 1 flaky passed
         main a 1 nightly passed
         main a 1 nightly failed
         main ba 2 broken failed
         main cb 3 broken cancelled
         main dc 4 broken failed
         main dc 4 broken cancelled
         main dc 4 broken edited
         main dc 4 allowed tolerated
         main a 1 broken passed",
    );
    let main = &history.refs[&scope("main")];
    let status = main.status(&main.newest_first(), &[true; 5]);
    let failing = status.failing.iter().map(|line| {
        format!("{} {}..{} {} {}", line.cell.id, line.since.sha, line.at.sha, line.commits, line.was_green)
    });
    assert_eq!(
        Vec::from_iter(failing),
        ["broken b..d 2 true", "nightly a..a 1 false", "old a..a 1 false", "allowed d..d 1 false"]
    );
    assert_eq!(status.passing, 1);
    assert_eq!(Vec::from_iter(status.flaky.iter().map(|flaky| flaky.cell.id.as_str())), ["flaky"]);
}

#[test]
fn the_green_run_is_that_of_the_nearest_ancestor() {
    let history = history(
        "main a 1 x passed
         main ba 2 x passed
         main cb 3 x failed
         main dc 4 x passed
         main a 1 x passed
         main cb 3 x edited
         topic tsc 5 x failed
         other u 2 x passed",
    );
    let green = |commits: &str, date| {
        let scopes = [scope("topic"), scope("main")];
        let found = history.nearest_green(&scopes, "x", &commits[..1], &shas(&commits[1..]), second(date));
        found.map(|green| (green.at.sha.clone(), green.relation))
    };
    assert_eq!(green("cb", 3), Some(("b".into(), Relation::Ancestor)));
    assert_eq!(green("ut", 6), Some(("b".into(), Relation::Ancestor)));
    assert_eq!(green("dc", 4), Some(("d".into(), Relation::Same)));
    assert_eq!(green("zy", 3), Some(("b".into(), Relation::Older)));
    assert_eq!(green("zy", 0), None);
}

#[test]
fn a_ref_goes_with_its_last_run() {
    let mut history = history("main a 1 x passed");
    history.remove(Id([1000_i64 as u8; 16]), &scope("main"), "a");
    assert!(history.refs.is_empty());
}

#[test]
fn ancestors_end_at_the_nearest_that_tells_the_rest() {
    let history = history("main ba 2 x passed\nmain cb 3 x edited\nmain d 4 x passed");
    let trimmed = |git_ref| {
        let mut commit = Commit { ancestors: shas("dcba"), ..Commit::default() };
        history.trim_ancestors(&scope(git_ref), &mut commit);
        commit.ancestors.concat()
    };
    assert_eq!(["main", "topic"].map(trimmed), ["dcb", "dcba"]);
}
