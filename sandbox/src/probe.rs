//! Tries every kernel feature that a sandbox needs.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use crate::{Command, Error, Exit, Network, Root, Sandbox, Spec, Stage};

/// Starts a sandbox on an empty layer in `scratch`, and becomes root in it.
///
/// An [`Error::Setup`] names the first stage that failed. Those before it worked.
pub fn probe(scratch: &Path) -> Result<(), Error> {
    let [layer, upper, work] = ["layer", "upper", "work"].map(|name| scratch.join(name));
    [&layer, &upper, &work].into_iter().try_for_each(std::fs::create_dir)?;
    let root = Root::Overlay { layers: vec![layer], upper, work };
    let mut sandbox = Sandbox::start(&Spec {
        root,
        binds: Vec::new(),
        network: Network::None,
        hardware: Default::default(),
    })?;

    let (mut reader, writer) = io::pipe()?;
    let command = Command { directory: "/".into(), user: Some(crate::ROOT), ..Command::default() };
    let process = sandbox.spawn(&command, [reader.as_fd(), writer.as_fd(), writer.as_fd()])?;
    drop(writer);
    let mut complaint = String::new();
    reader.read_to_string(&mut complaint)?;
    match sandbox.wait(process, Duration::from_secs(10))? {
        Some(Exit::Code(0)) => Ok(()),
        _ => Err(Error::Setup { stage: Stage::Sudo, cause: complaint.trim().into() }),
    }
}
