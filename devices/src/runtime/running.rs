//! Starts and stops a device's workers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use ringlet_sandbox as sandbox;
use ringlet_state::device::HandlerStates;
use ringlet_state::{decode, encode};
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Memory, Position};
use serde_bytes::ByteBuf;

use crate::runtime::{Activation, Device, Fault, Poller, QueueSetup, Worker};

/// An active device's workers. Dropping this stops them, after which the device no longer accesses
/// guest memory.
pub struct Running {
    workers: Vec<(Worker, Option<Thread>)>,
    activation: Activation,
    /// A worker that panics returns no positions, so those in `activation` are stale.
    has_panicked: bool,
}

struct Thread {
    stop: Arc<AtomicBool>,
    wake: Arc<EventFd>,
    handle: JoinHandle<Vec<Position>>,
}

impl Thread {
    fn start(worker: &Worker, activation: &Activation) -> Result<Self, Fault> {
        let serve = (worker.attach)(activation)?;
        let poller = Poller::new()?;
        let stop = Arc::<AtomicBool>::default();
        let wake = event::new()?;
        poller.wake_on(&wake)?;
        for setup in worker.queues.iter().filter_map(|&index| activation.queue(index)) {
            poller.wake_on(&setup.kick)?;
        }
        let name = worker.name;
        let stopped = stop.clone();
        let on_fault = activation.on_fault.clone();
        let handle = sandbox::spawn(name, worker.role.clone(), move || {
            let (positions, outcome) = serve(&poller, &stopped);
            if let Err(fault) = outcome {
                warn_limited!("{name} needs a reset: {fault}");
                on_fault(&fault);
            }
            positions
        })?;
        Ok(Self { stop, wake, handle })
    }

    /// Returns the virtqueues' positions, or `None` if the thread has panicked, which it reports
    /// itself.
    fn stop(self) -> Option<Vec<Position>> {
        self.stop.store(true, Relaxed);
        event::signal(&self.wake).expect("an eventfd of our own takes a write");
        self.handle.join().ok()
    }
}

impl Running {
    /// Checks the driver's virtqueues, and starts each worker that has at least one, unless the
    /// activation starts suspended.
    pub fn start(device: &dyn Device, mut activation: Activation) -> Result<Self, Fault> {
        let workers = device.workers(&activation);
        if let Some(saved) = activation.saved.take()
            && !saved.contents.is_empty()
        {
            let parts: HandlerStates = decode(&saved.contents)?;
            for (worker, part) in workers.iter().zip(parts) {
                (worker.load)(&part)?;
            }
        }
        let workers = workers.into_iter().map(|worker| (worker, None)).collect();
        let mut running = Self { workers, activation, has_panicked: false };
        if !running.activation.starts_suspended {
            running.resume()?;
        }
        Ok(running)
    }

    /// Stops the workers with no request in flight. They keep their state.
    pub fn suspend(&mut self) {
        self.stop_workers(|_| true);
    }

    /// Starts each stopped worker that has at least one virtqueue.
    pub fn resume(&mut self) -> Result<(), Fault> {
        for (worker, thread) in self.workers.iter_mut().filter(|(_, thread)| thread.is_none()) {
            if worker.queues.iter().any(|&index| self.activation.queue(index).is_some()) {
                *thread = Some(Thread::start(worker, &self.activation)?);
            }
        }
        Ok(())
    }

    /// Reports a fault that occurred outside the workers to the transport.
    pub(crate) fn report(&self, fault: &Fault) {
        (self.activation.on_fault)(fault);
    }

    /// The handlers' state, for
    /// [`DeviceState::contents`](ringlet_state::device::DeviceState::contents).
    pub fn save(&self) -> io::Result<Vec<u8>> {
        if self.workers.iter().any(|(_, thread)| thread.is_some()) {
            return Err(io::Error::other("the device can't be saved until its rings are stopped"));
        }
        if self.has_panicked {
            return Err(io::Error::other("a device's thread has panicked, and lost its state"));
        }
        let parts = self.workers.iter().map(|(worker, _)| (worker.save)().map(ByteBuf::from));
        Ok(encode(&parts.collect::<io::Result<HandlerStates>>()?))
    }

    /// A virtqueue's position when its worker last stopped.
    pub(crate) fn position(&self, index: usize) -> Option<Position> {
        self.activation.queue(index)?.position
    }

    fn stop_workers(&mut self, should_stop: impl Fn(&Worker) -> bool) {
        for (worker, thread) in self.workers.iter_mut().filter(|(worker, _)| should_stop(worker)) {
            let Some(thread) = thread.take() else { continue };
            let Some(positions) = thread.stop() else {
                self.has_panicked = true;
                continue;
            };
            for (&index, position) in worker.queues.iter().zip(positions) {
                if let Some(setup) = &mut self.activation.queues[index] {
                    setup.position = Some(position);
                }
            }
        }
    }

    /// Removes a virtqueue, and returns it with its position. Its worker stops with no request in
    /// flight, and keeps its state.
    pub fn remove_queue(&mut self, index: usize) -> Option<QueueSetup> {
        self.stop_workers(|worker| worker.queues.contains(&index));
        self.activation.queues.get_mut(index)?.take()
    }

    /// Adds a virtqueue at an index that has none. Its worker starts once it has all of its
    /// virtqueues.
    pub fn add_queue(&mut self, index: usize, setup: QueueSetup) -> Result<(), Fault> {
        let activation = &mut self.activation;
        activation.queues.resize(activation.queues.len().max(index + 1), None);
        assert!(activation.queues[index].replace(setup).is_none());
        for (worker, thread) in &mut self.workers {
            if worker.queues.contains(&index)
                && worker.queues.iter().all(|&index| activation.queue(index).is_some())
            {
                *thread = Some(Thread::start(worker, activation)?);
            }
        }
        Ok(())
    }

    /// Sets the memory for workers that start from now on.
    pub fn set_memory(&mut self, memory: Memory) {
        self.activation.memory = memory;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.suspend();
    }
}
