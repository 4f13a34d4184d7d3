//! Confines threads to the system calls (seccomp) and the paths (Landlock) that their work needs.
//!
//! A new thread inherits its parent's restrictions, and can only add to them. So a thread that starts
//! threads of several [`Role`]s needs the system calls of all those roles.

mod paths;
mod role;
mod seccomp;
pub mod syscalls;

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

pub use paths::{Access, Rule, has_landlock};
use ringlet_sys::{resource_exhaustion, threads};
pub use role::Role;
pub use seccomp::only_log_system_calls;

static IS_PROCESS_CONFINED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread's filter allows no more than [`Role::ALL_GROUPS`].
    static IS_CONFINED: Cell<bool> = const { Cell::new(false) };
}

/// Whether [`spawn`] confines the threads that the calling thread starts.
pub fn is_on() -> bool {
    IS_ON.get() || IS_CONFINED.get() || IS_PROCESS_CONFINED.load(Relaxed)
}

/// Turns the sandbox on or off for the threads that `task` starts, and for their descendants.
pub fn for_threads_of<T>(is_on: bool, task: impl FnOnce() -> T) -> T {
    let was_on = IS_ON.replace(is_on);
    let outcome = task();
    IS_ON.set(was_on);
    outcome
}

/// [Starts](threads::spawn) a thread, and confines it to `role` if the sandbox [is on](is_on).
pub fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    role: Role,
    task: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    if !is_on() {
        return threads::spawn(name, task);
    }
    // The widest filter would add nothing to the inherited one, and takes time to install.
    if IS_CONFINED.get() && role.is_widest() {
        return threads::spawn(name, || {
            IS_CONFINED.set(true);
            task()
        });
    }
    let (sender, confinement) = mpsc::channel();
    let thread = threads::spawn(name, move || match confine_thread(&role) {
        Ok(_rule_fds) => {
            let _ = sender.send(Ok(()));
            task()
        }
        Err(error) => {
            let _ = sender.send(Err(error));
            threads::exit()
        }
    })?;
    confinement.recv().map_err(io::Error::other)?.map_err(explain)?;
    Ok(thread)
}

/// Confines the calling thread to `role` for good, and turns the sandbox on for the whole process.
pub fn confine_process(role: &Role) -> io::Result<()> {
    let rule_fds = confine_thread(role).map_err(explain)?;
    std::mem::forget(rule_fds);
    IS_PROCESS_CONFINED.store(true, Relaxed);
    Ok(())
}

/// Returns the fds that must stay open for as long as the role's path rules are needed.
fn confine_thread(role: &Role) -> io::Result<Vec<Arc<OwnedFd>>> {
    let rule_fds = match &role.paths {
        Some(rules) => paths::restrict(rules)?,
        None => Vec::new(),
    };
    seccomp::restrict(role.groups)?;
    IS_CONFINED.set(role.is_within_widest());
    Ok(rule_fds)
}

fn explain(error: io::Error) -> io::Error {
    let advice = format!(
        "the sandbox doesn't work here ({error}); --no-sandbox turns it off, as does \
         sandbox(false) in the library"
    );
    resource_exhaustion(&error).unwrap_or_else(|| io::Error::other(advice))
}
