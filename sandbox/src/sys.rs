//! The calls that neither nix nor rustix wraps safely.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use repro_model::Usage;
use rustix::mount::MountAttrFlags;

/// Adds restrictions to a detached mount and to all below it.
pub fn restrict_mount(mount: BorrowedFd, flags: MountAttrFlags) -> io::Result<()> {
    change_mount(mount, flags, MountAttrFlags::empty(), libc::AT_RECURSIVE)
}

/// Makes one mount read-only or writable, and leaves those below it alone.
pub fn set_read_only(mount: BorrowedFd, is_read_only: bool) -> io::Result<()> {
    let flag = MountAttrFlags::MOUNT_ATTR_RDONLY;
    let none = MountAttrFlags::empty();
    if is_read_only { change_mount(mount, flag, none, 0) } else { change_mount(mount, none, flag, 0) }
}

fn change_mount(mount: BorrowedFd, set: MountAttrFlags, clear: MountAttrFlags, how: c_int) -> io::Result<()> {
    // `struct mount_attr`: flags to set, flags to clear, propagation, user namespace.
    // What is later mounted below a detached copy must not show in the original.
    let propagation = if how == libc::AT_RECURSIVE { libc::MS_PRIVATE } else { 0 };
    let attributes: [u64; 4] = [set.bits().into(), clear.bits().into(), propagation, 0];
    let how = libc::AT_EMPTY_PATH | how;
    // SAFETY: the kernel reads the given number of bytes from `attributes`, and the path is a C string.
    let result = unsafe {
        let fd = mount.as_raw_fd();
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            how,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Returns how many of the bytes that were written to a Unix socket its peer has yet to read.
pub fn unread_bytes(socket: BorrowedFd) -> io::Result<usize> {
    let mut count: c_int = 0;
    // SAFETY: the call writes one `int`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) })?;
    Ok(count as usize)
}

/// Reaps a child that has ended, if there is one. Its usage covers the descendants that it has waited for.
pub fn reap_child() -> Option<(i32, ExitStatus, Usage)> {
    let mut status = 0;
    // SAFETY: the struct holds only numbers.
    let mut used: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes one `int` and one `rusage`.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) };
    let microseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let usage = Usage {
        processor_ms: (microseconds(used.ru_utime) + microseconds(used.ru_stime)) / 1000,
        peak_memory_bytes: used.ru_maxrss as u64 * 1024,
    };
    (pid > 0).then(|| (pid, ExitStatus::from_raw(status), usage))
}

/// Lets go of what this process inherited from the host's user: open files, ignored signals and
/// the session keyring. Call it before anything is opened.
pub fn drop_inheritance() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })?;
    // The standard library ignores SIGPIPE, and restores it for each child.
    for signal in (1..libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default action runs no code of ours. Signals that cannot be set just fail.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: a null name asks for a new, anonymous keyring. Where that fails, keyrings are out of use.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
    Ok(())
}

pub struct Library {
    pub path: PathBuf,
    pub is_loader: bool,
}

/// Lists the shared libraries of this process, under the names by which the loader found them.
pub fn loaded_libraries() -> Vec<Library> {
    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _size: usize,
        libraries: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, whose name is a C string.
        let name = unsafe { CStr::from_ptr((*object).dlpi_name) };
        // SAFETY: the entry is valid, and `getauxval` only reads.
        let is_loader = unsafe { (*object).dlpi_addr == libc::getauxval(libc::AT_BASE) };
        // SAFETY: the loader passes our own pointer back.
        let libraries = unsafe { &mut *libraries.cast::<Vec<Library>>() };
        // The program itself and the kernel's vDSO have no absolute name, except that musl gives the program this one.
        if name.to_bytes().starts_with(b"/") && name != c"/proc/self/exe" {
            libraries.push(Library { path: OsStr::from_bytes(name.to_bytes()).into(), is_loader });
        }
        0
    }
    let mut libraries: Vec<Library> = Vec::new();
    // SAFETY: `visit` uses the pointer as the vector that it is, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut libraries).cast()) };
    libraries
}
