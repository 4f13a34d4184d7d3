//! Activates and resets devices on behalf of vCPU threads.
//!
//! A thread inherits its parent's seccomp filter, and can only narrow it. A vCPU's filter is the
//! narrowest, so a worker that a vCPU started couldn't do its work. A thread also inherits its
//! parent's affinity, so a pinned vCPU's workers would compete with it for its CPU.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::roles;
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, LiveConfig};
use ringlet_sandbox as sandbox;
use ringlet_state::device::DeviceState;
use ringlet_virtqueue::Layout;

type Task = Box<dyn FnOnce() + Send>;

/// The thread ends when this is dropped.
pub struct ActivationThread {
    tasks: Option<mpsc::Sender<Task>>,
    thread: Option<JoinHandle<()>>,
}

impl ActivationThread {
    pub fn start() -> io::Result<Arc<Self>> {
        let (tasks, inbox) = mpsc::channel::<Task>();
        let work = move || inbox.into_iter().for_each(|task| task());
        let thread = Some(sandbox::spawn("ringlet-devices", roles::CONTROL, work)?);
        Ok(Arc::new(Self { tasks: Some(tasks), thread }))
    }

    /// A device whose activation and reset run on this thread.
    pub fn wrap(self: &Arc<Self>, device: Arc<dyn GuestDevice>) -> Arc<dyn GuestDevice> {
        Arc::new(ProxyDevice { device, thread: self.clone() })
    }

    /// Runs `task` on the thread, and waits for its result.
    fn run<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (reply, outcome) = mpsc::channel();
        self.tasks.as_ref()?.send(Box::new(move || drop(reply.send(task())))).ok()?;
        outcome.recv().ok()
    }
}

impl Drop for ActivationThread {
    fn drop(&mut self) {
        self.tasks = None;
        // A thread reports its own panic.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct ProxyDevice {
    device: Arc<dyn GuestDevice>,
    thread: Arc<ActivationThread>,
}

impl GuestDevice for ProxyDevice {
    fn describe(&self, ring: Layout) -> Description {
        self.device.describe(ring)
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.device.live_config()
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let device = self.device.clone();
        let active = self.thread.run(move || device.activate(activation));
        let active =
            active.ok_or_else(|| io::Error::other("the activation thread has ended"))??;
        Ok(Box::new(ProxyActive { active: Some(active), thread: self.thread.clone() }))
    }
}

/// Only a drop, which is a reset, happens on a vCPU thread. The supervisor makes the other calls.
struct ProxyActive {
    active: Option<Box<dyn Active>>,
    thread: Arc<ActivationThread>,
}

impl ProxyActive {
    fn active(&mut self) -> &mut dyn Active {
        self.active.as_deref_mut().expect("only a drop takes it")
    }
}

impl Active for ProxyActive {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        self.active().use_queues(count)
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.active().suspend()
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.active().resume()
    }

    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        self.active().follow_dirty_log()
    }
}

impl Drop for ProxyActive {
    fn drop(&mut self) {
        let active = self.active.take();
        self.thread.run(move || drop(active));
    }
}
