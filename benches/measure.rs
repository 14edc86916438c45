//! Times commands in turn, and checks each result.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use wait4::Wait4;

#[derive(Clone, Copy)]
pub struct Sample {
    pub milliseconds: f64,
    /// The milliseconds for which `repro` went on working in the background after the command ended.
    pub background: f64,
    pub peak_megabytes: f64,
}

/// Adds up several commands as one piece of work.
impl std::iter::Sum for Sample {
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        let add = |sum: Self, next: Self| Self {
            milliseconds: sum.milliseconds + next.milliseconds,
            background: sum.background + next.background,
            peak_megabytes: sum.peak_megabytes.max(next.peak_megabytes),
        };
        all.reduce(add).unwrap()
    }
}

/// Holds each comparison's title, and how many times quicker its second contender was.
pub static RESULTS: Mutex<Vec<(String, f64)>> = Mutex::new(Vec::new());

/// Runs the command, which must exit with `code` and print `expected`.
pub fn once(command: &mut Command, code: i32, expected: &str) -> Sample {
    let mut log = tempfile::tempfile().unwrap();
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let start = Instant::now();
    let elapsed = || start.elapsed().as_secs_f64() * 1000.0;
    let ended = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")).wait4().unwrap();
    let milliseconds = elapsed();
    let store = command.get_envs().find(|(name, _)| *name == "REPRO_HOME").and_then(|(_, value)| value);
    let scratch =
        store.into_iter().flat_map(|store| std::path::Path::new(store).join("scratch").read_dir()).flatten();
    let background = if scratch.count() == 0 {
        0.0
    } else {
        repro_cache::Store::open(store.unwrap().as_ref()).unwrap().await_tidying().unwrap();
        elapsed() - milliseconds
    };
    let mut printed = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut printed)).unwrap();
    assert!(ended.status.code() == Some(code) && printed.contains(expected), "{command:?}:\n{printed}");
    Sample { milliseconds, background, peak_megabytes: ended.rusage.maxrss as f64 / 1e6 }
}

pub fn shell(folder: impl AsRef<std::path::Path>, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-ec", script]).current_dir(folder);
    command
}

pub type Contender<'a> = (&'a str, &'a mut dyn FnMut() -> Sample);

pub const HEADING: &str = "| Work | By | Median | Fastest to slowest | Times quicker | Afterwards | Peak memory |\n|---|---|---|---|---|---|---|";

/// Alternates the contenders, and prints a row for each. The first is the peer.
pub fn compare(title: &str, rounds: usize, contenders: &mut [Contender]) {
    let is_long = crate::scale() > 1 && rounds < 10;
    let mut samples = vec![Vec::new(); contenders.len()];
    for round in 0..if is_long { 3 } else { rounds } {
        // At the large size the peer takes minutes, so it runs only once.
        let taking_part = contenders.iter_mut().zip(&mut samples).skip((is_long && round > 0).into());
        for ((_, run), samples) in taking_part {
            samples.push(run());
        }
    }
    let time = |milliseconds: f64| match milliseconds {
        0.0 => String::new(),
        ..1000.0 => format!("{milliseconds:.0} ms"),
        _ => format!("{:.2} s", milliseconds / 1000.0),
    };
    let mut peer = None;
    for (position, ((name, _), samples)) in contenders.iter().zip(samples).enumerate() {
        let ranked = |value: fn(&Sample) -> f64| {
            let mut all: Vec<f64> = samples.iter().map(value).collect();
            all.sort_by(f64::total_cmp);
            [0, all.len() / 2, all.len() - 1].map(|rank| all[rank])
        };
        let times = ranked(|sample| sample.milliseconds);
        let peak = ranked(|sample| sample.peak_megabytes)[2];
        let ratio = *peer.get_or_insert(times[1]) / times[1];
        let [fastest, median, slowest] = times.map(time);
        let after = time(ranked(|sample| sample.background)[1]);
        let work = if position == 0 { title } else { "" };
        let quicker = if position == 0 { String::new() } else { format!("{ratio:.2}") };
        println!(
            "| {work} | {name} | {median} | {fastest} to {slowest} | {quicker} | {after} | {peak:.0} MB |"
        );
        if position == 1 {
            RESULTS.lock().unwrap().push((title.into(), ratio));
        }
    }
}

/// Says whether `repro` gets a comparison's files at once or in parts.
#[derive(Clone, Copy)]
pub enum Given {
    Whole,
    /// The files come in pieces of the usual size, one after another. They fill memory and the disk's queue as the
    /// whole does, so any extra time for the whole is the cost of size alone.
    InParts,
}

/// Compares with the peer. At ten times the size, `ours` also does the same work in parts.
pub fn compare_sizes(
    title: &str,
    rounds: usize,
    peer: Contender,
    (name, ours): (&str, &dyn Fn(Given) -> Sample),
) {
    let mut whole = || ours(Given::Whole);
    let mut parts = || ours(Given::InParts);
    let mut all: [Contender; _] =
        [(peer.0, peer.1), (name, &mut whole), ("The same in ten parts", &mut parts)];
    compare(title, rounds, &mut all[..1 + Given::all().len()]);
}

impl Given {
    /// Returns the variants that this run measures.
    pub fn all() -> &'static [Self] {
        if crate::scale() > 1 { &[Self::Whole, Self::InParts] } else { &[Self::Whole] }
    }

    /// Returns how many commands share the work.
    pub fn pieces(self) -> usize {
        match self {
            Self::Whole => 1,
            Self::InParts => crate::scale(),
        }
    }
}
