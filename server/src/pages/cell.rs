//! One cell's trend: its time, its failure rate and its slowest steps.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use axum::response::Html;

use super::chart::{Chart, Sample, Sparkline, highest};
use super::frame::{Frame, render};
use super::refs;
use super::series::{Choice, Series, median};
use super::widgets::{Badge, CommitLabel, Pager, RunLabel, counted, duration, short_sha};
use crate::facts::Id;
use crate::http::Caller;
use crate::{Error, Result};

const POINTS: usize = 120;
const BARS: usize = 20;
const RUNS: usize = 20;
/// The slowest steps are those of this many of the latest runs.
const SAMPLED_RUNS: usize = 30;
const STEPS: usize = 10;

#[derive(Template)]
#[template(path = "cell.html")]
struct Page<'a> {
    frame: &'a Frame,
    choice: &'a Choice,
    title: String,
    ref_name: String,
    suggestions: Vec<String>,
    time: String,
    failures: String,
    times: Chart,
    rates: Chart,
    sampled: Vec<Id>,
    steps: Vec<SlowStep>,
    runs: Vec<(RunLabel, CommitLabel)>,
    pager: Pager,
}

struct SlowStep {
    name: String,
    usual: String,
    longest: String,
    sparkline: Sparkline,
}

pub async fn page(caller: Caller, uri: Uri, Query(choice): Query<Choice>) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "trends")?;
        let page = of_history(&caller, frame, &choice)?;
        render(&Page { steps: slowest_steps(&caller, &page.sampled)?, ..page })
    };
    caller.synced(page).await
}

fn of_history<'a>(caller: &Caller, frame: &'a Frame, choice: &'a Choice) -> Result<Page<'a>> {
    let history = caller.project.history();
    let all = refs::visible(&history, &caller.token);
    let git_ref = refs::require(&all, &choice.git_ref)?;
    let unknown = || Error::NotFound(format!("the cell `{}` has no runs on {}", choice.id, git_ref.name));
    let cell = git_ref.history.position_of(&choice.id).ok_or_else(unknown)?;
    let mut commits = git_ref.history.newest_first();
    commits.truncate(choice.span());
    let wanted: Vec<bool> = (0..git_ref.history.cells.len()).map(|position| position == cell).collect();
    let series = Series::of_cells(&commits, &wanted).swap_remove(cell);

    let labels = |top: String| {
        let [first, last] =
            [series.0.first(), series.0.last()].map(|end| end.map(|(at, _)| short_sha(&at.sha)));
        [top, first.unwrap_or_default(), last.unwrap_or_default()]
    };
    let times = series.times(POINTS, |part, time| match part.0[..] {
        [(at, run)] => {
            format!("{}: {} in {}", short_sha(&at.sha), Badge::of(run.verdict).words, duration(time))
        }
        _ => format!("{}: {}, and {} failed", range(part), duration(time), part.failures()),
    });
    let rate = |part: Series| Sample {
        value: part.failure_rate(),
        title: format!("{}: {}", range(&part), part.describe_failures()),
        has_failed: false,
    };
    let rates: Vec<Sample> = series.parts(BARS).map(rate).collect();

    let newest_first: Vec<_> = series.0.iter().rev().collect();
    let span = choice.span().to_string();
    let link = |page: &str| {
        frame.link("/cell", &[("ref", &git_ref.id), ("id", &choice.id), ("commits", &span), ("page", page)])
            + "#runs"
    };
    let (runs, pager) = Pager::of(&newest_first, "Runs", RUNS, choice.page, link);
    let runs = runs.iter().map(|(at, run)| {
        (RunLabel::of(frame, git_ref.history, run), CommitLabel::of(frame, at, &git_ref.id))
    });
    Ok(Page {
        frame,
        choice,
        title: git_ref.history.cells[cell].title.clone(),
        ref_name: git_ref.name.clone(),
        suggestions: refs::suggestions(&all),
        time: series.describe_time(),
        failures: series.describe_failures(),
        times: Chart::line("The time of each run".into(), &times, labels(duration(highest(&times) as u64))),
        rates: Chart::bars(
            "The share of runs that failed".into(),
            "red",
            &rates,
            100.0,
            labels("100%".into()),
        ),
        sampled: newest_first.iter().take(SAMPLED_RUNS).rev().map(|(_, run)| run.root).collect(),
        steps: Vec::new(),
        runs: runs.collect(),
        pager,
    })
}

fn range(part: &Series) -> String {
    format!("{} from {} on", counted(part.0.len(), "run"), short_sha(&part.0[0].0.sha))
}

fn slowest_steps(caller: &Caller, runs: &[Id]) -> Result<Vec<SlowStep>> {
    let mut times = BTreeMap::<String, Vec<u64>>::new();
    for id in runs {
        let Some(root) = caller.project.root(*id)? else { continue };
        // Steps of one name count as one, so that each run gives a name one point.
        let mut of_run = BTreeMap::<String, u64>::new();
        for (name, time) in caller.project.details(&root)?.slowest_steps {
            let sum = of_run.entry(name).or_default();
            *sum = sum.saturating_add(time);
        }
        for (name, time) in of_run {
            times.entry(name).or_default().push(time);
        }
    }
    let mut times: Vec<_> =
        times.into_iter().map(|(name, all)| (median(all.clone()).unwrap_or(0), name, all)).collect();
    times.sort_by_key(|(usual, ..)| Reverse(*usual));
    let step = |(usual, name, all): (u64, String, Vec<u64>)| {
        let sample = |time: &u64| Sample { value: *time as f64, title: String::new(), has_failed: false };
        SlowStep {
            usual: duration(usual),
            longest: duration(all.iter().copied().max().unwrap_or(0)),
            sparkline: Sparkline::of(format!("The times of {name}"), &Vec::from_iter(all.iter().map(sample))),
            name,
        }
    };
    Ok(times.into_iter().take(STEPS).map(step).collect())
}
