//! Confines threads to the system calls and the paths that their work takes.
//!
//! A filter passes to every thread that its own thread starts, and can only narrow. So whoever
//! starts threads of several roles needs the calls of them all, as [`Role::Control`] has.

mod calls;
mod filter;
mod paths;

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::JoinHandle;

pub use calls::Role;
pub use paths::{Access, Rule, has_landlock};

use crate::threads;

static IS_ON_EVERYWHERE: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static IS_CONFINED: Cell<bool> = const { Cell::new(false) };
}

/// Whether the threads that this one [`spawn`]s are confined.
pub fn is_on() -> bool {
    IS_ON.get() || IS_CONFINED.get() || IS_ON_EVERYWHERE.load(Relaxed)
}

/// Turns the sandbox on or off for the threads that `task` starts, and for those that they start.
pub fn for_threads_of<T>(is_on: bool, task: impl FnOnce() -> T) -> T {
    let before = IS_ON.replace(is_on);
    let outcome = task();
    IS_ON.set(before);
    outcome
}

/// [Starts](threads::spawn) a thread that is confined to its `role`, if the sandbox [is on](is_on).
pub fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    role: Role,
    task: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A confined thread passes its filter on, and none is wider than that of this role.
    if matches!(role, Role::Control) && IS_CONFINED.get() {
        return threads::spawn(name, || {
            IS_CONFINED.set(true);
            task()
        });
    } else if !is_on() {
        return threads::spawn(name, task);
    }
    let (confined, outcome) = mpsc::channel();
    let thread = threads::spawn(name, move || {
        IS_CONFINED.set(true);
        let held = role.paths().map(paths::restrict).transpose();
        match held.and_then(|held| filter::restrict(role.calls()).map(|()| held)) {
            Ok(_held) => {
                let _ = confined.send(Ok(()));
                task()
            }
            Err(error) => {
                let _ = confined.send(Err(error));
                threads::exit()
            }
        }
    })?;
    outcome.recv().map_err(io::Error::other)?.map(|()| thread).map_err(explain)
}

/// Confines the calling thread for good, with all that it starts: to [`Role::Control`], and to the
/// `rules` if there are any.
pub fn confine_process(rules: Option<&[Rule]>) -> io::Result<()> {
    // This reads the host's cgroups.
    std::sync::LazyLock::force(&crate::DEFAULT_POLL);
    std::mem::forget(rules.map(paths::restrict).transpose().map_err(explain)?);
    filter::restrict(Role::Control.calls()).map_err(explain)?;
    IS_CONFINED.set(true);
    IS_ON_EVERYWHERE.store(true, Relaxed);
    Ok(())
}

fn explain(error: io::Error) -> io::Error {
    let advice = format!(
        "the sandbox doesn't work here ({error}); --no-sandbox turns it off, as does \
         sandbox(false) in the library"
    );
    crate::shortage(&error).unwrap_or_else(|| io::Error::other(advice))
}
