//! Makes system calls on a thread of a child process, as a bug in that thread might.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{io, mem, ptr};

use libc::{c_long, c_uint, user_regs_struct};

const SYSCALL_LEN: u64 = 2;
/// Well below the stack's red zone.
const SPARE_STACK: u64 = 4096;

/// A thread that ptrace has stopped. It resumes when this is dropped.
pub struct Intruder {
    thread: i32,
    saved: user_regs_struct,
}

fn trace(request: c_uint, thread: i32, registers: Option<&mut user_regs_struct>) {
    let data = registers.map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: these requests take no address, and either no data or a whole set of registers.
    let outcome = unsafe { libc::ptrace(request, thread, 0, data) };
    assert_eq!(outcome, 0, "{}", io::Error::last_os_error());
}

/// Makes a `request` that ends in a stop, and returns the registers there.
fn advance(request: c_uint, thread: i32) -> user_regs_struct {
    trace(request, thread, None);
    // SAFETY: the status may be null, and registers are plain numbers.
    let (stopped, mut registers) =
        unsafe { (libc::waitpid(thread, ptr::null_mut(), libc::__WALL), mem::zeroed()) };
    assert_eq!(stopped, thread);
    trace(libc::PTRACE_GETREGS, thread, Some(&mut registers));
    registers
}

impl Intruder {
    /// Stops `thread` inside a system call, so that [`call`](Self::call) can reuse its `syscall`
    /// instruction.
    pub fn stop(thread: i32) -> Self {
        trace(libc::PTRACE_SEIZE, thread, None);
        loop {
            let saved = advance(libc::PTRACE_INTERRUPT, thread);
            if saved.orig_rax as i64 >= 0 {
                return Self { thread, saved };
            }
            trace(libc::PTRACE_CONT, thread, None);
            std::thread::yield_now();
        }
    }

    /// Copies a path into the thread's memory, and returns its address there.
    pub fn place(&self, path: &Path) -> i64 {
        let memory =
            File::options().write(true).open(format!("/proc/{}/mem", self.thread)).unwrap();
        let path = CString::new(path.as_os_str().as_bytes()).unwrap();
        let address = self.saved.rsp - SPARE_STACK;
        memory.write_all_at(path.as_bytes_with_nul(), address).unwrap();
        address as i64
    }

    /// Returns the result, which is negative for an error.
    pub fn call(&self, number: c_long, arguments: [i64; 3]) -> i64 {
        let [rdi, rsi, rdx] = arguments.map(|argument| argument as u64);
        let rip = self.saved.rip - SYSCALL_LEN;
        let mut registers =
            user_regs_struct { rax: number as u64, orig_rax: !0, rdi, rsi, rdx, rip, ..self.saved };
        trace(libc::PTRACE_SETREGS, self.thread, Some(&mut registers));
        let after = advance(libc::PTRACE_SINGLESTEP, self.thread);
        assert_eq!(after.rip, self.saved.rip);
        after.rax as i64
    }
}

impl Drop for Intruder {
    fn drop(&mut self) {
        trace(libc::PTRACE_SETREGS, self.thread, Some(&mut self.saved));
        trace(libc::PTRACE_DETACH, self.thread, None);
    }
}
