//! Core scheduling, with which the host runs nothing else on a vCPU's sibling hyperthreads.
#![allow(unsafe_code)]

use std::io;

use libc::{PR_SCHED_CORE, PR_SCHED_CORE_CREATE, PR_SCHED_CORE_SHARE_FROM, c_int, c_ulong};
use parking_lot::Mutex;
use rustix::thread::{Pid, gettid};

use crate::config::CoreScheduling;

/// Gives the vCPU threads of one machine their cookies. Only threads with one cookie share a core.
pub struct Cookies {
    mode: CoreScheduling,
    first_thread: Mutex<Option<Pid>>,
}

impl Cookies {
    pub fn new(mode: CoreScheduling) -> Self {
        Self { mode, first_thread: Mutex::default() }
    }

    pub fn tag_this_thread(&self) -> io::Result<()> {
        if self.mode == CoreScheduling::Off {
            return Ok(());
        }
        let mut first_thread = self.first_thread.lock();
        let result = match *first_thread {
            Some(first) if self.mode == CoreScheduling::Vm => {
                sched_core(PR_SCHED_CORE_SHARE_FROM, first.as_raw_pid())
            }
            _ => sched_core(PR_SCHED_CORE_CREATE, 0),
        };
        let is_first = first_thread.is_none();
        first_thread.get_or_insert_with(gettid);
        match result.as_ref().map_err(io::Error::raw_os_error) {
            // A host without hyperthreads has nothing to keep apart.
            Err(Some(libc::ENODEV)) => Ok(()),
            // Cloud Hypervisor's clients ask for this by default, whatever the host can do.
            Err(Some(libc::EINVAL)) => {
                if is_first {
                    tracing::warn!("the host's kernel has no core scheduling (CONFIG_SCHED_CORE)");
                }
                Ok(())
            }
            _ => result,
        }
    }
}

fn sched_core(command: c_int, thread: c_int) -> io::Result<()> {
    let [command, thread, scope] =
        [command, thread, libc::PR_SCHED_CORE_SCOPE_THREAD].map(|value| value as c_ulong);
    // SAFETY: neither command accesses memory.
    match unsafe { libc::prctl(PR_SCHED_CORE, command, thread, scope, 0 as c_ulong) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
