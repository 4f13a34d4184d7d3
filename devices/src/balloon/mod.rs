//! The memory balloon (virtio 1.2, section 5.5), with statistics and free page reporting.

mod fragments;
mod ram;
mod requests;
mod statistics;

use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
pub use ram::Reclaim;
use requests::Requests;
use statistics::Inquiries;
pub use statistics::Statistics;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::roles;
use crate::runtime::{Activation, Device, LiveConfig, Notify, Worker};

/// The driver uses no page from the balloon before the device has heard of it.
pub const MUST_TELL_HOST: u64 = 1 << 0;
/// There is a queue for statistics.
pub const STATISTICS: u64 = 1 << 1;
/// The driver takes pages back when it runs out of memory.
pub const DEFLATE_ON_OOM: u64 = 1 << 2;
/// The driver expects free pages to keep a value.
pub const PAGE_POISON: u64 = 1 << 4;
/// There is a queue for free pages.
pub const REPORTING: u64 = 1 << 5;

/// The unit of the balloon's size.
pub const PAGE: u64 = 4096;
/// Linux reports 32 ranges at once, without an indirect table.
const QUEUE_SIZE: u16 = 64;

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Config {
    wanted_pages: u32,
    actual_pages: u32,
    _hint_command: u32,
    poison: u32,
}

/// What a balloon offers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Let the guest take pages back when it runs out.
    pub deflate_on_oom: bool,
    /// Take the guest's free pages without being asked.
    pub free_page_reporting: bool,
    /// How pages go back.
    pub reclaim: Reclaim,
}

/// Takes memory from a guest. It starts empty, and its clones are the same balloon.
#[derive(Clone)]
pub struct Balloon {
    options: Options,
    state: Arc<Mutex<State>>,
    inquiries: Arc<Inquiries>,
}

#[derive(Default)]
struct State {
    config: Config,
    notify: Option<Notify>,
}

impl Balloon {
    /// An empty balloon.
    pub fn new(options: Options) -> io::Result<Self> {
        Ok(Self { options, state: Arc::default(), inquiries: Arc::new(Inquiries::new()?) })
    }

    /// Asks the guest for this many bytes in all, rounded up to pages.
    pub fn resize(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.config.wanted_pages = bytes.div_ceil(PAGE).try_into().unwrap_or(u32::MAX);
        state.notify.iter().for_each(|notify| notify());
    }

    /// The bytes that the guest is asked for.
    pub fn target(&self) -> u64 {
        u64::from(self.state.lock().config.wanted_pages) * PAGE
    }

    /// The bytes that the guest says it has given.
    pub fn size(&self) -> u64 {
        u64::from(self.state.lock().config.actual_pages) * PAGE
    }

    /// Asks the guest for its present figures, and waits up to `timeout` for them.
    pub fn statistics(&self, timeout: Duration) -> Option<Statistics> {
        self.inquiries.ask(timeout)
    }
}

impl LiveConfig for Balloon {
    fn read(&self) -> Vec<u8> {
        self.state.lock().config.as_bytes().to_vec()
    }

    fn write(&self, offset: usize, data: &[u8]) {
        let config = &mut self.state.lock().config;
        if offset >= offset_of!(Config, actual_pages)
            && let Some(bytes) = config.as_mut_bytes().get_mut(offset..offset + data.len())
        {
            bytes.copy_from_slice(data);
        }
    }

    fn reset(&self, notify: Notify) {
        let mut state = self.state.lock();
        let config = Config { wanted_pages: state.config.wanted_pages, ..Default::default() };
        *state = State { config, notify: Some(notify) };
    }
}

impl Device for Balloon {
    fn id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> u64 {
        let on_oom = if self.options.deflate_on_oom { DEFLATE_ON_OOM } else { 0 };
        let reporting = if self.options.free_page_reporting { REPORTING | PAGE_POISON } else { 0 };
        MUST_TELL_HOST | STATISTICS | on_oom | reporting
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE; 3 + usize::from(self.options.free_page_reporting)]
    }

    fn config(&self) -> Vec<u8> {
        self.read()
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        Some(self)
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        const NAME: &str = "virtio-balloon";
        let poison = self.state.lock().config.poison;
        let requests = Requests::new(activation, self.options.reclaim, poison, &self.inquiries);
        // Linux numbers only the queues that were negotiated.
        let worker = match (activation.features & (STATISTICS | REPORTING)).count_ones() {
            0 => Worker::new(NAME, [0, 1], requests),
            1 => Worker::new(NAME, [0, 1, 2], requests),
            _ => Worker::new(NAME, [0, 1, 2, 3], requests),
        };
        vec![worker.in_role(roles::STORAGE)]
    }
}
