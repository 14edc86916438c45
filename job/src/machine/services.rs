//! Stops and starts the machine's system services, around a restart of its sandbox.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use repro_core::{Limits, StepError, StepResult};
use repro_model::ImageConfig;
use repro_sandbox::{Command, Exit, SUDO};

use super::Machine;

const TICK: Duration = Duration::from_millis(50);
const MAX_COMPLAINT_BYTES: u64 = 4 << 10;

impl Machine<'_> {
    /// Names the services that are running, in the order in which they started.
    pub fn services(&self) -> Vec<String> {
        repro_services::running(self.files())
    }

    /// Runs `systemctl` with this verb for these units.
    pub fn control_services(&mut self, verb: &str, units: &[String], limits: Limits) -> StepResult {
        if units.is_empty() {
            return Ok(());
        }
        let command = Command {
            arguments: [SUDO, "systemctl", verb, "--"]
                .map(String::from)
                .into_iter()
                .chain(units.to_vec())
                .collect(),
            env: vec![("PATH".into(), ImageConfig::PATH.into())],
            directory: "/".into(),
            ..Command::default()
        };
        let (nothing, _) = io::pipe()?;
        let (output, writer) = io::pipe()?;
        let stdio = [nothing.as_fd(), writer.as_fd(), writer.as_fd()];
        let process = self.sandbox.spawn(&command, stdio).map_err(repro_core::Error::from)?;
        drop(writer);
        loop {
            match self.sandbox.wait(process, TICK).map_err(repro_core::Error::from)? {
                Some(Exit::Code(0)) => return Ok(()),
                Some(_) => break,
                None if limits.stop().is_some() => return Err(StepError::Stopped(limits.stop())),
                None => self.serve_tools(),
            }
        }
        let mut complaint = Vec::new();
        output.take(MAX_COMPLAINT_BYTES).read_to_end(&mut complaint)?;
        Err(StepError::failed(format!(
            "`systemctl {verb}` failed: {}",
            String::from_utf8_lossy(&complaint).trim()
        )))
    }
}
