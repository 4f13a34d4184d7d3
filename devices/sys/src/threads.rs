//! Starts threads that report their panics, and that block SIGXFSZ. Counts threads.
//!
//! If a thread died silently, its requests would never complete and the guest would hang. So each
//! VM has a [`PanicHandler`], which every thread inherits from the thread that starts it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, io};

use crate::sigxfsz;

/// A thread's panic.
#[derive(Clone, Debug, PartialEq)]
pub struct Panic {
    /// The thread's name.
    pub thread: String,
    /// The panic's message.
    pub message: String,
}

/// Called on a thread that has panicked, after it has unwound and before it can be joined.
pub type PanicHandler = Arc<dyn Fn(Panic) + Send + Sync>;

/// The payload of [`exit`].
struct Exit;

thread_local! {
    static HANDLER: RefCell<Option<PanicHandler>> = const { RefCell::new(None) };
    static IS_HANDLED: Cell<bool> = const { Cell::new(false) };
}

impl Panic {
    fn of_this_thread(payload: &(dyn Any + Send)) -> Self {
        let literal = payload.downcast_ref::<&str>().copied();
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        Self {
            thread: thread::current().name().unwrap_or("without a name").into(),
            message: literal.or(formatted).unwrap_or("no message").into(),
        }
    }
}

/// Sets `handler` for the threads that `task` [`spawn`]s, and for their descendants.
pub fn with_panic_handler<T>(handler: PanicHandler, task: impl FnOnce() -> T) -> T {
    struct Restore(Option<PanicHandler>);

    impl Drop for Restore {
        fn drop(&mut self) {
            HANDLER.set(self.0.take());
        }
    }

    let _restore = Restore(HANDLER.replace(Some(handler)));
    task()
}

/// Whether a panic of the calling thread would reach a handler.
pub fn has_panic_handler() -> bool {
    IS_HANDLED.get()
}

/// Runs `task` and catches its panic, for a thread that must clean up afterwards.
pub fn catch_panic<T>(task: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(task)).map_err(|payload| Panic::of_this_thread(&*payload))
}

/// Unwinds and ends the calling thread, without printing anything or calling its panic handler.
pub fn exit() -> ! {
    panic::resume_unwind(Box::new(Exit))
}

/// Starts a thread that inherits the caller's panic handler and sandbox. Start a thread that serves
/// a guest with `ringlet_sandbox::spawn` instead, which narrows the sandbox.
pub fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    task: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let handler = HANDLER.with_borrow(Clone::clone);
    thread::Builder::new().name(name.into()).spawn(move || {
        sigxfsz::block();
        let Some(handler) = handler else { return task() };
        HANDLER.set(Some(handler.clone()));
        IS_HANDLED.set(true);
        panic::catch_unwind(AssertUnwindSafe(task)).unwrap_or_else(|payload| {
            if !payload.is::<Exit>() {
                handler(Panic::of_this_thread(&*payload));
            }
            panic::resume_unwind(payload)
        })
    })
}

/// The number of this process's threads that can still run its code.
///
/// /proc lists a thread for a moment after it has been joined, so the length of that list won't do.
pub fn count_running() -> io::Result<usize> {
    let mut count = 0;
    for thread in fs::read_dir("/proc/self/task")? {
        match fs::read(thread?.path().join("stat")) {
            Ok(stat) => count += usize::from(!is_exiting(&stat)),
            // The thread has gone since it was listed.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(count)
}

/// Takes the contents of a thread's `stat` file, whose flags are the seventh field after the name.
fn is_exiting(stat: &[u8]) -> bool {
    let stat = String::from_utf8_lossy(stat);
    let flags = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6));
    flags
        .and_then(|text| text.parse::<i64>().ok())
        .is_some_and(|flags| flags & i64::from(libc::PF_EXITING) != 0)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::inotify::Inotify;

    /// The panics of the threads that `task` starts and joins.
    fn panics_of(task: impl FnOnce()) -> Vec<String> {
        let (sender, panics) = mpsc::channel();
        with_panic_handler(Arc::new(move |panic| sender.send(panic).unwrap()), task);
        assert!(HANDLER.with_borrow(Option::is_none));
        panics.try_iter().map(|Panic { thread, message }| format!("{thread}: {message}")).collect()
    }

    #[test]
    fn a_listener_reports_its_panic() {
        let panics = panics_of(|| {
            let (sender, round) = mpsc::channel();
            let _listener = Inotify::new().unwrap().listen(
                |task| spawn("listener", task),
                move || {
                    sender.send(()).unwrap();
                    panic!("a bug")
                },
            );
            round.recv().unwrap();
        });
        assert_eq!(panics, ["listener: a bug"]);
    }

    #[test]
    fn a_joined_thread_has_gone_or_is_exiting() {
        let own_stat = || fs::canonicalize("/proc/thread-self/stat").unwrap();
        assert!(!is_exiting(&fs::read(own_stat()).unwrap()));
        for _ in 0..1000 {
            let stat = spawn("odd) name", own_stat).unwrap().join().unwrap();
            assert!(fs::read(stat).ok().is_none_or(|stat| is_exiting(&stat)));
        }
        assert!(is_exiting(b"7 (odd) name) R 1 7 7 0 -1 4194372 0"));
    }

    #[test]
    fn a_thread_that_exits_has_not_panicked() {
        let panics = panics_of(|| assert!(spawn("quiet", || exit()).unwrap().join().is_err()));
        assert_eq!(panics, [""; 0]);
    }
}
