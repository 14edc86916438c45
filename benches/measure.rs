//! Times commands in turn, and checks each result.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Instant;

use wait4::Wait4;

#[derive(Clone, Copy)]
pub struct Sample {
    pub milliseconds: f64,
    pub peak_megabytes: f64,
}

/// Runs the command, which must exit with `code` and print `expected`.
pub fn once(command: &mut Command, code: i32, expected: &str) -> Sample {
    let mut log = tempfile::tempfile().unwrap();
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let start = Instant::now();
    let ended = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")).wait4().unwrap();
    let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
    let mut printed = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut printed)).unwrap();
    assert!(ended.status.code() == Some(code) && printed.contains(expected), "{command:?}:\n{printed}");
    Sample { milliseconds, peak_megabytes: ended.rusage.maxrss as f64 / 1e6 }
}

pub type Contender<'a> = (&'a str, &'a mut dyn FnMut() -> Sample);

/// Alternates the contenders, and prints a row for each. Ratios are to the first one's median.
pub fn compare(rounds: usize, contenders: &mut [Contender]) {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        contenders.iter_mut().zip(&mut samples).for_each(|((_, run), samples)| samples.push(run()));
    }
    println!("| | Median | Fastest to slowest | Ratio | Peak memory |\n|---|---|---|---|---|");
    let mut first = None;
    for ((name, _), mut samples) in contenders.iter().zip(samples) {
        samples.sort_by(|left, right| left.milliseconds.total_cmp(&right.milliseconds));
        let [fastest, median, slowest] = [0, rounds / 2, rounds - 1].map(|rank| samples[rank].milliseconds);
        let ratio = median / *first.get_or_insert(median);
        let peak = samples.iter().map(|sample| sample.peak_megabytes).fold(0.0, f64::max);
        println!("| {name} | {median:.0} ms | {fastest:.0} to {slowest:.0} ms | {ratio:.2} | {peak:.0} MB |");
    }
    println!();
}
