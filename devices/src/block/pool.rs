//! Threads for one queue's blocking calls. They start when needed, and sleep until dropped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringlet_virtqueue::Chain;

use super::disk::Disk;
use super::request::{Request, set_status};
use crate::event;

const MAX_THREADS: usize = 16;

#[derive(Default)]
struct State {
    waiting: VecDeque<Request>,
    done: Vec<Chain>,
    closed: bool,
}

struct Shared {
    disk: Arc<Disk>,
    write_through: bool,
    state: Mutex<State>,
    request_added: Condvar,
    has_done: AtomicBool,
    done_event: Arc<OwnedFd>,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    in_flight: usize,
}

impl Shared {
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

    fn execute(&self, request: Request) {
        set_status(&request.chain, self.disk.execute(&request, self.write_through));
        let mut state = self.state.lock();
        state.done.push(request.chain);
        if !self.has_done.swap(true, Relaxed) {
            drop(state);
            event::signal(&self.done_event).expect("an eventfd of our own takes a write");
        }
    }
}

impl Pool {
    pub(super) fn new(disk: Arc<Disk>, write_through: bool) -> io::Result<Self> {
        let shared = Shared {
            disk,
            write_through,
            state: Mutex::default(),
            request_added: Condvar::new(),
            has_done: AtomicBool::new(false),
            done_event: event::new()?,
        };
        Ok(Self { shared: Arc::new(shared), threads: Vec::new(), in_flight: 0 })
    }

    /// Signalled when [`has_done`](Self::has_done) becomes true.
    pub(super) fn event(&self) -> &OwnedFd {
        &self.shared.done_event
    }

    pub(super) fn push(&mut self, request: Request) {
        self.in_flight += 1;
        if self.threads.len() < self.in_flight.min(MAX_THREADS) {
            let (shared, builder) = (self.shared.clone(), thread::Builder::new());
            self.threads.extend(builder.name("virtio-blk-io".into()).spawn(move || shared.work()));
        }
        if self.threads.is_empty() {
            return self.shared.execute(request);
        }
        self.shared.state.lock().waiting.push_back(request);
        self.shared.request_added.notify_one();
    }

    #[inline]
    pub(super) fn has_done(&self) -> bool {
        self.shared.has_done.load(Relaxed)
    }

    /// Hands over the finished requests, which have their status.
    #[inline]
    pub(super) fn collect(&mut self, each: impl FnMut(Chain)) {
        if self.has_done() {
            let mut state = self.shared.state.lock();
            self.shared.has_done.store(false, Relaxed);
            self.in_flight -= state.done.len();
            state.done.drain(..).for_each(each);
        }
    }

    /// Waits until all requests are finished, and ends the threads.
    pub(super) fn close(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.request_added.notify_all();
        // A panic has been reported by its thread already.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}
