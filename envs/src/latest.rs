//! The release that `ubuntu-latest` names, which GitHub moves every two years.

use jiff::civil::{Date, date};
use repro_model::BASE;

use crate::{Base, Pins, RUNNER_ROLE};

/// The day by which GitHub had moved all jobs to each release, the newest first. Before these, the label named
/// Ubuntu 20.04 or an older one.
const MOVES: [(Date, Base); 3] = [
    (date(2026, 11, 19), Base::Ubuntu2604),
    (date(2025, 1, 17), Base::Ubuntu2404),
    (date(2022, 12, 15), Base::Ubuntu2204),
];

impl Base {
    /// The release that `ubuntu-latest` names today.
    pub const LATEST: Self = MOVES[0].1;
}

fn on(day: Date) -> Base {
    MOVES.into_iter().find(|(since, _)| *since <= day).map_or(Base::Ubuntu2004, |(_, base)| base)
}

impl Pins {
    /// Returns the release that `ubuntu-latest` names for the cell, or `None` for today's.
    pub fn latest_ubuntu(&self, cell: &str) -> Option<Base> {
        let locked = self.release_in(cell, RUNNER_ROLE);
        if self.policy.keeps_runners && locked.is_some() {
            return locked;
        }
        // Release 0.1.0 kept a day in the lock without dating the label, and a lock keeps the base that it has.
        let base = self.release_in(cell, BASE);
        let fits_lock = |then: &Base| match locked {
            Some(runner) => runner != Base::LATEST,
            None => base.is_none_or(|base| [*then, then.as_debian()].contains(&base)),
        };
        self.policy.as_of.map(on).or(self.as_of().map(on).filter(fits_lock))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_moves_on_its_days() {
        for (day, base) in [
            (date(2019, 11, 13), Base::Ubuntu2004),
            (date(2022, 12, 14), Base::Ubuntu2004),
            (date(2022, 12, 15), Base::Ubuntu2204),
            (date(2025, 1, 16), Base::Ubuntu2204),
            (date(2026, 11, 18), Base::Ubuntu2404),
            (date(2026, 11, 19), Base::LATEST),
        ] {
            assert_eq!(on(day), base, "{day}");
        }
    }
}
