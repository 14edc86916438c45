//! A program of some 200 bytes that takes root's uid and runs its arguments.
//!
//! `sudo` needs a set-user-id file that belongs to the sandbox's root. `repro` itself belongs to the host, and is too
//! large to copy for each sandbox.

#[cfg(target_arch = "x86_64")]
macro_rules! code {
    () => {
        "xor edi, edi
         xor esi, esi
         xor edx, edx
         mov eax, {setresuid}
         syscall
         mov rcx, [rsp]
         lea rsi, [rsp + 16]
         mov rdi, [rsi]
         lea rdx, [rsp + rcx * 8 + 16]
         mov eax, {execve}
         syscall
         mov edi, 1
         mov eax, {exit}
         syscall"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! code {
    () => {
        "mov x0, #0
         mov x1, #0
         mov x2, #0
         mov x8, #{setresuid}
         svc #0
         ldr x3, [sp]
         add x1, sp, #16
         ldr x0, [x1]
         add x2, x1, x3, lsl #3
         mov x8, #{execve}
         svc #0
         mov x0, #1
         mov x8, #{exit}
         svc #0"
    };
}

const SIZE: usize = 256;
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { nix::libc::EM_AARCH64 } else { nix::libc::EM_X86_64 };

std::arch::global_asm!(
    ".pushsection .rodata.repro_elevator, \"a\"",
    ".balign 8",
    ".globl REPRO_ELEVATOR",
    ".hidden REPRO_ELEVATOR",
    "REPRO_ELEVATOR:",
    // The ELF header of a 64-bit, little-endian executable, whose code follows its one program header.
    ".byte 0x7f, 0x45, 0x4c, 0x46, 2, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0",
    ".short 2, {machine}",
    ".long 1",
    ".quad {base} + 64 + 56, 64, 0",
    ".long 0",
    ".short 64, 56, 1, 0, 0, 0",
    // That header maps the whole file, readable and executable.
    ".long 1, 5",
    ".quad 0, {base}, {base}, {size}, {size}, 0x10000",
    // The stack starts with the number of arguments, the arguments, a null, and the variables.
    code!(),
    ".org REPRO_ELEVATOR + {size}",
    ".popsection",
    machine = const MACHINE,
    base = const 0x40_0000,
    size = const SIZE,
    setresuid = const nix::libc::SYS_setresuid,
    execve = const nix::libc::SYS_execve,
    exit = const nix::libc::SYS_exit,
);

// SAFETY: the assembly above defines exactly this many bytes, which never change.
unsafe extern "C" {
    safe static REPRO_ELEVATOR: [u8; SIZE];
}

/// Returns the program's file.
pub fn elevator() -> &'static [u8] {
    &REPRO_ELEVATOR
}
