//! Kicks a vCPU out of `KVM_RUN` without a signal handler, which would affect the whole process.
//!
//! The thread blocks every signal, and KVM unblocks SIGURG while the guest runs. The signal
//! interrupts `KVM_RUN`, and is blocked again before it could be delivered. It stays pending, so a
//! kick that comes just before `KVM_RUN` isn't lost.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_ioctls::VcpuFd;

use crate::error::IoctlContext;

/// Ignored by default, so it is harmless to a thread that has yet to block it.
const KICK: libc::c_int = libc::SIGURG;
const KVM_SET_SIGNAL_MASK: libc::Ioctl = libc::_IOW::<u32>(kvm_bindings::KVMIO, 0x8b);

#[repr(C)]
struct KvmSignalMask {
    len: u32,
    blocked: [u8; 8],
}

/// Makes the calling thread kickable while it runs `vcpu`.
pub fn set_signal_mask(vcpu: &VcpuFd) -> io::Result<()> {
    let mask = KvmSignalMask { len: 8, blocked: (!(1u64 << (KICK - 1))).to_ne_bytes() };
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes the set, and the ioctl reads `len` bytes after the length.
    let result = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
        libc::ioctl(vcpu.as_raw_fd(), KVM_SET_SIGNAL_MASK, &mask)
    };
    if result < 0 { Err(io::Error::last_os_error()).ioctl("KVM_SET_SIGNAL_MASK") } else { Ok(()) }
}

/// Makes the thread's `KVM_RUN` return, now or as soon as it is called.
pub fn kick(thread: &JoinHandle<()>) {
    // SAFETY: a thread's id is valid until it is joined, which would take the handle.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK) };
}

/// Consumes a pending kick, which would otherwise interrupt every later `KVM_RUN`.
pub fn clear_pending() {
    let mut set = MaybeUninit::uninit();
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `sigemptyset` initializes the set, and the signal's details may be null.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), KICK);
        libc::sigtimedwait(set.as_ptr(), std::ptr::null_mut(), &at_once);
    }
}

/// Kicks the thread that started it, each time that the thread has used an interval of CPU time.
pub struct CpuTimeTimer(libc::timer_t);

impl CpuTimeTimer {
    pub fn start(interval: Duration) -> io::Result<Self> {
        // SAFETY: zero is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = KICK;
        event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_nonzero().get();
        let mut timer = std::ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        if unsafe { libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        let tv_sec = interval.as_secs() as _;
        let tv_nsec = interval.subsec_nanos().into();
        let period = libc::timespec { tv_sec, tv_nsec };
        let setting = libc::itimerspec { it_interval: period, it_value: period };
        // SAFETY: the timer exists and the setting is valid, so this can't fail.
        unsafe { libc::timer_settime(timer, 0, &setting, std::ptr::null_mut()) };
        Ok(Self(timer))
    }
}

impl Drop for CpuTimeTimer {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is deleted only here.
        unsafe { libc::timer_delete(self.0) };
    }
}
