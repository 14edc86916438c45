//! The trends of all cells on one ref.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use axum::response::Html;

use super::chart::Sparkline;
use super::frame::{Frame, render};
use super::refs;
use super::series::{Choice, Series};
use super::widgets::{Pager, duration, passes};
use crate::Result;
use crate::facts::{Id, Verdict};
use crate::http::Caller;

const CELLS: usize = 50;
const POINTS: usize = 50;

#[derive(Template)]
#[template(path = "trends.html")]
struct Page<'a> {
    frame: &'a Frame,
    choice: &'a Choice,
    ref_name: String,
    suggestions: Vec<String>,
    rows: Vec<Row>,
    pager: Pager,
}

struct Row {
    title: String,
    id: String,
    href: String,
    failures: String,
    time: String,
    sparkline: Sparkline,
    /// The latest run that passed, or else the latest. The slowest step is that run's.
    sample: Option<Id>,
    slowest_step: String,
}

pub async fn page(caller: Caller, uri: Uri, Query(choice): Query<Choice>) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "trends")?;
        let mut page = of_history(&caller, frame, &choice)?;
        for row in &mut page.rows {
            let Some(root) = row.sample.map(|id| caller.project.root(id)).transpose()?.flatten() else {
                continue;
            };
            if let Some((name, time)) = caller.project.details(&root)?.slowest_steps.first() {
                row.slowest_step = format!("{name} ({})", duration(*time));
            }
        }
        render(&page)
    };
    caller.synced(page).await
}

fn of_history<'a>(caller: &Caller, frame: &'a Frame, choice: &'a Choice) -> Result<Page<'a>> {
    let history = caller.project.history();
    let all = refs::visible(&history, &caller.token);
    let chosen = refs::choose(&all, &choice.git_ref)?;
    let cells = chosen.map_or(&[][..], |chosen| &chosen.history.cells);
    let git_ref = chosen.map_or("", |chosen| &chosen.id);
    let mut commits = chosen.map(|chosen| chosen.history.newest_first()).unwrap_or_default();
    commits.truncate(choice.span());
    let wanted: Vec<bool> = cells.iter().map(|cell| passes(&choice.cell, &[&cell.id, &cell.title])).collect();
    let series =
        cells.iter().zip(Series::of_cells(&commits, &wanted)).filter(|(_, series)| !series.0.is_empty());
    let mut series: Vec<_> = series.map(|(cell, series)| (series.failure_rate(), cell, series)).collect();
    series.sort_by(|one, other| other.0.total_cmp(&one.0).then_with(|| one.1.id.cmp(&other.1.id)));

    let span = choice.span().to_string();
    let link = |page: &str| {
        frame.link("/trends", &[("ref", git_ref), ("cell", &choice.cell), ("commits", &span), ("page", page)])
    };
    let (series, pager) = Pager::of(&series, "Cells", CELLS, choice.page, link);
    let rows = series.iter().map(|(_, cell, series)| {
        let passed = series.0.iter().rfind(|(_, run)| run.verdict == Verdict::Passed);
        let times = series.times(POINTS, |_, _| String::new());
        Row {
            title: cell.title.clone(),
            id: cell.id.clone(),
            href: frame.link("/cell", &[("ref", git_ref), ("id", &cell.id), ("commits", &span)]),
            failures: series.describe_failures(),
            time: series.describe_time(),
            sparkline: Sparkline::of(format!("The times of {}", cell.title), &times),
            sample: passed.or(series.0.last()).map(|(_, run)| run.root),
            slowest_step: String::new(),
        }
    });
    Ok(Page {
        frame,
        choice,
        ref_name: chosen.map(|chosen| chosen.name.clone()).unwrap_or_default(),
        suggestions: refs::suggestions(&all),
        rows: rows.collect(),
        pager,
    })
}
