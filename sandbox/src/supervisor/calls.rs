//! The system calls about files that the host takes part in, and where each has its arguments.

use nix::libc;

/// Gives the positions of the arguments that name a call's file.
#[derive(Clone, Copy)]
pub enum Naming {
    /// The first is a path.
    Path { follows_links: bool },
    /// The first is a descriptor.
    Descriptor,
    /// The first is a folder's descriptor, and the second a path. `AT_*` flags may be at a further position.
    At { flags: Option<usize> },
}

impl Naming {
    /// The position of the first argument after the file's name.
    pub fn rest(self) -> usize {
        if matches!(self, Self::At { .. }) { 2 } else { 1 }
    }
}

pub type Calls = &'static [(i64, Naming)];

pub const CHOWN: Calls = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, Naming::Path { follows_links: true }),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Naming::Path { follows_links: false }),
    (libc::SYS_fchown, Naming::Descriptor),
    (libc::SYS_fchownat, Naming::At { flags: Some(4) }),
];

/// The libc crate lacks these numbers on some architectures.
const FCHMODAT2: i64 = 452;
const RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

pub const CHMOD: Calls = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Naming::Path { follows_links: true }),
    (libc::SYS_fchmod, Naming::Descriptor),
    (libc::SYS_fchmodat, Naming::At { flags: None }),
    (FCHMODAT2, Naming::At { flags: Some(3) }),
];

pub const RENAME: Calls = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, Naming::Path { follows_links: false }),
    (RENAMEAT, Naming::At { flags: None }),
    (libc::SYS_renameat2, Naming::At { flags: None }),
];
