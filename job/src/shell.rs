//! A job whose sandbox a person has.

use repro_sandbox::{Command, Sandbox};

use crate::effects::Effects;
use crate::steps::StepRunner;
use crate::worker::Worker;

/// A ready sandbox, and a command with the variables and directory that a step would have.
pub struct Shell<'a> {
    pub machine: Box<dyn ShellMachine + 'a>,
    /// Its arguments are left to the caller.
    pub command: Command,
    /// Whether the program `repro-step` is there.
    pub has_script: bool,
    /// Whether one of the steps that ran before it has failed.
    pub follows_failure: bool,
}

/// The job, as a person's shell needs it.
pub trait ShellMachine {
    fn sandbox(&mut self) -> &mut Sandbox;

    /// Answers a call for a tool or for Docker. It waits for one at most 50 ms, or until a process ends.
    fn serve(&mut self);
}

pub struct JobInShell<'s, 'a> {
    pub steps: &'s mut StepRunner<'a, Worker<'a>>,
    pub effects: Effects,
}

impl ShellMachine for JobInShell<'_, '_> {
    fn sandbox(&mut self) -> &mut Sandbox {
        self.steps.handler.sandbox()
    }

    fn serve(&mut self) {
        // What fails is the caller's to report, and must not end the shell.
        if let Err(fault) = self.steps.with_handler(&mut self.effects, self.steps.limits, Worker::serve_once)
        {
            self.steps
                .log
                .report(repro_core::Event::Warning(&self.steps.log.masker.mask(&fault.to_string())));
        }
        self.report_escapes();
    }
}

impl JobInShell<'_, '_> {
    fn report_escapes(&self) {
        for warning in self.steps.handler.take_escapes() {
            self.steps.log.report(repro_core::Event::Warning(&self.steps.log.masker.mask(&warning)));
        }
    }
}

impl Drop for JobInShell<'_, '_> {
    fn drop(&mut self) {
        self.report_escapes();
    }
}
