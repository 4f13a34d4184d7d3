//! The data path: the loop in which one thread serves a group of virtqueues.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{hint, io};

use parking_lot::Mutex;
use ringlet_sandbox::Role;
use ringlet_virtqueue::{Layout, PackedRing, Position, Ring, SplitRing};
use rustix::event::epoll::EventFlags;

use crate::runtime::{Activation, Fault, Poller, Queue};

/// A worker that shares a CPU with its vCPU would otherwise preempt that for each request of a stream.
const NAP: Duration = Duration::from_micros(100);

/// A device's logic for a group of `N` virtqueues. A handler lasts until the device is reset.
/// Meanwhile its worker may stop, and start again on another thread.
pub trait Handler<const N: usize>: Send + 'static {
    /// Runs before the first round of each start, with a new poller.
    fn start(&mut self, _poller: &Poller) -> io::Result<()> {
        Ok(())
    }

    /// Records an event on an fd that was passed to [`Poller::watch`]. A round follows.
    fn on_event(&mut self, _token: u32, _events: EventFlags) {}

    /// Runs one round: does all the work that needs no waiting.
    fn process<R: Ring>(
        &mut self,
        queues: &mut [Queue<R>; N],
        poller: &Poller,
    ) -> Result<(), Fault>;

    /// Whether a round would make progress even without a new request. The worker spins on this, so
    /// it must make no system call.
    fn has_work(&mut self) -> bool {
        false
    }

    /// Whether the driver is sending a stream of requests, and waiting for none of them. A worker
    /// that doesn't poll then naps with kicks off, instead of sleeping until the next kick.
    fn expects_stream(&self) -> bool {
        false
    }

    /// When the worker must run a round, even if nothing wakes it.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Runs before the worker stops. It must complete or unpop every request that is in flight.
    fn finish<R: Ring>(&mut self, _queues: &mut [Queue<R>; N]) {}

    /// The handler's state, for a snapshot. The worker is stopped.
    fn save(&mut self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Restores the result of [`save`](Self::save), before the first start. The bytes are
    /// untrusted.
    fn load(&mut self, _saved: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// Runs a worker until the flag is set and the poller is woken. Returns the virtqueues' positions.
pub(crate) type Serve =
    Box<dyn FnOnce(&Poller, &AtomicBool) -> (Vec<Position>, Result<(), Fault>) + Send>;
type Attach = Box<dyn Fn(&Activation) -> Result<Serve, Fault> + Send>;
type Save = Box<dyn Fn() -> io::Result<Vec<u8>> + Send>;
type Load = Box<dyn Fn(&[u8]) -> io::Result<()> + Send>;

/// A [`Handler`] and the virtqueues that it serves.
pub struct Worker {
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) queues: Vec<usize>,
    pub(crate) attach: Attach,
    pub(crate) save: Save,
    pub(crate) load: Load,
}

impl Worker {
    /// A worker whose thread is called `name`, for the virtqueues with these indices.
    pub fn new<const N: usize>(
        name: &'static str,
        queues: [usize; N],
        handler: impl Handler<N>,
    ) -> Self {
        let handler = Arc::new(Mutex::new(handler));
        let saver = handler.clone();
        let loader = handler.clone();
        let save = Box::new(move || saver.lock().save());
        let load: Load = Box::new(move |saved| loader.lock().load(saved));
        // This is the only branch on the ring layout. The worker loop is compiled once for each
        // layout.
        let attach: Attach =
            Box::new(move |activation| match Layout::negotiated(activation.features) {
                Layout::Packed => attach::<PackedRing, N>(handler.clone(), queues, activation),
                Layout::Split => attach::<SplitRing, N>(handler.clone(), queues, activation),
            });
        Self { name, role: Role::BASIC, queues: queues.into(), attach, save, load }
    }

    /// Sets the worker's sandbox role, which by default is [`Role::BASIC`].
    pub fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
    }
}

fn attach<R: Ring + 'static, const N: usize>(
    handler: Arc<Mutex<impl Handler<N>>>,
    indices: [usize; N],
    activation: &Activation,
) -> Result<Serve, Fault> {
    let queues = (indices.iter().filter_map(|&index| activation.queue(index)))
        .map(|setup| Queue::<R>::new(&activation.memory, activation.features, setup))
        .collect::<Result<Vec<_>, _>>()?;
    let mut queues: [_; N] =
        queues.try_into().map_err(|_| Fault::Driver("a required queue is not set up"))?;
    let window = PollWindow { limit: activation.poll, current: Duration::ZERO };
    Ok(Box::new(move |poller, stop| {
        let mut handler = handler.lock();
        let outcome = serve(&mut *handler, &mut queues, poller, stop, window);
        if outcome.is_err() {
            queues.iter().for_each(Queue::count_error);
        }
        handler.finish(&mut queues);
        let published = queues.iter_mut().try_for_each(Queue::publish);
        (queues.map(Queue::detach).into(), outcome.and(published.map_err(Fault::Host)))
    }))
}

/// How long to poll before sleeping. The window shrinks to zero when requests are too rare for
/// polling to help.
struct PollWindow {
    limit: Duration,
    current: Duration,
}

impl PollWindow {
    fn adapt(&mut self, idle: Duration) {
        self.current = if idle <= self.limit { self.limit } else { self.current / 2 };
    }
}

fn serve<R: Ring, const N: usize>(
    handler: &mut impl Handler<N>,
    queues: &mut [Queue<R>; N],
    poller: &Poller,
    stop: &AtomicBool,
    mut window: PollWindow,
) -> Result<(), Fault> {
    handler.start(poller)?;
    loop {
        // After a request to stop, run one more round, for requests that the guest queued just
        // before it powered off.
        let stopping = stop.load(Relaxed);
        queues.iter_mut().for_each(Queue::begin_round);
        handler.process(queues, poller)?;
        queues.iter_mut().try_for_each(Queue::publish)?;
        if stopping {
            return Ok(());
        }

        let mut idle_since = None;
        loop {
            if queues.iter().any(Queue::has_work) || handler.has_work() {
                if poller.has_watches() {
                    dispatch(handler, poller, false)?;
                }
                break;
            }
            let now = Instant::now();
            let idle_since = *idle_since.get_or_insert(now);
            if now - idle_since >= window.current || stop.load(Relaxed) {
                if window.limit.is_zero() && handler.expects_stream() {
                    poller.wait_up_to(NAP)?;
                    dispatch(handler, poller, false)?;
                } else if !queues.iter_mut().any(Queue::prepare_to_sleep) {
                    dispatch(handler, poller, true)?;
                }
                window.adapt(idle_since.elapsed());
                break;
            }
            if poller.has_watches() && dispatch(handler, poller, false)? {
                break;
            }
            hint::spin_loop();
        }
    }
}

/// Passes the poller's events to the handler, and returns whether there were any.
fn dispatch<const N: usize>(
    handler: &mut impl Handler<N>,
    poller: &Poller,
    sleep: bool,
) -> io::Result<bool> {
    let mut events = [MaybeUninit::uninit(); 64];
    let until_deadline = || Some(handler.deadline()?.saturating_duration_since(Instant::now()));
    let timeout = if sleep { until_deadline() } else { Some(Duration::ZERO) };
    let events = poller.wait(&mut events, timeout)?;
    for event in events {
        if let Ok(token) = event.data.u64().try_into() {
            handler.on_event(token, event.flags);
        }
    }
    Ok(!events.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_ends_when_work_is_rare_and_resumes_when_it_is_not() {
        let limit = Duration::from_micros(50);
        let mut window = PollWindow { limit, current: limit };
        for _ in 0..16 {
            window.adapt(10 * limit);
        }
        assert_eq!(window.current, Duration::ZERO);
        window.adapt(limit / 2);
        assert_eq!(window.current, limit);
    }
}
