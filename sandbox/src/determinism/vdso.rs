//! Makes a process's vDSO tell another time.
//!
//! Programs read the clock through the vDSO, with no system call, whether they are linked statically or not. As rr does,
//! this replaces its functions in each process's private copy. The new ones ask the kernel, and add an offset.

use std::io;
use std::os::unix::fs::FileExt;

use nix::libc;
use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSymbol};

use super::memory::{self, auxiliary_value, range_of};

/// The new functions pass this as the sixth argument, so that the filter lets their calls through.
pub const PASSWORD: u64 = 0x7270_636b;
const CODE_BYTES: usize = 160;
/// The functions, each with the place of its replacement in the code.
const FUNCTIONS: [(&str, u64); 3] =
    [("__vdso_clock_gettime", 0), ("__vdso_gettimeofday", 48), ("__vdso_time", 96)];
const JUMP: u8 = 0xe9;
const JUMP_BYTES: u64 = 5;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .rodata.repro_clock, \"a\"",
    ".globl REPRO_CLOCK",
    ".hidden REPRO_CLOCK",
    "REPRO_CLOCK:",
    "mov eax, {clock_gettime}
     call 3f
     test eax, eax
     jnz 2f
     cmp edi, 31
     ja 2f
     mov ecx, {wall_clocks}
     bt ecx, edi
     jnc 2f
     mov rcx, [rip + 4f]
     add [rsi], rcx
     2: ret",
    ".org REPRO_CLOCK + 48",
    "mov eax, {gettimeofday}
     call 3f
     test eax, eax
     jnz 2f
     test rdi, rdi
     jz 2f
     mov rcx, [rip + 4f]
     add [rdi], rcx
     2: ret",
    ".org REPRO_CLOCK + 96",
    "mov eax, {time}
     call 3f
     add rax, [rip + 4f]
     test rdi, rdi
     jz 2f
     mov [rdi], rax
     2: ret",
    "3: mov r9d, {password}
     syscall
     xor r9d, r9d
     ret",
    // The last word is the offset in seconds.
    ".org REPRO_CLOCK + {size} - 8",
    "4: .quad 0",
    ".popsection",
    clock_gettime = const libc::SYS_clock_gettime,
    gettimeofday = const libc::SYS_gettimeofday,
    time = const libc::SYS_time,
    wall_clocks = const 1 << libc::CLOCK_REALTIME
        | 1 << libc::CLOCK_REALTIME_COARSE
        | 1 << libc::CLOCK_REALTIME_ALARM
        | 1 << libc::CLOCK_TAI,
    password = const PASSWORD,
    size = const CODE_BYTES,
);

#[cfg(target_arch = "x86_64")]
fn code() -> io::Result<[u8; CODE_BYTES]> {
    // SAFETY: the assembly above defines exactly this many bytes, which never change.
    unsafe extern "C" {
        safe static REPRO_CLOCK: [u8; CODE_BYTES];
    }
    Ok(REPRO_CLOCK)
}

#[cfg(not(target_arch = "x86_64"))]
fn code() -> io::Result<[u8; CODE_BYTES]> {
    Err(io::Error::other("the clock can be set only on x86-64"))
}

/// What to write into a vDSO. Every 64-bit process of a machine has the same one, so this is worked out from ours.
#[derive(Debug)]
pub struct Patch {
    code: [u8; CODE_BYTES],
    /// Where the code goes. The last bytes of the vDSO are padding, or else headers that only debuggers read.
    place: u64,
    /// Pairs the place of each function with that of its replacement.
    jumps: Vec<(u64, u64)>,
}

impl Patch {
    pub fn new() -> io::Result<Self> {
        let code = code()?;
        let maps = fs_err::read_to_string("/proc/self/maps")?;
        let range = maps.lines().find(|line| line.ends_with("[vdso]")).and_then(range_of);
        let range = range.ok_or_else(|| io::Error::other("the kernel has no vDSO"))?;
        let place = range.end - range.start - CODE_BYTES as u64;
        // A static program has no loader to ask for symbols. The vDSO is linked at address 0, so they are offsets.
        let memory = memory::open(std::process::id())?;
        let mut image = vec![0; (range.end - range.start) as usize];
        memory.read_exact_at(&mut image, range.start)?;
        let vdso = ElfFile64::<NativeEndian>::parse(image.as_slice())
            .map_err(|cause| io::Error::other(format!("the vDSO cannot be read: {cause}")))?;
        let jump = |&(name, replacement): &(&str, u64)| {
            let symbol = vdso.dynamic_symbols().find(|symbol| symbol.name() == Ok(name));
            let offset = symbol.map(|symbol| symbol.address()).filter(|offset| *offset < place);
            let offset = offset.ok_or_else(|| io::Error::other(format!("the vDSO lacks {name}")))?;
            Ok((offset, place + replacement))
        };
        let jumps = FUNCTIONS.iter().map(jump).collect::<io::Result<_>>()?;
        // A kernel may forbid writes to read-only memory. Writing a byte back as it is finds that out.
        let mut byte = [0];
        memory.read_exact_at(&mut byte, range.end - 1)?;
        let forbidden = |cause| io::Error::other(format!("the kernel forbids changes to the vDSO: {cause}"));
        memory.write_all_at(&byte, range.end - 1).map_err(forbidden)?;
        Ok(Self { code, place, jumps })
    }

    /// Changes the vDSO of a process that has just started its program. Its children inherit the change.
    pub fn apply(&self, thread: u32, offset_seconds: i64) -> io::Result<()> {
        let start = auxiliary_value(thread, libc::AT_SYSINFO_EHDR)?.ok_or(io::ErrorKind::NotFound)?;
        let memory = memory::open(thread)?;
        let mut code = self.code;
        code[CODE_BYTES - 8..].copy_from_slice(&offset_seconds.to_ne_bytes());
        memory.write_all_at(&code, start + self.place)?;
        for (from, to) in &self.jumps {
            let distance = to.wrapping_sub(from + JUMP_BYTES) as u32;
            memory.write_all_at(&[&[JUMP], &distance.to_le_bytes()[..]].concat(), start + from)?;
        }
        Ok(())
    }
}
