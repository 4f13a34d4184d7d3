//! A thread pool for one worker's blocking calls. Threads start on demand, and stay until the pool
//! is closed.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, threads};

const MAX_THREADS: usize = 16;

struct State<T> {
    waiting: VecDeque<T>,
    done: Vec<T>,
    closed: bool,
}

struct Shared<T> {
    task: Box<dyn Fn(&mut T) + Send + Sync>,
    state: Mutex<State<T>>,
    request_added: Condvar,
    has_done: AtomicBool,
    done_event: Arc<EventFd>,
}

/// Executes requests of type `T`.
pub(crate) struct Pool<T> {
    name: &'static str,
    shared: Arc<Shared<T>>,
    threads: Vec<JoinHandle<()>>,
    in_flight: usize,
}

impl<T> Shared<T> {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            match state.waiting.pop_front() {
                Some(request) => MutexGuard::unlocked(&mut state, || self.execute(request)),
                None if state.closed => return,
                None => self.request_added.wait(&mut state),
            }
        }
    }

    fn execute(&self, mut request: T) {
        (self.task)(&mut request);
        let mut state = self.state.lock();
        state.done.push(request);
        if !self.has_done.swap(true, Relaxed) {
            drop(state);
            event::signal(&self.done_event).expect("an eventfd of our own takes a write");
        }
    }
}

impl<T: Send + 'static> Pool<T> {
    /// A pool whose threads are called `name`.
    pub(crate) fn new(
        name: &'static str,
        task: impl Fn(&mut T) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let shared = Shared {
            task: Box::new(task),
            state: Mutex::new(State { waiting: VecDeque::new(), done: Vec::new(), closed: false }),
            request_added: Condvar::new(),
            has_done: AtomicBool::new(false),
            done_event: event::new()?,
        };
        Ok(Self { name, shared: Arc::new(shared), threads: Vec::new(), in_flight: 0 })
    }

    /// Signalled when [`has_done`](Self::has_done) becomes true.
    pub(crate) fn event(&self) -> &EventFd {
        &self.shared.done_event
    }

    pub(crate) fn push(&mut self, request: T) {
        self.in_flight += 1;
        if self.threads.len() < self.in_flight.min(MAX_THREADS) {
            let shared = self.shared.clone();
            // If no more threads can start, the existing ones take the request. If there are none,
            // the caller executes it.
            if let Ok(thread) = threads::spawn(self.name, move || shared.work()) {
                self.threads.push(thread);
            }
        }
        if self.threads.is_empty() {
            return self.shared.execute(request);
        }
        self.shared.state.lock().waiting.push_back(request);
        self.shared.request_added.notify_one();
    }

    #[inline]
    pub(crate) fn has_done(&self) -> bool {
        self.shared.has_done.load(Relaxed)
    }

    /// Passes each finished request to `each`.
    #[inline]
    pub(crate) fn collect(&mut self, each: impl FnMut(T)) {
        if self.has_done() {
            let mut state = self.shared.state.lock();
            self.shared.has_done.store(false, Relaxed);
            self.in_flight -= state.done.len();
            state.done.drain(..).for_each(each);
        }
    }
}

impl<T> Pool<T> {
    /// Waits until all requests are finished, and ends the threads.
    pub(crate) fn close(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.request_added.notify_all();
        for thread in self.threads.drain(..) {
            // If the thread panicked, it has already reported that.
            let _ = thread.join();
        }
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use ringlet_sys::threads::Panic;

    use super::*;

    #[test]
    fn a_pool_that_a_confined_worker_starts_reports_its_panic() {
        use ringlet_sandbox::syscalls::{BASIC, THREADS};

        let worker = || {
            let mut pool = Pool::new("pool", |number: &mut u32| panic!("at {number}")).unwrap();
            pool.push(7);
        };
        let role = ringlet_sandbox::Role::with_paths(&[&BASIC, &THREADS], Vec::new());
        let run = || ringlet_sandbox::spawn("worker", role, worker).unwrap().join().unwrap();
        let (sender, panics) = mpsc::channel();
        let handler = Arc::new(move |panic| sender.send(panic).unwrap());
        threads::with_panic_handler(handler, || ringlet_sandbox::for_threads_of(true, run));
        let expected = Panic { thread: "pool".into(), message: "at 7".into() };
        assert_eq!(Vec::from_iter(panics.try_iter()), [expected]);
    }
}
