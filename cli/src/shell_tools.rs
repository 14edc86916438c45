//! Gives a person's shell an editor, a pager, a debugger and a language server, each installed on its first use.
//!
//! Steps never get them, and the lock does not hear of them.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;

use repro_core::TEMP;
use repro_job::Shell;

/// Each command, with its package.
const TOOLS: [(&str, &str); 7] = [
    ("clangd", "clangd"),
    ("editor", "nano"),
    ("gdb", "gdb"),
    ("less", "less"),
    ("nano", "nano"),
    ("vi", "vim"),
    ("vim", "vim"),
];

/// A script that is not on a terminal sees the cell as steps do, unless its very command is one of the tools.
pub fn offer(shell: &mut Shell, is_interactive: bool) -> io::Result<()> {
    let command = &mut shell.command;
    let is_called =
        TOOLS.iter().any(|(name, _)| command.arguments.first().is_some_and(|first| first == name));
    let files = shell.machine.sandbox().files();
    if !(is_interactive || is_called) || files.metadata("/usr/bin/apt-get".as_ref()).is_err() {
        return Ok(());
    }
    let folder = format!("{TEMP}/_shell");
    for (name, package) in TOOLS {
        let path = format!("{folder}/{name}");
        files.write(
            path.as_ref(),
            include_str!("files/first-use.sh").replace("@PACKAGE@", package).as_bytes(),
        )?;
        files.open(path.as_ref())?.set_permissions(Permissions::from_mode(0o755))?;
    }
    let paths = command.env.iter_mut().filter(|(name, _)| name == "PATH");
    paths.for_each(|(_, path)| *path += &format!(":{folder}"));
    Ok(())
}
