//! `repro flake`, and the clock of `replay` and `shell`.

use clap::Args;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use repro_runner::ClockStart;

use super::{RUN, SELECTOR, Situation, Steps};

#[derive(Args)]
pub struct Flake {
    #[arg(help = RUN, required_unless_present = "cell")]
    #[arg(conflicts_with_all = ["cell", "Situation", "no_needs", "locked", "as_of", "skip", "network"])]
    pub run: Option<String>,
    #[arg(long, value_name = "SELECTOR", help = SELECTOR)]
    pub cell: Option<String>,
    /// How many tries to make
    #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub count: u32,
    /// Begin each try at this step, by id, name or number [default: the first that looks like a test]
    #[arg(long, value_name = "STEP")]
    pub from: Option<String>,
    /// The first try's seed. Each further try has the next number [default: a random one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
    /// How many tries run at a time
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: u16,
    /// Let a run that came in a bundle fetch what its recording lacks
    #[arg(long, requires = "run", conflicts_with = "offline")]
    pub online: bool,
    /// Leave out the jobs that the cell needs
    #[arg(long)]
    pub no_needs: bool,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub situation: Situation,
}

#[derive(Args, Clone, Copy)]
pub struct Clock {
    /// Start the clock at the run's own time, or at one such as 2025-12-31T23:59:50 in UTC
    #[arg(long = "clock", value_name = "run|DATE", value_parser = clock_start)]
    pub start: Option<ClockStart>,
}

fn clock_start(text: &str) -> Result<ClockStart, &'static str> {
    if text == "run" {
        return Ok(ClockStart::AsInRun);
    }
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time = text.parse::<Timestamp>().ok().or_else(in_utc);
    let time = time.ok_or(
        "expected `run`, or a time such as 2025-12-31, 2025-12-31T23:59:50 or 2025-12-31T23:59+01:00",
    )?;
    // The recorder's certificates are valid from 1975, and nanoseconds since 1970 overflow in 2262.
    let is_in_range = (1980..=2200).contains(&time.to_zoned_datetime(TimeZone::UTC).year());
    is_in_range.then_some(ClockStart::At(time)).ok_or("the year must be from 1980 to 2200")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_an_offset_is_in_utc() {
        let at = |text: &str| Ok(ClockStart::At(text.parse().unwrap()));
        assert_eq!(clock_start("2025-12-31"), at("2025-12-31T00:00:00Z"));
        assert_eq!(clock_start("2025-12-31 23:59:50"), at("2025-12-31T23:59:50Z"));
        assert_eq!(clock_start("2026-01-01T00:30+01:00"), at("2025-12-31T23:30:00Z"));
        assert!(
            ["yesterday", "2025-02-30", "1970-01-01", "9999-01-01"]
                .map(clock_start)
                .iter()
                .all(Result::is_err)
        );
    }
}
