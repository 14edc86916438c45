//! The cache's hit rate, its misses, and the cause of one miss.

use askama::Template;
use axum::extract::{Path, Query};
use axum::http::Uri;
use axum::response::Html;
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};
use repro_cache::{Cause, size};
use serde::Deserialize;

use super::chart::{Chart, Sample, highest};
use super::frame::{Frame, render};
use super::refs;
use super::widgets::{Age, Pager, passes};
use crate::collect::CHART_PERIOD;
use crate::facts::Tally;
use crate::http::Caller;
use crate::project::{Day, MissedKey, Namespace, day_of};
use crate::{Error, Result, Token};

const MISSES: usize = 40;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    /// A part of a key, a ref or a path.
    q: String,
    page: usize,
}

#[derive(Template)]
#[template(path = "caches.html")]
struct Page<'a> {
    frame: &'a Frame,
    filters: &'a Filters,
    days: usize,
    hit_rate: String,
    rates: Chart,
    reused: String,
    uploaded: String,
    reuse: Chart,
    misses: Vec<MissLabel>,
    pager: Pager,
}

#[derive(Template)]
#[template(path = "miss.html")]
struct MissPage<'a> {
    frame: &'a Frame,
    miss: MissLabel,
    /// When the key was saved, if the server has it by now.
    saved: Option<Age>,
}

struct MissLabel {
    href: String,
    key: String,
    ref_name: String,
    paths: Vec<String>,
    matched: Option<String>,
    lookups: u64,
    age: Age,
    causes: Vec<CauseLabel>,
}

struct CauseLabel {
    summary: String,
    /// The entry that the key was compared with, when it was saved, and each difference from it.
    changes: Option<(String, Age, Vec<String>)>,
    is_abridged: bool,
}

impl MissLabel {
    fn of(frame: &Frame, token: &Token, MissedKey { id, miss, .. }: &MissedKey) -> Self {
        let causes: Vec<Cause> =
            miss.causes.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let label = |cause: &Cause| {
            let changes = match cause {
                Cause::Changed { key, saved, changes } => Some((
                    key.clone(),
                    Age::of(*saved),
                    Vec::from_iter(changes.iter().map(ToString::to_string)),
                )),
                _ => None,
            };
            let is_abridged =
                changes.as_ref().is_some_and(|(.., all)| all.len() >= Cause::MAX_REPORTED_CHANGES);
            CauseLabel { summary: cause.describe(), changes, is_abridged }
        };
        Self {
            href: frame.link(&format!("/caches/misses/{id}"), &[]),
            key: miss.key.clone(),
            ref_name: refs::name_of(&miss.scope, token),
            paths: miss.paths.clone(),
            matched: miss.matched.clone(),
            // Another replica may not have written the count of a reported miss yet.
            lookups: miss.lookups.max(1),
            age: Age::of(miss.at),
            causes: causes.iter().map(label).collect(),
        }
    }
}

fn hit_rate(Tally { hits, misses, .. }: Tally) -> String {
    let lookups = hits.saturating_add(misses);
    hits.saturating_mul(100)
        .checked_div(lookups)
        .map_or("no lookups".into(), |rate| format!("{rate}% of {lookups}"))
}

pub async fn page(caller: Caller, uri: Uri, Query(filters): Query<Filters>) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "caches")?;
        let known = caller.project.days();
        let dates =
            day_of(Timestamp::now()).series((-1).day()).take((CHART_PERIOD.as_secs() / 86400) as usize);
        let mut days: Vec<(Date, Day)> =
            dates.map(|date| (date, known.get(&date).copied().unwrap_or_default())).collect();
        days.reverse();
        let mut total = Day::default();
        for (_, day) in &days {
            total.tally.add(day.tally);
            total.reused = total.reused.saturating_add(day.reused);
        }
        let samples = |measure: fn(&Day) -> (f64, String)| {
            let sample = |(date, day): &(Date, Day)| {
                let (value, words) = measure(day);
                Sample { value, title: format!("{date}: {words}"), has_failed: false }
            };
            Vec::from_iter(days.iter().map(sample))
        };
        let rates = samples(|Day { tally, .. }| {
            (tally.hits as f64 / tally.hits.saturating_add(tally.misses).max(1) as f64, hit_rate(*tally))
        });
        let reuse = samples(|day| (day.reused as f64, size(day.reused)));
        let most = highest(&reuse);
        let labels = |top: String| [top, days[0].0.to_string(), "today".into()];

        let mut missed = caller.project.missed_keys(&caller.token);
        missed.retain(|MissedKey { miss, .. }| {
            passes(&filters.q, &[&miss.key, &miss.scope.git_ref, &miss.paths.join(" ")])
        });
        let link = |page: &str| frame.link("/caches", &[("q", &filters.q), ("page", page)]) + "#misses";
        let (missed, pager) = Pager::of(&missed, "Keys", MISSES, filters.page, link);
        render(&Page {
            frame,
            filters: &filters,
            days: days.len(),
            hit_rate: hit_rate(total.tally),
            rates: Chart::bars("The hit rate by day".into(), "green", &rates, 1.0, labels("100%".into())),
            reused: size(total.reused),
            uploaded: size(total.tally.received),
            reuse: Chart::bars(
                "What was not sent again, by day".into(),
                "blue",
                &reuse,
                most,
                labels(size(most as u64)),
            ),
            misses: missed.iter().map(|missed| MissLabel::of(frame, &caller.token, missed)).collect(),
            pager,
        })
    };
    caller.synced(page).await
}

pub async fn miss(caller: Caller, uri: Uri, Path((_, id)): Path<(String, String)>) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "caches")?;
        let found = caller.project.missed_keys(&caller.token).into_iter().find(|missed| missed.id == id);
        let missed = found.ok_or_else(|| Error::NotFound("the server remembers no such miss".into()))?;
        let entry = caller
            .project
            .winner(Namespace::of_entries(&missed.miss.scope, &missed.miss.paths), &missed.miss.key)?;
        let saved = entry.map(|(id, _)| Age::of(id.time()));
        render(&MissPage { frame, miss: MissLabel::of(frame, &caller.token, &missed), saved })
    };
    caller.synced(page).await
}
