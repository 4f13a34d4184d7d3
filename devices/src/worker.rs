//! The data path: a thread for each group of queues.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use ringlet_virtqueue::{Layout, Memory, PackedRing, Ring, RingConfig, SplitRing};
use rustix::event::epoll::EventFlags;

use crate::poller::{STOP, WAKE};
use crate::{Device, Fault, Poller, Queue, event, warn_limited};

/// A device's logic for a group of `N` queues.
pub trait Handler<const N: usize>: Send + 'static {
    /// Runs once, on the worker's thread, before the first round.
    fn start(&mut self, _poller: &Poller) -> io::Result<()> {
        Ok(())
    }

    /// Notes an event on a descriptor given to [`Poller::watch`]. A round follows.
    fn on_event(&mut self, _token: u32, _events: EventFlags) {}

    /// One round: does all the work that can be done without waiting.
    fn process<R: Ring>(
        &mut self,
        queues: &mut [Queue<R>; N],
        poller: &Poller,
    ) -> Result<(), Fault>;
}

/// A queue that the driver set up.
#[derive(Clone)]
pub struct QueueSetup {
    /// Where the ring is.
    pub ring: RingConfig,
    /// The eventfd that the driver's kicks signal.
    pub kick: Arc<OwnedFd>,
    /// The eventfd that interrupts the driver.
    pub interrupt: Arc<OwnedFd>,
}

/// All that a transport gives a device once the driver is ready.
pub struct Activation {
    /// The guest's memory.
    pub memory: Memory,
    /// The negotiated features.
    pub features: u64,
    /// Each queue by index, unless the driver left it unused.
    pub queues: Vec<Option<QueueSetup>>,
    /// Tells the driver that the device needs a reset. Called on a worker's thread.
    pub on_fault: Arc<dyn Fn() + Send + Sync>,
}

type Serve = Box<dyn FnOnce(Poller) -> Result<(), Fault> + Send>;
type Attach = Box<dyn FnOnce(&Activation, &Poller) -> Result<Serve, Fault>>;

/// A [`Handler`] and the queues that it serves.
pub struct Worker {
    name: &'static str,
    attach: Attach,
}

impl Worker {
    /// A worker whose thread is called `name`, for the queues with these indices.
    pub fn new<const N: usize>(
        name: &'static str,
        queues: [usize; N],
        handler: impl Handler<N>,
    ) -> Self {
        // The layout is chosen here, once; everything below is compiled for each.
        let attach: Attach =
            Box::new(move |activation, poller| match Layout::negotiated(activation.features) {
                Layout::Packed => attach::<PackedRing, N>(handler, queues, activation, poller),
                Layout::Split => attach::<SplitRing, N>(handler, queues, activation, poller),
            });
        Self { name, attach }
    }
}

fn attach<R: Ring + 'static, const N: usize>(
    handler: impl Handler<N>,
    indices: [usize; N],
    activation: &Activation,
    poller: &Poller,
) -> Result<Serve, Fault> {
    let mut queues = Vec::new();
    for setup in indices.iter().filter_map(|&index| activation.queues.get(index)?.as_ref()) {
        let ring = R::new(&activation.memory, &setup.ring, activation.features, None)?;
        // Edge-triggered, so a kick costs no read to clear it.
        poller.add(&setup.kick, WAKE, EventFlags::IN)?;
        queues.push(Queue::new(ring, setup.ring.size, setup.interrupt.clone()));
    }
    let queues = queues.try_into().map_err(|_| Fault::Driver("a required queue is not set up"))?;
    Ok(Box::new(move |poller| serve(handler, queues, &poller)))
}

fn serve<R: Ring, const N: usize>(
    mut handler: impl Handler<N>,
    mut queues: [Queue<R>; N],
    poller: &Poller,
) -> Result<(), Fault> {
    let mut events = [MaybeUninit::uninit(); 64];
    let mut stopping = false;
    handler.start(poller)?;
    loop {
        let outcome = handler.process(&mut queues, poller);
        let mut more = false;
        for queue in &mut queues {
            more |= queue.end_round()?;
        }
        outcome?;
        // A stop gets a last round, for what the guest queued just before it powered off.
        if stopping {
            return Ok(());
        }
        for event in poller.wait(&mut events, !more)? {
            match event.data.u64() {
                WAKE => {}
                STOP => stopping = true,
                token => handler.on_event(token as u32, event.flags),
            }
        }
    }
}

/// A device at work. Dropping this stops its threads, and it touches guest memory no more.
pub struct Running {
    stop: Arc<OwnedFd>,
    threads: Vec<JoinHandle<()>>,
    /// Closing a kick would end its watch.
    _queues: Vec<Option<QueueSetup>>,
}

impl Running {
    /// Checks the driver's rings and starts the device's threads.
    pub fn start(device: &dyn Device, activation: Activation) -> Result<Self, Fault> {
        let mut running =
            Self { stop: event::new()?, threads: Vec::new(), _queues: activation.queues.clone() };
        for Worker { name, attach } in device.workers(activation.features) {
            let poller = Poller::new()?;
            poller.add(&running.stop, STOP, EventFlags::IN)?;
            let serve = attach(&activation, &poller)?;
            let on_fault = activation.on_fault.clone();
            running.threads.push(thread::Builder::new().name(name.into()).spawn(move || {
                if let Err(fault) = serve(poller) {
                    warn_limited!("{name} needs a reset: {fault}");
                    on_fault();
                }
            })?);
        }
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        event::signal(&self.stop).expect("an eventfd of our own takes a write");
        for thread in self.threads.drain(..) {
            // A panic has been reported by its thread already.
            let _ = thread.join();
        }
    }
}
