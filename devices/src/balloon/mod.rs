//! The memory balloon (virtio 1.2, section 5.5), with statistics and free page reporting.

mod fragments;
mod handler;
mod ram;
mod statistics;

use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use handler::BalloonHandler;
use parking_lot::Mutex;
pub use ram::Reclaim;
pub(crate) use ram::{ExpectedContents, Ram};
use statistics::Queries;
pub use statistics::Statistics;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::roles;
use crate::runtime::{Activation, Device, LiveConfig, Notify, Worker};

/// `VIRTIO_BALLOON_F_MUST_TELL_HOST`: the driver reuses a page only after the device has completed
/// its deflation.
pub const MUST_TELL_HOST: u64 = 1 << 0;
/// `VIRTIO_BALLOON_F_STATS_VQ`: there is a virtqueue for memory statistics.
pub const STATISTICS: u64 = 1 << 1;
/// `VIRTIO_BALLOON_F_DEFLATE_ON_OOM`: the driver deflates when the guest runs out of memory.
pub const DEFLATE_ON_OOM: u64 = 1 << 2;
/// `VIRTIO_BALLOON_F_PAGE_POISON`: the driver expects free pages to keep the poison value.
pub const PAGE_POISON: u64 = 1 << 4;
/// `VIRTIO_BALLOON_F_PAGE_REPORTING`: there is a virtqueue for free page reports.
pub const REPORTING: u64 = 1 << 5;

/// The balloon's page size, which virtio fixes at 4 KiB on every architecture.
pub const PAGE: u64 = 4096;
/// Linux reports 32 ranges in one request without an indirect table, so the ring must be at least
/// that large.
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
    /// Let the guest deflate the balloon when it runs out of memory.
    pub deflate_on_oom: bool,
    /// Have the guest report its free pages, and release them.
    pub free_page_reporting: bool,
    /// How pages are released to the host.
    pub reclaim: Reclaim,
}

/// Returns guest memory to the host. The balloon starts empty, and its clones share its state.
#[derive(Clone)]
pub struct Balloon {
    options: Options,
    state: Arc<Mutex<State>>,
    queries: Arc<Queries>,
}

#[derive(Default)]
struct State {
    config: Config,
    notify: Option<Notify>,
}

impl Balloon {
    /// An empty balloon.
    pub fn new(options: Options) -> io::Result<Self> {
        Ok(Self { options, state: Arc::default(), queries: Arc::new(Queries::new()?) })
    }

    /// Sets the balloon's target size, rounded up to whole pages.
    pub fn resize(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.config.wanted_pages = bytes.div_ceil(PAGE).try_into().unwrap_or(u32::MAX);
        if let Some(notify) = &state.notify {
            notify();
        }
    }

    /// The target size in bytes.
    pub fn target(&self) -> u64 {
        u64::from(self.state.lock().config.wanted_pages) * PAGE
    }

    /// The actual size in bytes, as the guest reports it.
    pub fn size(&self) -> u64 {
        u64::from(self.state.lock().config.actual_pages) * PAGE
    }

    /// Asks the guest for fresh statistics, and waits up to `timeout` for them.
    pub fn statistics(&self, timeout: Duration) -> Option<Statistics> {
        self.queries.ask(timeout)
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
        let handler = BalloonHandler::new(activation, self.options.reclaim, poison, &self.queries);
        // Linux leaves no gap in the virtqueues' indices for a feature that was not negotiated.
        let worker = match (activation.features & (STATISTICS | REPORTING)).count_ones() {
            0 => Worker::new(NAME, [0, 1], handler),
            1 => Worker::new(NAME, [0, 1, 2], handler),
            _ => Worker::new(NAME, [0, 1, 2, 3], handler),
        };
        vec![worker.in_role(roles::STORAGE)]
    }
}
