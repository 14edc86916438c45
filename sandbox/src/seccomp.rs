//! Seccomp filters. They complete or fake system calls, and guard nothing.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS`, and the flag that wakes the listener on the caller's core.
const SET_LISTENER_FLAGS: libc::c_ulong = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// Stands for the call by which a 32-bit x86 program sets up its thread-local storage. No other call of such a
/// program is ever selected.
pub const START_OF_32_BITS: i64 = -2;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
const SET_THREAD_AREA_I386: u32 = 243;

/// Selects a system call.
#[derive(Clone, Copy)]
pub struct Selector {
    pub number: i64,
    /// Narrows it to calls whose argument at this position, under this mask, has this value.
    pub only: Option<(u8, u32, u32)>,
    /// Leaves out the calls whose argument at this position has this value.
    pub unless: Option<(u8, u64)>,
}

impl From<i64> for Selector {
    fn from(number: i64) -> Self {
        Self { number, only: None, unless: None }
    }
}

fn compile(selectors: &[Selector], action: u32) -> Result<BpfProgram, seccompiler::BackendError> {
    let mut rules = std::collections::BTreeMap::<i64, Vec<SeccompRule>>::new();
    for Selector { number, only, unless } in selectors.iter().filter(|selector| selector.number >= 0) {
        let of_call = rules.entry(*number).or_default();
        let mut conditions = Vec::new();
        if let Some((position, mask, value)) = *only {
            let test = SeccompCmpOp::MaskedEq(mask.into());
            conditions.push(SeccompCondition::new(position, SeccompCmpArgLen::Dword, test, value.into())?);
        }
        if let Some((position, value)) = *unless {
            conditions.push(SeccompCondition::new(
                position,
                SeccompCmpArgLen::Qword,
                SeccompCmpOp::Ne,
                value,
            )?);
        }
        if !conditions.is_empty() {
            of_call.push(SeccompRule::new(conditions)?);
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
    if selectors.iter().any(|selector| selector.number == START_OF_32_BITS) {
        let line = |code: u32, skip, k| sock_filter { code: code as u16, jt: 0, jf: skip, k };
        let load = |offset: usize| line(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset as u32);
        let skip_unless = |value, count| line(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, count, value);
        let first = [
            load(offset_of!(libc::seccomp_data, arch)),
            skip_unless(AUDIT_ARCH_I386, 3),
            load(offset_of!(libc::seccomp_data, nr)),
            skip_unless(SET_THREAD_AREA_I386, 1),
            line(libc::BPF_RET, 0, action),
        ];
        program.splice(..0, first);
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

/// Makes these calls of this process and its children fail.
pub fn refuse(selectors: &[Selector], error: rustix::io::Errno) -> io::Result<()> {
    install(selectors, libc::SECCOMP_RET_ERRNO | error.raw_os_error().cast_unsigned(), 0).map(drop)
}

/// Makes these calls of this process and its children wait for [`respond`] on the returned listener.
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
#[derive(Clone, Copy)]
pub struct Call {
    id: u64,
    pub thread: u32,
    pub number: i64,
    pub arguments: [u64; 6],
    /// The address at which the thread goes on.
    pub next_instruction: u64,
}

/// The result to give a call, or `None` to let the kernel make it.
pub type Answer = Option<rustix::io::Result<i64>>;
/// The same, for a call that returns 0 if it succeeds.
pub type Verdict = Option<rustix::io::Result<()>>;

/// Takes the next intercepted call. There is none if its thread has been interrupted meanwhile.
pub fn receive(listener: BorrowedFd) -> Option<Call> {
    // SAFETY: all zeros are a valid notification, and the call writes exactly one.
    let call = unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        Errno::result(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)).ok()?;
        call
    };
    Some(Call {
        id: call.id,
        thread: call.pid,
        number: if call.data.arch == AUDIT_ARCH_I386 { START_OF_32_BITS } else { call.data.nr.into() },
        arguments: call.data.args,
        next_instruction: call.data.instruction_pointer,
    })
}

/// Lets a call go on. This can fail only if its thread no longer waits for a result.
pub fn respond(listener: BorrowedFd, call: &Call, answer: Answer) {
    let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
    match answer {
        Some(Ok(value)) => response.val = value,
        Some(Err(error)) => response.error = -error.raw_os_error(),
        None => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
    }
    // SAFETY: the call reads exactly one response.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}
