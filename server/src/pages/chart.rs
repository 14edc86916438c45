//! The hit rate and the bytes saved, day by day.

use std::collections::BTreeMap;

use jiff::ToSpan;
use jiff::civil::Date;
use repro_cache::size;

use crate::collect::CHART_PERIOD;
use crate::facts::Tally;
use crate::project::day_of;

/// The height of a full bar, in the SVG's units.
const HEIGHT: u64 = 100;

pub struct Chart {
    pub days: Vec<Day>,
    pub hit_rate: String,
    pub saved: String,
    pub most_saved: String,
}

pub struct Day {
    pub date: Date,
    pub hit_rate: String,
    pub saved: String,
    pub rate_height: u64,
    pub saved_height: u64,
}

fn height(part: u64, whole: u64) -> u64 {
    (u128::from(part) * u128::from(HEIGHT)).div_ceil(whole.max(1).into()) as u64
}

fn hit_rate(Tally { hits, misses, .. }: Tally) -> String {
    (100 * hits)
        .checked_div(hits + misses)
        .map_or("no lookups".into(), |rate| format!("{rate}% of {}", hits + misses))
}

impl Chart {
    pub fn of(tallies: &BTreeMap<Date, Tally>) -> Self {
        let dates =
            day_of(jiff::Timestamp::now()).series((-1).day()).take((CHART_PERIOD.as_secs() / 86400) as usize);
        let days: Vec<(Date, Tally)> =
            dates.map(|date| (date, tallies.get(&date).copied().unwrap_or_default())).collect();
        let most = days.iter().map(|(_, tally)| tally.saved()).max().unwrap_or(0);
        let mut total = Tally::default();
        for (_, tally) in &days {
            total.add(*tally);
        }
        let day = |&(date, tally): &(Date, Tally)| Day {
            date,
            hit_rate: hit_rate(tally),
            saved: size(tally.saved()),
            rate_height: height(tally.hits, tally.hits + tally.misses),
            saved_height: height(tally.saved(), most),
        };
        let days = days.iter().rev().map(day).collect();
        Self { days, hit_rate: hit_rate(total), saved: size(total.saved()), most_saved: size(most) }
    }
}
