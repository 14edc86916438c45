//! The calls that neither nix nor rustix wraps safely.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::libc;
use rustix::mount::MountAttrFlags;

/// Adds restrictions to a detached mount and to all below it.
pub fn restrict_mount(mount: BorrowedFd, flags: MountAttrFlags) -> io::Result<()> {
    // `struct mount_attr`: flags to set, flags to clear, propagation, user namespace.
    let attributes: [u64; 4] = [flags.bits().into(), 0, 0, 0];
    let how = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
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

/// Brings up the loopback device of a new network namespace.
pub fn raise_loopback() -> io::Result<()> {
    configure(b"lo", libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })
}

/// Gives the loopback a second address, and with it all of that address's class C network.
pub fn add_loopback_address(address: Ipv4Addr) -> io::Result<()> {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    let ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data };
    configure(b"lo:1", libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr })
}

fn configure(device: &[u8], call: libc::c_ulong, ifr_ifru: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    let ifr_name = std::array::from_fn(|index| device.get(index).map_or(0, |byte| *byte as libc::c_char));
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: these calls read one `ifreq`, and of its union only the field that the caller set.
    Ok(Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), call as _, &request) }).map(drop)?)
}

/// Makes each later `connect` of this process and its children wait for [`answer_call`] on the returned listener.
pub fn intercept_connects() -> io::Result<OwnedFd> {
    const AUDIT_ARCH: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
    let line = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    let skip_unless = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    // The last argument of a comparison is the number of lines to skip if the loaded value differs.
    let mut lines = [
        line(load, std::mem::offset_of!(libc::seccomp_data, arch) as u32, 0),
        line(skip_unless, AUDIT_ARCH, 3),
        line(load, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        line(skip_unless, libc::SYS_connect as u32, 1),
        line(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        line(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: lines.len() as u16, filter: lines.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel copies the program, and returns a new descriptor that nothing else owns.
    unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        Ok(OwnedFd::from_raw_fd(Errno::result(listener)? as c_int))
    }
}

/// Handles one intercepted call. `decide` gets the calling thread and the arguments. It returns the call's result,
/// or `None` to let the kernel make the call.
pub fn answer_call(
    listener: BorrowedFd,
    decide: impl FnOnce(u32, [u64; 6]) -> Option<rustix::io::Result<()>>,
) -> io::Result<()> {
    // SAFETY: all zeros are a valid notification, and the call writes exactly one.
    let call = unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        Errno::result(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call))?;
        call
    };
    let (error, flags) = match decide(call.pid, call.data.args) {
        Some(result) => (result.err().map_or(0, |error| -error.raw_os_error()), 0),
        None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: the call reads exactly one response.
    Ok(Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })
        .map(drop)?)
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
        // The program itself and the kernel's vDSO have no absolute name.
        if name.to_bytes().starts_with(b"/") {
            libraries.push(Library { path: OsStr::from_bytes(name.to_bytes()).into(), is_loader });
        }
        0
    }
    let mut libraries: Vec<Library> = Vec::new();
    // SAFETY: `visit` uses the pointer as the vector that it is, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut libraries).cast()) };
    libraries
}
