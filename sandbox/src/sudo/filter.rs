//! With one id, changes of identity succeed and do nothing.

use std::path::Path;

use nix::libc;

use crate::runtime;
use crate::seccomp::{self, Selector};
use crate::supervisor::calls::CHOWN;

const CHANGE_IDENTITY: [i64; 8] = [
    libc::SYS_setuid,
    libc::SYS_setgid,
    libc::SYS_setreuid,
    libc::SYS_setregid,
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setgroups,
    libc::SYS_capset,
];

/// The calls that make device nodes, and the position of their mode argument.
const MAKE_NODE: &[(i64, u8)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1),
    (libc::SYS_mknodat, 2),
];

pub fn install() -> std::io::Result<()> {
    let mut faked: Vec<Selector> = CHANGE_IDENTITY.map(Selector::from).into();
    for &(number, mode) in MAKE_NODE {
        faked.extend([libc::S_IFCHR, libc::S_IFBLK].map(|kind| Selector {
            number,
            only: Some((mode, libc::S_IFMT, kind)),
            unless: None,
        }));
    }
    if !Path::new(runtime::SUPERVISED).exists() {
        faked.extend(CHOWN.iter().map(|(number, _)| Selector::from(*number)));
    }
    seccomp::fake(&faked).map_err(|error| std::io::Error::other(format!("seccomp filter: {error}")))
}
