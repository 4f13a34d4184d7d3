//! Serves a group of queues, so that no request waits behind one that takes long.
//!
//! Most requests are answered on the spot. Slow ones go to a pool of threads. One that waits for a
//! lock is set aside and tried again, since only a signal could get a thread out of such a wait.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlet_state::{decode, encode};
use ringlet_virtqueue::{Chain, Ring};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::dispatch::{Delay, Patience, Reply};
use super::server::Server;
use crate::runtime::{Bookmark, Fault, Handler, Poller, Pool, Queue};

/// The pause between tries for a lock doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);
/// How often the guest's agent is asked whether a waiter has got a signal.
const SIGNAL_CHECKS: Duration = Duration::from_millis(200);

/// A request that is answered later.
struct Deferred {
    queue: usize,
    chain: Chain,
    /// For a write, this is there before the request is done.
    reply: Option<Reply>,
    /// Only for one that waits for a lock, which a stop hands back.
    bookmark: Bookmark,
}

pub(super) struct Requests {
    server: Arc<Server>,
    /// The first worker saves the server for all.
    is_first: bool,
    chain: Chain,
    /// Only while started.
    helpers: Option<Helpers>,
}

struct Helpers {
    pool: Pool<Deferred>,
    blocked: Vec<Deferred>,
    /// Ends the worker's sleep at `next_try`.
    timer: OwnedFd,
    next_try: Instant,
    pause: Duration,
    /// The server's count of unlocks at the last try.
    unlocks: u64,
    last_signal_check: Instant,
}

impl Requests {
    pub(super) fn new(server: Arc<Server>, is_first: bool) -> Self {
        Self { server, is_first, chain: Chain::default(), helpers: None }
    }
}

fn complete(server: &Server, queue: &mut Queue<impl Ring>, chain: &Chain, reply: Reply) {
    // A FORGET has no reply.
    if reply.len > 0 {
        server.catch_up();
    }
    reply.is_failure.then(|| queue.count_error());
    queue.complete(chain, reply.len);
}

impl Helpers {
    fn try_again_after(&mut self, pause: Duration) -> io::Result<()> {
        (self.pause, self.next_try) = (pause, Instant::now() + pause);
        let it_value = pause.try_into().expect("the pause is short");
        let once = Itimerspec { it_interval: Default::default(), it_value };
        Ok(time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }

    fn is_try_due(&self, server: &Server) -> bool {
        !self.blocked.is_empty()
            && (server.locks.unlocks() != self.unlocks || Instant::now() >= self.next_try)
    }

    fn try_blocked(&mut self, server: &Server, queues: &mut [Queue<impl Ring>]) {
        self.unlocks = server.locks.unlocks();
        for waiter in std::mem::take(&mut self.blocked) {
            match server.serve(&waiter.chain, Patience::None) {
                Ok(reply) => complete(server, &mut queues[waiter.queue], &waiter.chain, reply),
                Err(Delay::Unfinished(reply)) => {
                    self.pool.push(Deferred { reply: Some(reply), ..waiter });
                }
                Err(Delay::Blocked | Delay::Slow) => self.blocked.push(waiter),
            }
        }
    }

    fn check_for_signals(&mut self, server: &Arc<Server>) {
        if self.last_signal_check.elapsed() >= SIGNAL_CHECKS {
            self.last_signal_check = Instant::now();
            self.blocked.iter().for_each(|waiter| server.check_for_signal(&waiter.chain));
        }
    }

    fn collect(&mut self, server: &Server, queues: &mut [Queue<impl Ring>]) {
        self.pool.collect(|Deferred { queue, chain, reply, .. }| {
            complete(server, &mut queues[queue], &chain, reply.unwrap_or(Reply::IMPOSSIBLE));
        });
    }
}

impl<const N: usize> Handler<N> for Requests {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        self.server.shorten_paths();
        self.server.agent.set_stopping(false);
        let server = self.server.clone();
        let pool = Pool::new("virtio-fs-slow", move |request: &mut Deferred| {
            request.reply = match request.reply {
                Some(reply) => Some(server.finish_slow_part(&request.chain, reply)),
                None => server.serve(&request.chain, Patience::Ample).ok(),
            };
        })?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poller.wake_on(pool.event())?;
        poller.wake_on(&timer)?;
        let (blocked, next_try, pause) = (Vec::new(), Instant::now(), FIRST_PAUSE);
        self.helpers = Some(Helpers {
            pool,
            blocked,
            timer,
            next_try,
            pause,
            unlocks: 0,
            last_signal_check: next_try,
        });
        Ok(())
    }

    fn process<R: Ring>(&mut self, queues: &mut [Queue<R>; N], _: &Poller) -> Result<(), Fault> {
        let Self { server, chain, helpers, .. } = self;
        let helpers = helpers.as_mut().expect("the handler is started");
        for index in 0..N {
            while queues[index].pop(chain)? {
                let mut outcome = server.serve(chain, Patience::None);
                // Waiters must leave room for the request that would unlock.
                let held = || helpers.blocked.iter().map(|it| &it.chain).chain([&*chain]);
                if outcome == Err(Delay::Blocked) && queues[index].is_exhausted_by(held()) {
                    outcome = server.serve(chain, Patience::Spent(Errno::NOLCK));
                }
                let defer = |chain: &mut Chain, reply, bookmark| Deferred {
                    queue: index,
                    chain: std::mem::take(chain),
                    reply,
                    bookmark,
                };
                match outcome {
                    Ok(reply) => complete(server, &mut queues[index], chain, reply),
                    Err(Delay::Slow) => helpers.pool.push(defer(chain, None, Bookmark::default())),
                    Err(Delay::Unfinished(reply)) => {
                        helpers.pool.push(defer(chain, Some(reply), Bookmark::default()));
                    }
                    Err(Delay::Blocked) => {
                        let bookmark = queues[index].bookmark(chain);
                        helpers.blocked.push(defer(chain, None, bookmark));
                        helpers.try_again_after(FIRST_PAUSE)?;
                    }
                }
                // After each request, so that a waiter comes before one who asks later.
                if helpers.is_try_due(server) {
                    helpers.try_blocked(server, queues);
                    helpers.try_again_after(FIRST_PAUSE)?;
                }
            }
        }
        if helpers.is_try_due(server) {
            helpers.try_blocked(server, queues);
            helpers.try_again_after(LONGEST_PAUSE.min(2 * helpers.pause))?;
        }
        if !helpers.blocked.is_empty() {
            helpers.check_for_signals(server);
        }
        helpers.collect(server, queues);
        Ok(())
    }

    fn has_work(&mut self) -> bool {
        self.helpers.as_ref().is_some_and(|it| it.pool.has_done() || it.is_try_due(&self.server))
    }

    fn finish<R: Ring>(&mut self, queues: &mut [Queue<R>; N]) {
        let Some(mut helpers) = self.helpers.take() else { return };
        self.server.agent.set_stopping(true);
        helpers.pool.close();
        helpers.collect(&self.server, queues);
        for Deferred { queue, chain, bookmark, .. } in helpers.blocked.iter().rev() {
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
