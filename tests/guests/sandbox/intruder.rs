//! Makes system calls on a thread of a child process, as a bug in that thread might.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{io, mem, ptr};

use libc::{c_long, c_uint, user_regs_struct};

/// Well below the stack's red zone.
const SPARE_STACK: u64 = 4096;

/// A thread that ptrace has stopped. It resumes when this is dropped.
pub struct Intruder {
    thread: i32,
    saved: user_regs_struct,
    syscall: u64,
}

fn trace(request: c_uint, thread: i32, registers: Option<&mut user_regs_struct>) {
    let mut vector = registers.map(|registers| libc::iovec {
        iov_base: ptr::from_mut(registers).cast(),
        iov_len: size_of::<user_regs_struct>(),
    });
    let set = if vector.is_some() { libc::NT_PRSTATUS as usize } else { 0 };
    let data = vector.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: these requests take either nothing, or a whole set of registers.
    let outcome = unsafe { libc::ptrace(request, thread, set, data) };
    assert_eq!(outcome, 0, "{}", io::Error::last_os_error());
}

#[cfg(target_arch = "x86_64")]
mod abi {
    use libc::user_regs_struct;

    pub const SYSCALL: &[u8] = &[0x0f, 0x05];

    pub fn stack(registers: &user_regs_struct) -> u64 {
        registers.rsp
    }

    pub fn call(
        saved: user_regs_struct,
        rip: u64,
        rax: u64,
        [rdi, rsi, rdx]: [u64; 3],
    ) -> user_regs_struct {
        user_regs_struct { rax, orig_rax: !0, rdi, rsi, rdx, rip, ..saved }
    }

    /// The next instruction's address, and the result.
    pub fn outcome(registers: &user_regs_struct) -> (u64, u64) {
        (registers.rip, registers.rax)
    }
}

#[cfg(target_arch = "aarch64")]
mod abi {
    use libc::user_regs_struct;

    pub const SYSCALL: &[u8] = &0xd400_0001_u32.to_le_bytes();

    pub fn stack(registers: &user_regs_struct) -> u64 {
        registers.sp
    }

    pub fn call(
        saved: user_regs_struct,
        pc: u64,
        number: u64,
        arguments: [u64; 3],
    ) -> user_regs_struct {
        let mut regs = saved.regs;
        regs[..3].copy_from_slice(&arguments);
        regs[8] = number;
        user_regs_struct { regs, pc, ..saved }
    }

    /// The next instruction's address, and the result.
    pub fn outcome(registers: &user_regs_struct) -> (u64, u64) {
        (registers.pc, registers.regs[0])
    }
}

/// The address of a system call instruction in the thread's vDSO.
fn find_syscall(thread: i32) -> u64 {
    let maps = std::fs::read_to_string(format!("/proc/{thread}/maps")).unwrap();
    let line = maps.lines().find(|line| line.ends_with("[vdso]")).unwrap();
    let mut ends = line.split(['-', ' ']).map(|word| u64::from_str_radix(word, 16).unwrap());
    let (start, end) = (ends.next().unwrap(), ends.next().unwrap());
    let mut code = vec![0; (end - start) as usize];
    File::open(format!("/proc/{thread}/mem")).unwrap().read_exact_at(&mut code, start).unwrap();
    start + code.windows(abi::SYSCALL.len()).position(|bytes| bytes == abi::SYSCALL).unwrap() as u64
}

/// Makes a `request` that ends in a stop, and returns the registers there.
fn advance(request: c_uint, thread: i32) -> user_regs_struct {
    trace(request, thread, None);
    // SAFETY: the status may be null, and registers are plain numbers.
    let (stopped, mut registers) =
        unsafe { (libc::waitpid(thread, ptr::null_mut(), libc::__WALL), mem::zeroed()) };
    assert_eq!(stopped, thread);
    trace(libc::PTRACE_GETREGSET, thread, Some(&mut registers));
    registers
}

impl Intruder {
    pub fn stop(thread: i32) -> Self {
        trace(libc::PTRACE_SEIZE, thread, None);
        Self {
            thread,
            saved: advance(libc::PTRACE_INTERRUPT, thread),
            syscall: find_syscall(thread),
        }
    }

    /// Copies a path into the thread's memory, and returns its address there.
    pub fn place(&self, path: &Path) -> i64 {
        let memory =
            File::options().write(true).open(format!("/proc/{}/mem", self.thread)).unwrap();
        let path = CString::new(path.as_os_str().as_bytes()).unwrap();
        let address = abi::stack(&self.saved) - SPARE_STACK;
        memory.write_all_at(path.as_bytes_with_nul(), address).unwrap();
        address as i64
    }

    /// Returns the result, which is negative for an error.
    pub fn call(&self, number: c_long, arguments: [i64; 3]) -> i64 {
        let arguments = arguments.map(|argument| argument as u64);
        let mut registers = abi::call(self.saved, self.syscall, number as u64, arguments);
        trace(libc::PTRACE_SETREGSET, self.thread, Some(&mut registers));
        let (next, result) = abi::outcome(&advance(libc::PTRACE_SINGLESTEP, self.thread));
        assert_eq!(next, self.syscall + abi::SYSCALL.len() as u64);
        result as i64
    }
}

impl Drop for Intruder {
    fn drop(&mut self) {
        trace(libc::PTRACE_SETREGSET, self.thread, Some(&mut self.saved));
        trace(libc::PTRACE_DETACH, self.thread, None);
    }
}
