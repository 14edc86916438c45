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
    let layer = scratch.join("layer");
    let upper = scratch.join("upper");
    let work = scratch.join("work");
    for folder in [&layer, &upper, &work] {
        fs_err::create_dir(folder).map_err(Error::Folder)?;
    }
    let root = Root::Overlay { layers: vec![layer.into()], upper, work };
    let mut sandbox = Sandbox::start(&Spec {
        root,
        binds: Vec::new(),
        network: Network::None,
        hardware: Default::default(),
        users: crate::Users::Shared,
        role: crate::Role::Build,
        options: Default::default(),
    })?;

    let (mut reader, writer) = io::pipe()?;
    // The layer holds no program. A command with a user and no arguments only tries to become that user.
    let command = Command { directory: "/".into(), user: Some(crate::ROOT), ..Command::default() };
    let process = sandbox.spawn(&command, [reader.as_fd(), writer.as_fd(), writer.as_fd()])?;
    drop(writer);
    let mut output = String::new();
    reader.read_to_string(&mut output)?;
    match sandbox.wait(process, Duration::from_secs(10))? {
        Some(Exit::Code(0)) => Ok(()),
        _ => Err(Error::Setup { stage: Stage::Sudo, cause: output.trim().into() }),
    }
}
