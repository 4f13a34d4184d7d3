//! A `VringT` that forwards the frontend's messages about a virtqueue to the [`Session`].
//!
//! The crate reports a virtqueue's size, addresses, base and eventfds only through this trait. It
//! constructs each vring itself, by `VringT::new(memory, max_size)`, and shows the vrings to the
//! backend only on its own worker threads. So a thread-local is how a vring learns its session and
//! index.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_sys::event::EventFd;
use vhost_user_backend::{VringMutex, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::Error;

use super::AtomicMemory;
use super::session::{Session, VringState};

thread_local! {
    /// The session and the index for the next call of `Vring::new`.
    static NEXT: RefCell<Option<(Arc<Mutex<Session>>, usize)>> = const { RefCell::new(None) };
}

/// Connects the vrings that `make` constructs to `session`, in the order of their indices.
pub(super) fn with_session<T>(session: &Arc<Mutex<Session>>, make: impl FnOnce() -> T) -> T {
    NEXT.set(Some((session.clone(), 0)));
    let made = make();
    NEXT.set(None);
    made
}

fn into_eventfd(file: File) -> Arc<EventFd> {
    Arc::new(OwnedFd::from(file).into())
}

#[derive(Clone)]
pub(super) struct Vring {
    session: Arc<Mutex<Session>>,
    index: usize,
    /// What `get_ref` and `get_mut` return. It has no kick fd, so the crate never starts it.
    placeholder: VringMutex,
}

impl Vring {
    fn change(&self, change: impl FnOnce(&mut VringState)) {
        self.session.lock().change_ring(self.index, change);
    }
}

impl<'a> VringStateGuard<'a, AtomicMemory> for Vring {
    type G = <VringMutex as VringStateGuard<'a, AtomicMemory>>::G;
}

impl<'a> VringStateMutGuard<'a, AtomicMemory> for Vring {
    type G = <VringMutex as VringStateMutGuard<'a, AtomicMemory>>::G;
}

impl VringT<AtomicMemory> for Vring {
    fn new(memory: AtomicMemory, max_size: u16) -> Result<Self, Error> {
        let (session, index) = NEXT.take().expect("this runs within `with_session`");
        NEXT.set(Some((session.clone(), index + 1)));
        Ok(Self { session, index, placeholder: VringMutex::new(memory, max_size)? })
    }

    fn set_queue_size(&self, size: u16) {
        self.change(|ring| ring.config.size = size);
    }

    fn set_queue_info(&self, descriptors: u64, driver: u64, device: u64) -> Result<(), Error> {
        self.change(|VringState { config, .. }| {
            config.descriptors = descriptors;
            config.driver_area = driver;
            config.device_area = device;
        });
        Ok(())
    }

    fn set_queue_next_avail(&self, base: u16) {
        self.session.lock().set_base(self.index, base);
    }

    fn set_kick(&self, file: Option<File>) {
        self.change(|ring| ring.kick = file.map(into_eventfd));
    }

    fn set_call(&self, file: Option<File>) {
        self.change(|ring| ring.call = file.map(into_eventfd));
    }

    fn set_err(&self, file: Option<File>) {
        self.session.lock().set_error_event(self.index, file.map(Into::into));
    }

    fn set_enabled(&self, enabled: bool) {
        self.session.lock().set_enabled(self.index, enabled);
    }

    fn set_queue_ready(&self, ready: bool) {
        if !ready {
            self.session.lock().stop_ring(self.index);
        }
    }

    fn queue_next_avail(&self) -> u16 {
        self.session.lock().base(self.index)
    }

    // The remaining methods serve the crate's own split rings, which are unused.

    fn get_ref(&self) -> <Self as VringStateGuard<'_, AtomicMemory>>::G {
        self.placeholder.get_ref()
    }

    fn get_mut(&self) -> <Self as VringStateMutGuard<'_, AtomicMemory>>::G {
        self.placeholder.get_mut()
    }

    fn queue_used_idx(&self) -> Result<u16, Error> {
        Ok(0)
    }

    fn set_queue_next_used(&self, _: u16) {}

    fn set_queue_event_idx(&self, _: bool) {}

    fn add_used(&self, _: u16, _: u32) -> Result<(), Error> {
        Err(Error::QueueNotReady)
    }

    fn enable_notification(&self) -> Result<bool, Error> {
        Err(Error::QueueNotReady)
    }

    fn disable_notification(&self) -> Result<(), Error> {
        Err(Error::QueueNotReady)
    }

    fn needs_notification(&self) -> Result<bool, Error> {
        Err(Error::QueueNotReady)
    }

    fn signal_used_queue(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn read_kick(&self) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
