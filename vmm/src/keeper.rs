//! Starts and resets devices on behalf of vCPUs, whose own sandbox is too narrow for that.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::roles;
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, LiveConfig};
use ringlet_sandbox as sandbox;
use ringlet_state::device::DeviceState;
use ringlet_virtqueue::Layout;

type Task = Box<dyn FnOnce() + Send>;

/// A thread, which ends when this is dropped.
pub struct Keeper {
    tasks: Option<mpsc::Sender<Task>>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start() -> io::Result<Arc<Self>> {
        let (tasks, inbox) = mpsc::channel::<Task>();
        let work = move || inbox.into_iter().for_each(|task| task());
        let thread = Some(sandbox::spawn("ringlet-keeper", roles::CONTROL, work)?);
        Ok(Arc::new(Self { tasks: Some(tasks), thread }))
    }

    pub fn keep(self: &Arc<Self>, device: Arc<dyn GuestDevice>) -> Arc<dyn GuestDevice> {
        Arc::new(Kept { device, keeper: self.clone() })
    }

    fn run<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (reply, outcome) = mpsc::channel();
        self.tasks.as_ref()?.send(Box::new(move || drop(reply.send(task())))).ok()?;
        outcome.recv().ok()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.tasks = None;
        // A panic has been reported by its thread already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Kept {
    device: Arc<dyn GuestDevice>,
    keeper: Arc<Keeper>,
}

impl GuestDevice for Kept {
    fn describe(&self, ring: Layout) -> Description {
        self.device.describe(ring)
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.device.live_config()
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let device = self.device.clone();
        let active = self.keeper.run(move || device.activate(activation));
        let active = active.ok_or_else(|| io::Error::other("the keeper has gone"))??;
        Ok(Box::new(Started { active: Some(active), keeper: self.keeper.clone() }))
    }
}

/// A vCPU only ever drops this.
struct Started {
    active: Option<Box<dyn Active>>,
    keeper: Arc<Keeper>,
}

impl Started {
    fn active(&mut self) -> &mut dyn Active {
        self.active.as_deref_mut().expect("only a drop takes it")
    }
}

impl Active for Started {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        self.active().use_queues(count)
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.active().suspend()
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.active().resume()
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let active = self.active.take();
        self.keeper.run(move || drop(active));
    }
}
