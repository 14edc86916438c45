//! Gives the recorder the ranges that packages are held within.

use repro_envs::Hold;
use repro_model::Manager;
use repro_recorder::Holds;

#[derive(Debug)]
struct Ranges(Vec<Hold>);

pub fn for_recorder(holds: &[Hold]) -> Option<Box<dyn Holds>> {
    (!holds.is_empty()).then(|| Box::new(Ranges(holds.into())) as _)
}

impl Holds for Ranges {
    fn admits(&self, manager: Manager, name: &str, version: &str) -> bool {
        self.0.iter().all(|hold| !hold.is_for(manager, name) || hold.admits(manager, version))
    }

    fn is_exact(&self, manager: Manager, name: &str) -> bool {
        self.0.iter().any(|hold| hold.is_for(manager, name) && hold.is_exact())
    }
}
