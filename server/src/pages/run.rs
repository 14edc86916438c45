//! A run's page, which opens at what went wrong.

use askama::Template;
use axum::extract::Path;
use axum::http::{HeaderMap, Uri};
use axum::response::Html;
use repro_cache::Tree;
use repro_model::{Annotation, Deviation, Level, Outcome, Repeats, RunRecord, StepRecord, TestResult};

use super::changes::{Changes, since_green};
use super::frame::{Frame, render};
use super::log_lines::Lines;
use super::markdown::Markdown;
use super::refs;
use super::widgets::{Age, Badge, CommitLabel, duration};
use crate::facts::{Root, Tally, Verdict};
use crate::http::Caller;
use crate::step_log::Line;
use crate::{Result, Server};

/// The failed step's log is shown from this many lines before its first error to so many after it.
const BEFORE_ERROR: u64 = 5;
const AFTER_ERROR: u64 = 14;
/// So many of its last lines are shown too.
const LAST_LINES: u64 = 15;
/// The packages that so many of its last lines name are the likeliest causes.
const TELLING_LINES: u64 = 200;
const ANNOTATIONS: usize = 100;
const TESTS: usize = 100;

#[derive(Template)]
#[template(path = "run.html")]
struct Page<'a> {
    frame: &'a Frame,
    run: &'a RunRecord,
    href: String,
    badge: Badge,
    ref_name: String,
    ref_href: String,
    commit: Option<CommitLabel>,
    trend: String,
    started: Age,
    duration: String,
    why_apart: Option<String>,
    /// What went wrong, in a sentence. It is empty for a run that passed.
    headline: String,
    is_red: bool,
    excerpt: Option<Excerpt>,
    /// Each annotation, the errors first, with the name of its step.
    annotations: Vec<(&'a Annotation, &'a str)>,
    more_annotations: usize,
    failed_tests: Vec<&'a TestResult>,
    more_tests: u64,
    changes: Option<Changes>,
    /// What each command is for, and its text.
    commands: Vec<(&'static str, String)>,
    steps: Vec<Step<'a>>,
}

struct Step<'a> {
    record: &'a StepRecord,
    badge: Badge,
    duration: String,
    note: String,
    has_log: bool,
    summary: Option<Markdown>,
}

/// The parts of the log of the step at which the run went wrong.
struct Excerpt {
    href: String,
    /// Each part, after a caption that says which lines it has.
    parts: Vec<(String, Lines)>,
    /// The log's last lines, as text.
    end: String,
}

pub async fn page(
    caller: Caller,
    uri: Uri,
    Path((_, id)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let Caller { project, token, server } = &caller;
        project.sync()?;
        let frame = &Frame::of(&caller, &uri, "status")?;
        let (root_id, root) = caller.run(&id)?;
        project.count(Tally::default(), Some(root_id));
        let papers = project.tree(root.tree)?;
        let (run, _) = project.record(&papers)?;
        let href = frame.run(&root.name);
        let verdict = Verdict::of_run(&run);

        let cancelled = run.steps.iter().position(|step| step.outcome == Outcome::Cancelled);
        let stopped_at = run.first_failure().or(cancelled).filter(|_| verdict != Verdict::Passed);
        let excerpt =
            stopped_at.map(|step| excerpt(&caller, &run, &papers, step, &href)).transpose()?.flatten();
        let failure_log = excerpt.as_ref().map_or("", |excerpt| &excerpt.end);
        let changes =
            verdict.has_failed().then(|| since_green(&caller, frame, &root, &run, &papers, failure_log));
        let changes = changes.transpose()?.flatten();

        let mut annotations: Vec<_> = run
            .steps
            .iter()
            .flat_map(|step| step.annotations.iter().map(|note| (note, step.name.as_str())))
            .collect();
        annotations.sort_by_key(|(note, _)| (note.level != Level::Error, note.level != Level::Warning));
        let more_annotations = annotations.drain(annotations.len().min(ANNOTATIONS)..).len();
        let reports = || run.steps.iter().filter_map(|step| step.tests.as_ref());
        let cases = reports().flat_map(|report| &report.cases);
        let has_failed = |test: &&TestResult| matches!(test.outcome, Outcome::Failure | Outcome::Cancelled);
        let failed_tests: Vec<_> = cases.filter(has_failed).take(TESTS).collect();
        let failures = reports().fold(0, |sum: u64, report| sum.saturating_add(report.failed));

        let git_ref = refs::id_of(&root.scope, token);
        let commit = project
            .history()
            .refs
            .get(&root.scope)
            .and_then(|history| history.commit(&run.sha).map(|at| CommitLabel::of(frame, at, &git_ref)));
        let runs = format!("{}/projects/{}/runs", public_url(server, &headers), project.key);
        render(&Page {
            frame,
            run: &run,
            href,
            badge: Badge::of(verdict),
            ref_name: refs::name_of(&root.scope, token),
            ref_href: frame.link("", &[("ref", &git_ref)]),
            commit,
            trend: frame.cell(&run.cell, &git_ref),
            started: Age::of(run.started),
            duration: duration(run.duration_ms),
            why_apart: Deviation::describe_all(&project.deviations(&run, &papers)?).or(why_repeat(&run)),
            headline: headline(&run, verdict, stopped_at),
            is_red: verdict.is_red(),
            excerpt,
            annotations,
            more_annotations,
            more_tests: failures.saturating_sub(failed_tests.len() as u64),
            failed_tests,
            commands: commands(&run, &root, changes.as_ref(), &runs),
            changes,
            steps: (0..run.steps.len()).map(|position| step(&run, &papers, position)).collect(),
        })
    };
    caller.heavy(page).await
}

fn why_repeat(run: &RunRecord) -> Option<String> {
    match &run.repeats {
        Some(Repeats::Flake(other) | Repeats::Replay(other) | Repeats::Resume(other)) => {
            Some(format!("it repeats run {other}"))
        }
        None => run.is_foreign.then(|| "it was imported, and pushed again".into()),
    }
}

/// Says how a step failed, where its record knows.
fn cause(step: &StepRecord) -> Option<String> {
    let code = step.exit_code.filter(|code| *code != 0).map(|code| format!("exit code {code}"));
    step.reason.clone().or(code)
}

fn headline(run: &RunRecord, verdict: Verdict, stopped_at: Option<usize>) -> String {
    let step = stopped_at.map(|position| &run.steps[position]);
    let during = step.map(|step| format!(" during “{}”", step.name)).unwrap_or_default();
    let what = match step {
        _ if !verdict.has_failed() && verdict != Verdict::Cancelled => return String::new(),
        Some(step) if step.outcome == Outcome::Failure && step.has_timed_out() => {
            format!("“{}” {}", step.name, cause(step).unwrap_or_default())
        }
        Some(step) if step.outcome == Outcome::Failure => {
            format!(
                "“{}” failed{}",
                step.name,
                cause(step).map(|cause| format!(": {cause}")).unwrap_or_default()
            )
        }
        _ if run.has_timed_out() => format!("The job timed out{during}"),
        _ if verdict == Verdict::Cancelled => format!("The run was cancelled{during}"),
        _ => "The job failed outside its steps".into(),
    };
    if verdict == Verdict::Tolerated { what + ". The job has continue-on-error" } else { what }
}

fn step<'a>(run: &'a RunRecord, papers: &Tree, position: usize) -> Step<'a> {
    let record = &run.steps[position];
    let verdict = Verdict::of_step(run, position);
    let notes = [
        cause(record),
        (verdict == Verdict::Tolerated).then(|| "continue-on-error let the job go on".into()),
        record.saved_ms.map(|saved| format!("stored result, which took {}", duration(saved))),
        record.tests.as_ref().map(|tests| tests.totals()),
    ];
    Step {
        record,
        badge: Badge::of(verdict),
        duration: if verdict == Verdict::Skipped { String::new() } else { duration(record.duration_ms) },
        note: notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        has_log: papers.object_at(&format!("logs/{position}")).is_some(),
        summary: record.summary.as_deref().map(Markdown::of),
    }
}

fn excerpt(
    caller: &Caller,
    run: &RunRecord,
    papers: &Tree,
    position: usize,
    run_href: &str,
) -> Result<Option<Excerpt>> {
    let Some(log) = caller.project.step_log(papers, position)?.filter(|log| log.outline.lines > 0) else {
        return Ok(None);
    };
    let href = format!("{run_href}/steps/{position}");
    let total = log.outline.lines;
    let errors = &log.outline.errors;
    let last = |count: u64| total.saturating_sub(count) + 1;
    let ranges =
        match errors.first().map(|line| (line.saturating_sub(BEFORE_ERROR).max(1), line + AFTER_ERROR)) {
            Some((start, end)) if end + 1 < last(LAST_LINES) => vec![start..=end, last(LAST_LINES)..=total],
            Some((start, _)) => vec![start.min(last(LAST_LINES))..=total],
            None => vec![last(2 * LAST_LINES)..=total],
        };
    let mut parts = Vec::new();
    for range in ranges {
        let caption = format!("Lines {}–{} of {total}", range.start(), range.end());
        let focus = errors.first().copied().unwrap_or(total);
        parts.push((
            caption,
            Lines::of(href.clone(), log.lines(range)?, &run.steps[position].groups, errors, focus),
        ));
    }
    let text = |line: Line| line.spans.into_iter().map(|span| span.text).collect::<String>() + "\n";
    let end = log.lines(last(TELLING_LINES)..=total)?.into_iter().map(text).collect();
    Ok(Some(Excerpt { href, parts, end }))
}

/// `runs` is the address below which the project's runs lie.
fn commands(
    run: &RunRecord,
    root: &Root,
    changes: Option<&Changes>,
    runs: &str,
) -> Vec<(&'static str, String)> {
    // The address comes from the request's headers, and is pasted into a shell.
    let address = |name: &str| shlex::try_quote(&format!("{runs}/{name}")).unwrap_or_default().into_owned();
    let own = address(&root.name);
    let mut commands = Vec::new();
    if run.is_replayable {
        commands.push(("Replay it", format!("repro replay {own}")));
        commands.push(("Open a shell where it ended", format!("repro shell {own}")));
    }
    if let Some(green) = changes.map(|changes| address(&changes.green)) {
        commands.push(("List all changes", format!("repro diff {green} {own}")));
        commands.push(("Find the change that broke it", format!("repro bisect --online {green} {own}")));
    }
    commands
}

/// Returns the address at which the visitor reaches the server, without a slash at its end.
fn public_url(server: &Server, headers: &HeaderMap) -> String {
    if let Some(url) = &server.settings.public_url {
        return url.as_str().trim_end_matches('/').into();
    }
    // Each proxy on the way may add a value, and the first is the visitor's.
    let header = |name| Some(headers.get(name)?.to_str().ok()?.split(',').next()?.trim());
    let is_secure = header("x-forwarded-proto").map_or(server.tls.is_some(), |scheme| scheme == "https");
    let host = header("x-forwarded-host").or(header("host")).unwrap_or_default();
    let prefix = header("x-forwarded-prefix").unwrap_or_default().trim_end_matches('/');
    format!("http{}://{host}{prefix}", if is_secure { "s" } else { "" })
}
