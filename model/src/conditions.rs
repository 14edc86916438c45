//! The seed, the load and the clock that a run is given on purpose. An ordinary run has none of them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Deviation;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// What the randomness of the run's processes follows from.
    pub seed: Option<u32>,
    /// How many busy threads compete with the run for each of its cores.
    pub load: u8,
    /// The time at which the run's clock starts.
    pub clock: Option<Timestamp>,
}

impl Conditions {
    pub fn are_ordinary(&self) -> bool {
        *self == Self::default()
    }

    pub fn deviations(&self) -> impl Iterator<Item = Deviation> + use<> {
        self.seed.and(Some(Deviation::Flake)).into_iter().chain(self.clock.and(Some(Deviation::Clock)))
    }

    /// Pairs the name of each condition that is set with its value.
    pub fn facts(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let all = [
            ("Seed", self.seed.map(|seed| seed.to_string())),
            ("Load", (self.load > 0).then(|| format!("{} for each core", self.load))),
            ("Clock", self.clock.map(|start| format!("from {start:.0}"))),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}
