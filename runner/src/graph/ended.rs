//! How a cell or a job ended, as the jobs that need it see it.

use repro_model::Outcome;
use repro_workflow::{Object, Value};

#[derive(Clone)]
pub struct Ended {
    pub result: Outcome,
    /// The worst result of this job and all before it.
    pub upstream: Outcome,
    pub outputs: Object,
    /// Its cells that cannot run here, each with why.
    pub left_out: Vec<String>,
    /// Its result and outputs are what CI would have.
    pub is_clean: bool,
}

impl Ended {
    pub fn new(result: Outcome) -> Self {
        Self { result, upstream: result, outputs: Object::default(), left_out: Vec::new(), is_clean: true }
    }

    pub fn context(&self) -> Object {
        Object::from_iter([
            ("result", Value::from(self.result.as_str())),
            ("outputs", self.outputs.clone().into()),
        ])
    }

    /// Joins the ends of several cells. A skipped one does not count, unless all were skipped.
    pub fn of_all<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let results = parts.clone().map(|part| part.result).filter(|result| *result != Outcome::Skipped);
        let outputs =
            parts.clone().flat_map(|part| part.outputs.iter()).filter(|(_, value)| !value.text().is_empty());
        Self {
            outputs: outputs.map(|(name, value)| (name, value.clone())).collect(),
            is_clean: parts.clone().all(|part| part.is_clean),
            left_out: parts.flat_map(|part| part.left_out.clone()).collect(),
            ..Self::new(worst(results).unwrap_or(Outcome::Skipped))
        }
    }
}

pub fn worst(outcomes: impl Iterator<Item = Outcome>) -> Option<Outcome> {
    let order = [Outcome::Success, Outcome::Skipped, Outcome::Cancelled, Outcome::Failure];
    outcomes.max_by_key(|outcome| order.iter().position(|known| known == outcome))
}
