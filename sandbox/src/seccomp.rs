//! Seccomp filters. They complete or fake system calls, and guard nothing.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS`, and the flag that wakes the listener on the caller's core.
const SET_LISTENER_FLAGS: libc::c_ulong = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// Selects a system call.
#[derive(Clone, Copy)]
pub struct Selector {
    pub number: i64,
    /// Narrows it to calls whose argument at this position, under this mask, has this value.
    pub only: Option<(u8, u32, u32)>,
}

impl From<i64> for Selector {
    fn from(number: i64) -> Self {
        Self { number, only: None }
    }
}

fn compile(selectors: &[Selector], action: u32) -> Result<BpfProgram, seccompiler::BackendError> {
    let mut rules = std::collections::BTreeMap::<i64, Vec<SeccompRule>>::new();
    for Selector { number, only } in selectors {
        let of_call = rules.entry(*number).or_default();
        if let Some((position, mask, value)) = *only {
            let test = SeccompCmpOp::MaskedEq(mask.into());
            let condition = SeccompCondition::new(position, SeccompCmpArgLen::Dword, test, value.into())?;
            of_call.push(SeccompRule::new(vec![condition])?);
        }
    }
    let arch = std::env::consts::ARCH.try_into()?;
    let mut program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Trap, arch)?.try_into()?;
    for instruction in program.iter_mut().filter(|line| u32::from(line.code) == libc::BPF_RET) {
        instruction.k = match instruction.k {
            // seccompiler has no name for a notification.
            libc::SECCOMP_RET_TRAP => action,
            // It also kills 32-bit programs, which could bypass a filter. They may run.
            _ => libc::SECCOMP_RET_ALLOW,
        };
    }
    Ok(program)
}

fn install(selectors: &[Selector], action: u32, flags: libc::c_ulong) -> io::Result<c_int> {
    let mut lines = compile(selectors, action).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len: lines.len() as u16, filter: lines.as_mut_ptr().cast() };
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: seccompiler's instructions have the kernel's layout, and the kernel copies them.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    Ok(Errno::result(result)? as c_int)
}

/// Makes these calls of this process and its children succeed and do nothing.
pub fn fake(selectors: &[Selector]) -> io::Result<()> {
    // An error number of 0 skips the call and reports success.
    install(selectors, libc::SECCOMP_RET_ERRNO, 0).map(drop)
}

/// Makes these calls of this process and its children wait for [`answer`] on the returned listener.
pub fn intercept(selectors: &[Selector]) -> io::Result<OwnedFd> {
    let listen = |more| {
        install(selectors, libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | more)
    };
    // Since Linux 5.19, a signal need not interrupt a call that is being answered.
    let listener = listen(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| listen(0))?;
    // SAFETY: the call takes its flags by value. Before Linux 6.6 it fails, and answers are only slower.
    unsafe { libc::ioctl(listener, SET_LISTENER_FLAGS as _, SYNC_WAKE_UP) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(listener) })
}

/// An intercepted call.
pub struct Call {
    pub thread: u32,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// The result to give a call, or `None` to let the kernel make it.
pub type Verdict = Option<rustix::io::Result<()>>;

/// Handles one intercepted call.
pub fn answer(listener: BorrowedFd, decide: impl FnOnce(Call) -> Verdict) -> io::Result<()> {
    // SAFETY: all zeros are a valid notification, and the call writes exactly one.
    let call = unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        Errno::result(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call))?;
        call
    };
    let verdict = decide(Call { thread: call.pid, number: call.data.nr.into(), arguments: call.data.args });
    let (error, flags) = match verdict {
        Some(result) => (result.err().map_or(0, |error| -error.raw_os_error()), 0),
        None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: the call reads exactly one response.
    Ok(Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })
        .map(drop)?)
}
