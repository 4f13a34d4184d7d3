//! The data path: a thread's loop over a group of queues.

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

/// A device's logic for a group of `N` queues. It lasts until the device is reset, and may be
/// stopped and started again meanwhile, on another thread.
pub trait Handler<const N: usize>: Send + 'static {
    /// Runs before the first round of each start, with a new poller.
    fn start(&mut self, _poller: &Poller) -> io::Result<()> {
        Ok(())
    }

    /// Notes an event on a descriptor given to [`Poller::watch`]. A round follows.
    fn on_event(&mut self, _token: u32, _events: EventFlags) {}

    /// One round: does the work that can be done without waiting.
    fn process<R: Ring>(
        &mut self,
        queues: &mut [Queue<R>; N],
        poller: &Poller,
    ) -> Result<(), Fault>;

    /// Whether a round would get something done even without a new request. The worker spins on
    /// this, so it makes no system call.
    fn has_work(&mut self) -> bool {
        false
    }

    /// Completes or hands back every request that is popped, before a stop.
    fn finish<R: Ring>(&mut self, _queues: &mut [Queue<R>; N]) {}

    /// What a successor needs in order to go on. The handler is stopped.
    fn save(&mut self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Takes up what a predecessor has saved, before the first start. That may be any bytes.
    fn load(&mut self, _saved: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// Serves until the flag is set and the poller woken. Returns the queues' positions.
pub(crate) type Serve =
    Box<dyn FnOnce(&Poller, &AtomicBool) -> (Vec<Position>, Result<(), Fault>) + Send>;
type Attach = Box<dyn Fn(&Activation) -> Result<Serve, Fault> + Send>;
type Save = Box<dyn Fn() -> io::Result<Vec<u8>> + Send>;
type Load = Box<dyn Fn(&[u8]) -> io::Result<()> + Send>;

/// A [`Handler`] and the queues that it serves.
pub struct Worker {
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) queues: Vec<usize>,
    pub(crate) attach: Attach,
    pub(crate) save: Save,
    pub(crate) load: Load,
}

impl Worker {
    /// A worker whose thread is called `name`, for the queues with these indices.
    pub fn new<const N: usize>(
        name: &'static str,
        queues: [usize; N],
        handler: impl Handler<N>,
    ) -> Self {
        let handler = Arc::new(Mutex::new(handler));
        let (saver, loader) = (handler.clone(), handler.clone());
        let save = Box::new(move || saver.lock().save());
        let load: Load = Box::new(move |saved| loader.lock().load(saved));
        // The layout is chosen here, once; everything below is compiled for each.
        let attach: Attach =
            Box::new(move |activation| match Layout::negotiated(activation.features) {
                Layout::Packed => attach::<PackedRing, N>(handler.clone(), queues, activation),
                Layout::Split => attach::<SplitRing, N>(handler.clone(), queues, activation),
            });
        Self { name, role: Role::BASIC, queues: queues.into(), attach, save, load }
    }

    /// Gives the worker more in a sandbox than [`Role::BASIC`] has.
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

/// How long to spin before sleeping. It shrinks to nothing when work comes too seldom to gain.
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
        // A stop gets a last round, for what the guest queued just before it powered off.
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
                poller.has_watches().then(|| dispatch(handler, poller, false)).transpose()?;
                break;
            }
            let now = Instant::now();
            let idle_since = *idle_since.get_or_insert(now);
            if now - idle_since >= window.current || stop.load(Relaxed) {
                if !queues.iter_mut().any(Queue::prepare_to_sleep) {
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

/// Passes on the poller's events, and returns whether there were any.
fn dispatch<const N: usize>(
    handler: &mut impl Handler<N>,
    poller: &Poller,
    sleep: bool,
) -> io::Result<bool> {
    let mut events = [MaybeUninit::uninit(); 64];
    let events = poller.wait(&mut events, sleep)?;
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
        (0..16).for_each(|_| window.adapt(10 * limit));
        assert_eq!(window.current, Duration::ZERO);
        window.adapt(limit / 2);
        assert_eq!(window.current, limit);
    }
}
