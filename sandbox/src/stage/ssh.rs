//! Listens on port 22, as a runner's ssh server does. No server runs until someone connects.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::Path;

use crate::gateway::SSH_PORT;
use crate::{Command, ROOT, Role, Spec, runtime};

pub fn listen(spec: &Spec) -> Option<TcpListener> {
    // The server needs a user of its own.
    let is_served = spec.role == Role::Machine && spec.network.has_gateway() && spec.users.ids().is_some();
    if !is_served || !Path::new(runtime::SSH_SERVER).exists() {
        return None;
    }
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, SSH_PORT));
    listener
        .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, SSH_PORT)))
        .ok()
        .filter(|listener| listener.set_nonblocking(true).is_ok())
}

/// Returns the command that serves the next connection, with its standard input, output and error.
pub fn accept(listener: &TcpListener) -> io::Result<(Command, Vec<OwnedFd>)> {
    let (connection, _) = listener.accept()?;
    let command = Command {
        arguments: vec![runtime::SSH_SERVER.into()],
        env: vec![("PATH".into(), "/usr/sbin:/usr/bin".into())],
        directory: "/".into(),
        user: Some(ROOT),
        ..Command::default()
    };
    let nowhere = std::fs::File::create("/dev/null")?;
    Ok((command, vec![connection.try_clone()?.into(), connection.into(), nowhere.into()]))
}
