//! A seccomp filter under which changes of owner and identity succeed and do nothing.

use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const FAKED_CALLS: &[i64] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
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

pub fn install() -> Result<(), seccompiler::Error> {
    let mut rules: Vec<_> = FAKED_CALLS.iter().map(|call| (*call, Vec::new())).collect();
    for (call, mode) in MAKE_NODE {
        let is = |kind: u32| {
            let of_kind = SeccompCmpOp::MaskedEq(libc::S_IFMT.into());
            SeccompRule::new(vec![SeccompCondition::new(
                *mode,
                SeccompCmpArgLen::Dword,
                of_kind,
                kind.into(),
            )?])
        };
        rules.push((*call, vec![is(libc::S_IFCHR)?, is(libc::S_IFBLK)?]));
    }
    let rules = rules.into_iter().collect();
    let arch = std::env::consts::ARCH.try_into()?;
    // An error number of 0 skips the call and reports success.
    let mut program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(0), arch)?.try_into()?;
    // seccompiler kills 32-bit programs, which could bypass a filter. This filter is no guard, so let them run.
    for instruction in
        program.iter_mut().filter(|instruction| instruction.k == libc::SECCOMP_RET_KILL_PROCESS)
    {
        instruction.k = libc::SECCOMP_RET_ALLOW;
    }
    seccompiler::apply_filter(&program)
}
