//! What a job does only if it has a seed or a clock.

use std::io::BufReader;

use repro_builtins::read_tests;
use repro_core::Result;
use repro_model::Level;
use repro_sandbox::{AS_NAMED, Command, Determinism};

use super::Worker;
use crate::handler::StepContext;

/// A warning about a program that the seed or the clock has missed has these words.
pub const ESCAPE_WARNING: &str = "not reach everything";

impl<'a> Worker<'a> {
    /// Returns a warning for each program that the seed or the clock has missed since the last call.
    pub fn take_escapes(&self) -> Vec<String> {
        let conditions = self.job.spec.conditions;
        let what = match (conditions.seed, conditions.clock) {
            (Some(_), Some(_)) => "the seed and the clock do",
            (Some(_), None) => "the seed does",
            (None, _) => "the clock does",
        };
        let escapes = self.job.allotment.determinism().map(Determinism::take_escapes).unwrap_or_default();
        escapes.iter().map(|escape| format!("{what} {ESCAPE_WARNING}: {escape}")).collect()
    }

    /// Gives a step the tests of the reports that it has written.
    pub(super) fn read_written_reports(&mut self, step: &mut StepContext<'_, 'a>) -> Result<()> {
        let Some(reports) = &mut self.reports else { return Ok(()) };
        let files = self.machine.files();
        let written = reports.take_new(files);
        // A checkout, a cache or an artifact brings the reports of other runs.
        if !std::mem::take(&mut self.has_run_process) {
            return Ok(());
        }
        for path in written {
            match files
                .open(&path)
                .map_err(|cause| cause.to_string())
                .and_then(|it| read_tests(BufReader::new(it)))
            {
                Ok(tests) => tests.into_iter().for_each(|test| step.effects.add_test(test, step.log)),
                Err(cause) => {
                    let message = format!("any tests in {} are not counted: {cause}", path.display());
                    step.effects.annotate(Level::Warning, &message, None, step.log)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the words that run a step's command from a person's shell. Under a seed it gets the random bytes that
    /// the step itself gets, however often it is run.
    pub(super) fn as_in_step(&self, command: &Command) -> Result<Vec<String>> {
        let determinism = self.job.allotment.determinism();
        let Some(name) = determinism.and_then(|determinism| determinism.first_name(&command.purpose()))
        else {
            return Ok(command.arguments.clone());
        };
        Ok([self.machine.sandbox.helper(AS_NAMED)?, vec![name.to_string()], command.arguments.clone()]
            .concat())
    }
}
