//! Makes a write beyond `ulimit -f` fail with EFBIG, instead of killing the process with SIGXFSZ.
//!
//! Linux both fails the call and sends the signal to the thread that wrote. So that thread only has
//! to block the signal, and the process's signal handlers stay untouched.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

fn signal_set() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGXFSZ);
        set.assume_init()
    }
}

/// Blocks the signal on the calling thread, and returns whether it was blocked before.
pub(crate) fn block() -> bool {
    let mut before = signal_set();
    // SAFETY: both sets are initialized.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set(), &mut before);
        libc::sigismember(&before, libc::SIGXFSZ) == 1
    }
}

/// Runs `task` with SIGXFSZ blocked, and then restores the signal mask. This is for threads that
/// belong to the library's caller.
pub fn blocked_during<T>(task: impl FnOnce() -> T) -> T {
    struct Unblock;

    impl Drop for Unblock {
        fn drop(&mut self) {
            let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the set is initialized, and the other pointers may be null.
            unsafe {
                // Consume a SIGXFSZ that the task may have left pending.
                libc::sigtimedwait(&signal_set(), ptr::null_mut(), &no_wait);
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &signal_set(), ptr::null_mut());
            }
        }
    }

    let _unblock = if block() { None } else { Some(Unblock) };
    task()
}
