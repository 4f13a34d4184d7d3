//! Serves a worker's virtqueues, so that no request waits behind a slow one.
//!
//! The worker answers most requests at once, and gives slow ones to a thread pool. A request that
//! waits for a lock is set aside and retried, since only a signal could get a thread out of a
//! blocking lock call.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlet_state::{decode, encode};
use ringlet_virtqueue::{Chain, Ring};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::dispatch::{Delay, Reply, ServeMode};
use super::server::Server;
use crate::runtime::{Bookmark, Fault, Handler, Poller, Pool, Queue};

/// The interval between retries of a lock doubles from the first value up to the second.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(1);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(32);
/// How often the guest's agent is asked whether a waiter has got a signal.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// A request that is answered later.
struct Deferred {
    queue: usize,
    chain: Chain,
    /// Set by the thread pool, or beforehand for a [`Delay::Unfinished`] request.
    reply: Option<Reply>,
    /// For a request that waits for a lock or for events: how to put it back in the ring when the device stops.
    bookmark: Bookmark,
    /// Grows with each request.
    serial: u64,
}

pub(super) struct RequestHandler {
    server: Arc<Server>,
    /// Whether this is the first worker, which saves the state that all workers share.
    is_first: bool,
    chain: Chain,
    /// Present while the handler is started.
    pending: Option<PendingRequests>,
}

struct PendingRequests {
    pool: Pool<Deferred>,
    blocked: Vec<Deferred>,
    /// The `WAIT_EVENTS` request, and whether there may be events for it.
    listener: Option<Deferred>,
    is_listener_due: bool,
    /// How many requests have been set aside.
    deferred_count: u64,
    /// Wakes the worker at `next_retry`.
    timer: OwnedFd,
    next_retry: Instant,
    retry_interval: Duration,
    /// The server's count of unlocks at the last retry.
    unlocks: u64,
    last_signal_check: Instant,
}

impl RequestHandler {
    pub(super) fn new(server: Arc<Server>, is_first: bool) -> Self {
        Self { server, is_first, chain: Chain::default(), pending: None }
    }
}

fn complete(server: &Server, queue: &mut Queue<impl Ring>, chain: &Chain, reply: Reply) {
    // A FORGET has no reply.
    if reply.len > 0 {
        server.sync_version_table();
    }
    if reply.is_failure {
        queue.count_error();
    }
    queue.complete(chain, reply.len);
}

impl PendingRequests {
    fn retry_after(&mut self, retry_interval: Duration) -> io::Result<()> {
        self.retry_interval = retry_interval;
        self.next_retry = Instant::now() + retry_interval;
        let it_value = retry_interval.try_into().expect("the interval is short");
        let once = Itimerspec { it_interval: Default::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }

    fn is_retry_due(&self, server: &Server) -> bool {
        !self.blocked.is_empty()
            && (server.locks.unlocks() != self.unlocks || Instant::now() >= self.next_retry)
    }

    fn retry_blocked(&mut self, server: &Server, queues: &mut [Queue<impl Ring>]) {
        self.unlocks = server.locks.unlocks();
        for waiter in std::mem::take(&mut self.blocked) {
            match server.serve(&waiter.chain, ServeMode::NonBlocking) {
                Ok(reply) => complete(server, &mut queues[waiter.queue], &waiter.chain, reply),
                Err(Delay::Unfinished(reply)) => {
                    self.pool.push(Deferred { reply: Some(reply), ..waiter });
                }
                Err(Delay::Blocked | Delay::Slow | Delay::NoEvents) => self.blocked.push(waiter),
            }
        }
    }

    fn retry_listener(&mut self, server: &Server, queues: &mut [Queue<impl Ring>]) {
        if std::mem::take(&mut self.is_listener_due)
            && let Some(Deferred { queue, chain, .. }) = &self.listener
            && let Ok(reply) = server.serve(chain, ServeMode::NonBlocking)
        {
            complete(server, &mut queues[*queue], chain, reply);
            self.listener = None;
        }
    }

    fn check_for_signals(&mut self, server: &Arc<Server>) {
        if self.last_signal_check.elapsed() >= SIGNAL_CHECK_INTERVAL {
            self.last_signal_check = Instant::now();
            for waiter in &self.blocked {
                server.check_for_signal(&waiter.chain);
            }
        }
    }

    fn collect(&mut self, server: &Server, queues: &mut [Queue<impl Ring>]) {
        self.pool.collect(|Deferred { queue, chain, reply, .. }| {
            complete(server, &mut queues[queue], &chain, reply.unwrap_or(Reply::MALFORMED));
        });
    }
}

impl<const N: usize> Handler<N> for RequestHandler {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        self.server.enter_fd_directory();
        self.server.agent.set_stopping(false);
        let server = self.server.clone();
        let pool = Pool::new("virtio-fs-slow", move |request: &mut Deferred| {
            request.reply = match request.reply {
                Some(reply) => Some(server.finish_slow_part(&request.chain, reply)),
                None => server.serve(&request.chain, ServeMode::Blocking).ok(),
            };
        })?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poller.wake_on(pool.event())?;
        poller.wake_on(&timer)?;
        self.pending = Some(PendingRequests {
            pool,
            blocked: Vec::new(),
            listener: None,
            is_listener_due: false,
            deferred_count: 0,
            timer,
            next_retry: Instant::now(),
            retry_interval: MIN_RETRY_INTERVAL,
            unlocks: 0,
            last_signal_check: Instant::now(),
        });
        Ok(())
    }

    fn on_event(&mut self, _token: u32, _events: EventFlags) {
        if let Some(pending) = &mut self.pending {
            pending.is_listener_due = true;
        }
    }

    fn process<R: Ring>(
        &mut self,
        queues: &mut [Queue<R>; N],
        poller: &Poller,
    ) -> Result<(), Fault> {
        let Self { server, chain, pending, .. } = self;
        let pending = pending.as_mut().expect("the handler is started");
        for index in 0..N {
            while queues[index].pop(chain)? {
                let mut result = server.serve(chain, ServeMode::NonBlocking);
                // Waiters must not fill the virtqueue, or the guest couldn't send the unlock.
                let held = || {
                    let waiters = pending.blocked.iter().chain(&pending.listener);
                    waiters.map(|waiter| &waiter.chain).chain([&*chain])
                };
                if result == Err(Delay::Blocked) && queues[index].is_exhausted_by(held()) {
                    result = server.serve(chain, ServeMode::FailLockWait(Errno::NOLCK));
                }
                // A guest needs only one listener, so a second fails.
                if result == Err(Delay::NoEvents) && pending.listener.is_some() {
                    result = server.serve(chain, ServeMode::Blocking);
                }
                pending.deferred_count += u64::from(result.is_err());
                let serial = pending.deferred_count;
                let defer = |chain: &mut Chain, reply, bookmark| Deferred {
                    queue: index,
                    chain: std::mem::take(chain),
                    reply,
                    bookmark,
                    serial,
                };
                match result {
                    Ok(reply) => complete(server, &mut queues[index], chain, reply),
                    Err(Delay::Slow) => pending.pool.push(defer(chain, None, Bookmark::default())),
                    Err(Delay::Unfinished(reply)) => {
                        pending.pool.push(defer(chain, Some(reply), Bookmark::default()));
                    }
                    Err(Delay::NoEvents) => {
                        let bookmark = queues[index].bookmark(chain);
                        pending.listener = Some(defer(chain, None, bookmark));
                        if let Some(events) = server.host_events() {
                            events.wake_worker(poller)?;
                        }
                    }
                    Err(Delay::Blocked) => {
                        let bookmark = queues[index].bookmark(chain);
                        pending.blocked.push(defer(chain, None, bookmark));
                        pending.retry_after(MIN_RETRY_INTERVAL)?;
                    }
                }
                // Retry after each request, so that a waiter gets the lock before a later request
                // does.
                if pending.is_retry_due(server) {
                    pending.retry_blocked(server, queues);
                    pending.retry_after(MIN_RETRY_INTERVAL)?;
                }
            }
        }
        if pending.is_retry_due(server) {
            pending.retry_blocked(server, queues);
            pending.retry_after(MAX_RETRY_INTERVAL.min(2 * pending.retry_interval))?;
        }
        if !pending.blocked.is_empty() {
            pending.check_for_signals(server);
        }
        pending.retry_listener(server, queues);
        pending.collect(server, queues);
        Ok(())
    }

    fn has_work(&mut self) -> bool {
        self.pending
            .as_ref()
            .is_some_and(|pending| pending.pool.has_done() || pending.is_retry_due(&self.server))
    }

    fn finish<R: Ring>(&mut self, queues: &mut [Queue<R>; N]) {
        let Some(mut pending) = self.pending.take() else { return };
        self.server.agent.set_stopping(true);
        pending.pool.close();
        pending.collect(&self.server, queues);
        pending.blocked.extend(pending.listener);
        pending.blocked.sort_by_key(|waiter| waiter.serial);
        for Deferred { queue, chain, bookmark, .. } in pending.blocked.iter().rev() {
            queues[*queue].put_back(chain, bookmark);
        }
    }

    fn save(&mut self) -> io::Result<Vec<u8>> {
        if self.is_first { Ok(encode(&self.server.save()?)) } else { Ok(Vec::new()) }
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<()> {
        if self.is_first { self.server.load(decode(saved)?) } else { Ok(()) }
    }
}
