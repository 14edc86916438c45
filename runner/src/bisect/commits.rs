//! Finds the commit that turns a cell red, with the pins held.

use std::path::PathBuf;

use repro_cache::LegacyRunExaminer;
use repro_core::{Error, Result};
use repro_envs::{Pins, Policy};
use repro_git::{LoggedCommit, Repository};
use repro_model::{Deviation, RunId};
use repro_plan::{EventOptions, Plan};

use super::changes::Kind;
use super::finding::{Cause, Culprit, Finding, IF_FLAKY};
use super::line::Line;
use super::mix::Mix;
use super::subject::{Subject, is_of};
use super::trials::{Request, Trials, Tried};
use super::verdict::Verdict;
use crate::recorded::Recorded;
use crate::trial::Pinning;

/// How many commits are tried in between untestable ones.
const GUESSES: usize = 16;

pub struct Commits<'c> {
    pub trials: &'c Trials<'c>,
    pub workflows: &'c [PathBuf],
    /// The two runs as the user gave them.
    pub green: &'c Recorded,
    pub red: &'c Recorded,
    /// A trial of the green end, whose pins are held.
    pub pins: &'c Recorded,
}

struct Branch {
    start: String,
    commits: Vec<LoggedCommit>,
    /// The trials of its start and its tip.
    runs: [RunId; 2],
}

/// Plans the project at a commit, or its working tree.
pub fn plan_at(
    trials: &Trials,
    workflows: &[PathBuf],
    commit: Option<&str>,
    event: EventOptions,
) -> Result<Plan> {
    let home = trials.setting.store.root().to_owned();
    Plan::new(trials.setting.project.clone(), workflows, commit, event, move || Ok(home.clone()))
}

impl Commits<'_> {
    /// `runs` are a green and a red trial with those pins, on the sources of each end.
    pub fn bisect(&self, runs: [RunId; 2]) -> Result<Finding> {
        let Self { trials, green, red, .. } = *self;
        let [from, to] = [green, red].map(|run| run.record.sha.as_str());
        let no_commit = |reason: &str, hint: String| {
            let [green, red] = runs.clone().map(Some);
            Ok(Finding {
                cause: Some(Cause::Source),
                green,
                red,
                ..Finding::none(format!("the source is at fault, {reason}"), hint)
            })
        };
        let see_diff = || format!("`repro diff {} {}` shows what differs", runs[0], runs[1]);
        if from == to {
            return no_commit(
                "but both runs are of one commit: they differ in edits, the event, variables or artifacts",
                see_diff(),
            );
        }
        let project = trials.setting.project;
        let has = |repository: &&Repository| {
            [from, to].iter().all(|sha| repository.commit(sha).is_ok_and(|found| found.is_some()))
        };
        let Some(repository) =
            project.repository.as_ref().filter(|_| is_of(project, &red.record)).filter(has)
        else {
            let hint =
                format!("run this in a clone of {} that has {from:.10} and {to:.10}", red.record.project);
            return no_commit("but this folder lacks the commits", hint);
        };
        let Some(base) = repository.merge_base(from, to)?.filter(|base| base != to) else {
            return no_commit("but the red run's commit does not come after the green one's", see_diff());
        };

        trials.stage("The source is at fault. Bisecting the commits, with the pins of the green run");
        let [mut green_run, mut red_run] = runs.clone();
        // The ends may differ from their commits in edits, or in the event.
        let differs = |run: &Recorded| {
            trials
                .setting
                .store
                .deviations(&run.record, &LegacyRunExaminer::default())
                .contains(&Deviation::Edits)
                || variables(run) != variables(red)
        };
        if base != from || differs(green) {
            match self.test(&[&base])?.remove(0) {
                Tried { verdict: Verdict::Green, run: Some(run) } => green_run = run.id,
                _ => {
                    return no_commit(
                        &format!("but {base:.10}, where the red run's history starts, is not green"),
                        see_diff(),
                    );
                }
            }
        }
        if differs(red) {
            match self.test(&[to])?.remove(0) {
                Tried { verdict: Verdict::Red, run: Some(run) } => red_run = run.id,
                _ => return no_commit("but no commit is: the red run's uncommitted edits are", see_diff()),
            }
        }

        let mut good = base;
        let mut commits = repository.first_parents_since(&good, to)?;
        loop {
            let mut line = Line::new(commits.len(), GUESSES);
            while let points @ [_, ..] = &line.next(trials.setting.options.jobs)[..] {
                let ids: Vec<&str> = points.iter().map(|point| commits[point - 1].id.as_str()).collect();
                for (point, Tried { verdict, run }) in points.iter().zip(self.test(&ids)?) {
                    line.note(
                        *point,
                        matches!(verdict, Verdict::Green | Verdict::Red).then_some(verdict == Verdict::Red),
                    );
                    match run {
                        Some(run) if line.good == *point => green_run = run.id,
                        Some(run) if line.bad == *point => red_run = run.id,
                        _ => {}
                    }
                }
            }
            good = line.good.checked_sub(1).map_or(good, |index| commits[index].id.clone());
            let Some(bad) = line.bad.checked_sub(1).map(|index| &commits[index]) else {
                return Ok(Finding::none("no commit lies between the two runs", IF_FLAKY));
            };
            let untested: Vec<String> =
                commits[line.good..line.bad - 1].iter().map(|commit| commit.id.clone()).collect();
            if untested.is_empty()
                && let Some(branch) = self.merged_branch(repository, &good, bad)?
            {
                good = branch.start;
                commits = branch.commits;
                [green_run, red_run] = branch.runs;
                continue;
            }
            let culprit = Culprit {
                kind: Kind::Commit,
                name: bad.subject.clone(),
                last_good: Some(good),
                first_bad: Some(bad.id.clone()),
                released: Some(bad.day.clone()),
                author: Some(bad.author.clone()),
                untested,
                pin: None,
            };
            let [green, red] = [green_run, red_run].map(Some);
            return Ok(Finding {
                culprits: vec![culprit],
                cause: Some(Cause::Source),
                green,
                red,
                ..Finding::default()
            });
        }
    }

    /// Returns the branch that `bad` merges, if it starts green and ends red.
    fn merged_branch(
        &self,
        repository: &Repository,
        good: &str,
        bad: &LoggedCommit,
    ) -> Result<Option<Branch>> {
        let Some(tip) = bad.parents.iter().find(|parent| *parent != good).filter(|_| bad.parents.len() > 1)
        else {
            return Ok(None);
        };
        let branch = repository.first_parents_since(good, tip)?;
        let Some(start) = branch.first().and_then(|first| first.parents.first()).cloned() else {
            return Ok(None);
        };
        Ok(match &self.test(&[&start, tip])?[..] {
            [
                Tried { verdict: Verdict::Green, run: Some(green) },
                Tried { verdict: Verdict::Red, run: Some(red) },
            ] => Some(Branch { start, commits: branch, runs: [green.id.clone(), red.id.clone()] }),
            _ => None,
        })
    }

    fn test(&self, commits: &[&str]) -> Result<Vec<Tried>> {
        let [inputs, vars] = variables(self.red);
        let record = &self.red.record;
        let name = Some(record.event.clone());
        let event = EventOptions {
            name,
            git_ref: Some(record.git_ref.clone()),
            inputs,
            vars,
            ..EventOptions::default()
        };
        let mut plans = Vec::new();
        for commit in commits {
            plans.push(match plan_at(self.trials, self.workflows, Some(commit), event.clone()) {
                Err(fault @ (Error::Input { .. } | Error::Workflow(..))) => Err(fault.to_string()),
                plan => Ok(plan?),
            });
        }
        let label = |commit: &str| format!("commit {commit:.10}");
        let mut requests = Vec::new();
        for (commit, plan) in commits.iter().zip(&plans) {
            let Ok(plan) = plan else { continue };
            // The jobs that the cell needs keep the commit's own pins.
            let own = plan.pins(Policy::default(), true).map(|pins| pins.lock()).unwrap_or_default();
            let pins = Pins::in_memory(repro_model::Lock { as_of: None, ..own }, Policy::default())?;
            pins.drop_steps(&record.cell)?;
            pins.adopt(&record.cell, &self.pins.inputs)?;
            requests.push(Request {
                label: label(commit),
                subject: Subject::Planned(plan, &record.cell),
                mix: Mix { lock: pins.lock(), policy: Policy { keeps_runners: true, ..Policy::default() } },
                pinning: Pinning::Following,
                may_be_quick: false,
            });
        }
        let mut tried = self.trials.run(&requests)?.into_iter();
        let result = |(commit, plan): (&&str, &Result<Plan, String>)| match plan {
            Ok(_) => tried.next().expect("each request has a result"),
            Err(why) => self.trials.pass_over(&label(commit), why),
        };
        Ok(commits.iter().zip(&plans).map(result).collect())
    }
}

/// The run's inputs and its variables, as the command line would give them.
fn variables(run: &Recorded) -> [Vec<(String, String)>; 2] {
    let payload = run.inputs.context.get("github").and_then(|github| github["event"].get("inputs"));
    [payload, run.inputs.context.get("vars")].map(|values| {
        let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let values = values.and_then(|values| values.as_object()).into_iter().flatten();
        values.map(|(name, value)| (name.clone(), text(value))).collect()
    })
}
