//! Small parts that several pages show.

use askama::Template;
use askama::filters::HtmlSafe;
use jiff::Timestamp;

use super::frame::Frame;
use crate::facts::Verdict;
use crate::history::{CommitRuns, RefHistory, RunRow, Standing};

/// A result, told by a sign and by words as well as by a colour.
#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<span class="badge {{ class }}"><i aria-hidden="true">{{ sign }}</i> {{ words }}</span>"#
)]
pub struct Badge {
    class: &'static str,
    sign: char,
    pub words: String,
}

impl HtmlSafe for Badge {}

impl Badge {
    pub fn of(verdict: Verdict) -> Self {
        let (class, sign, words) = match verdict {
            Verdict::Passed => ("green", '✓', "passed"),
            Verdict::Failed => ("red", '✗', "failed"),
            Verdict::TimedOut => ("red", '◷', "timed out"),
            Verdict::Tolerated => ("yellow", '!', "allowed to fail"),
            Verdict::Cancelled => ("grey", '⊘', "cancelled"),
            Verdict::Skipped => ("grey", '–', "skipped"),
        };
        Self { class, sign, words: words.into() }
    }

    /// Returns a badge such as "3 failed" for each verdict that occurs, the worst first.
    pub fn counts(verdicts: impl Iterator<Item = Verdict> + Clone) -> Vec<Self> {
        use Verdict::{Cancelled, Failed, Passed, Skipped, TimedOut, Tolerated};
        let badge = |kind| {
            let count = verdicts.clone().filter(|verdict| *verdict == kind).count();
            let badge = Self::of(kind);
            (count > 0).then(|| Self { words: format!("{count} {}", badge.words), ..badge })
        };
        [Failed, TimedOut, Tolerated, Cancelled, Skipped, Passed].into_iter().filter_map(badge).collect()
    }
}

#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<time datetime="{{ time }}" title="{{ time.strftime("%Y-%m-%d %H:%M UTC") }}">{{ self.words() }}</time>"#
)]
pub struct Age {
    time: Timestamp,
}

impl HtmlSafe for Age {}

impl Age {
    pub fn of(time: Timestamp) -> Self {
        Self { time }
    }

    fn words(&self) -> String {
        match Timestamp::now().duration_since(self.time).as_mins() {
            ..1 => "just now".into(),
            minutes @ ..120 => format!("{minutes} min ago"),
            minutes @ ..2880 => format!("{} h ago", minutes / 60),
            minutes @ ..86400 => format!("{} days ago", minutes / 1440),
            _ => self.time.strftime("%Y-%m-%d").to_string(),
        }
    }
}

pub fn duration(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        ..10 => format!("{:.1} s", milliseconds as f64 / 1000.0),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn short_sha(sha: &str) -> String {
    sha.chars().take(7).collect()
}

/// A commit's subject as a link to its runs, with its hash, its author and its age.
#[derive(Template)]
#[template(path = "parts/commit.html")]
pub struct CommitLabel {
    href: String,
    pub short: String,
    pub subject: String,
    pub author: String,
    pub age: Age,
}

impl HtmlSafe for CommitLabel {}

impl CommitLabel {
    pub fn of(frame: &Frame, at: &CommitRuns, git_ref: &str) -> Self {
        let subject =
            at.commit.as_ref().map(|commit| commit.subject.clone()).filter(|subject| !subject.is_empty());
        Self {
            href: frame.commit(&at.sha, git_ref),
            short: short_sha(&at.sha),
            subject: subject.unwrap_or("(no subject was recorded)".into()),
            author: at.commit.as_ref().map(|commit| commit.author.clone()).unwrap_or_default(),
            age: Age::of(at.time()),
        }
    }
}

/// A run in a list.
pub struct RunLabel {
    pub href: String,
    pub badge: Badge,
    pub title: String,
    pub cell: String,
    pub age: Age,
    pub duration: String,
    /// Why the run does not count. It is empty if it does.
    pub why_apart: &'static str,
}

impl RunLabel {
    pub fn of(frame: &Frame, history: &RefHistory, run: &RunRow) -> Self {
        let cell = &history.cells[run.cell];
        Self {
            href: frame.run(&run.name),
            badge: Badge::of(run.verdict),
            title: cell.title.clone(),
            cell: cell.id.clone(),
            age: Age::of(run.started),
            duration: duration(run.duration_ms),
            why_apart: match run.standing {
                Standing::Counts => "",
                Standing::NotClean => "not clean",
                Standing::Repeat => "replayed, resumed or imported",
            },
        }
    }
}

/// The links to the neighbouring pages of a long list. It shows nothing for a list of one page.
#[derive(Template)]
#[template(path = "parts/pager.html")]
pub struct Pager {
    noun: &'static str,
    first: usize,
    last: usize,
    total: usize,
    previous: Option<String>,
    next: Option<String>,
}

impl HtmlSafe for Pager {}

impl Pager {
    /// Returns the items of the page with this number, which counts from 1. A number past the end means the last page.
    pub fn of<'a, T>(
        all: &'a [T],
        noun: &'static str,
        size: usize,
        number: usize,
        link: impl Fn(&str) -> String,
    ) -> (&'a [T], Self) {
        let number = number.clamp(1, all.len().div_ceil(size).max(1));
        let shown = (number - 1) * size..all.len().min(number * size);
        let pager = Self {
            noun,
            first: shown.start + 1,
            last: shown.end,
            total: all.len(),
            previous: (number > 1).then(|| link(&(number - 1).to_string())),
            next: (shown.end < all.len()).then(|| link(&(number + 1).to_string())),
        };
        (&all[shown], pager)
    }
}

/// Whether a filter lets one of these texts through. An empty filter lets all through.
pub fn passes(filter: &str, texts: &[&str]) -> bool {
    let filter = filter.trim().to_lowercase();
    filter.is_empty() || texts.iter().any(|text| text.to_lowercase().contains(&filter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_two_units() {
        assert_eq!(
            [50, 59_999, 61_000, 7_320_000].map(duration),
            ["0.1 s", "59 s", "1 min 1 s", "2 h 2 min"]
        );
    }

    #[test]
    fn any_page_number_gives_a_page() {
        let page = |number| {
            let (shown, pager) = Pager::of(&[1, 2, 3, 4, 5], "items", 2, number, str::to_owned);
            (shown.to_vec(), pager.previous.unwrap_or_default() + ".." + &pager.next.unwrap_or_default())
        };
        assert_eq!(page(0), (vec![1, 2], "..2".into()));
        assert_eq!(page(2), (vec![3, 4], "1..3".into()));
        assert_eq!(page(usize::MAX), (vec![5], "2..".into()));
    }
}
