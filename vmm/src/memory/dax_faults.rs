//! Keeps a guest running when the host truncates a file that is mapped in a DAX window.
//!
//! KVM treats a page past the end of a file as an asynchronous page fault, and has the guest retry
//! for ever. So those pages are made `PROT_NONE`, which makes `KVM_RUN` fail with EFAULT instead.
//! KVM doesn't give the address, so the likeliest chunks are padded with zero pages, one at a time,
//! until the vCPU makes progress. The padding stays only briefly, since the file may grow again.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringlet_devices::regions::{CHUNK, Source, Window};
use ringlet_devices::roles;
use ringlet_sandbox as sandbox;
use ringlet_sys::inotify::{Inotify, Listener};
use ringlet_sys::page_size;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{DeviceMemory, try_read};
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::mm::{MprotectFlags, ProtFlags};

/// How long the padding stays after a vCPU last needed any.
const PADDING_TIME: Duration = Duration::from_millis(50);

/// Handles the faults in all of a machine's DAX windows.
#[derive(Default)]
pub struct DaxFaults {
    windows: Mutex<Vec<Weak<DaxWindow>>>,
}

/// A window whose files may shrink.
pub struct DaxWindow {
    /// Started by the first mapping, since most windows never get one.
    listener: OnceLock<Option<Listener>>,
    shared: Arc<Shared>,
}

struct Shared {
    window: Window,
    /// Keeps a chunk's file mapping while the chunk is padded.
    spare: Window,
    inotify: OnceLock<Inotify>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The mapped chunks, by their offset in the window.
    chunks: HashMap<u64, Chunk>,
    /// The offsets of each watched file's chunks, by inotify watch.
    files: HashMap<i32, BTreeSet<u64>>,
    padded_until: Option<Instant>,
    /// Incremented whenever pages become accessible.
    generation: u64,
}

struct Chunk {
    watch: Option<i32>,
    access: MprotectFlags,
    /// How many of its bytes the file backs, rounded up to a page.
    filled: u64,
    has_shrunk: bool,
    changed: Instant,
    is_padded: bool,
}

impl DaxFaults {
    pub fn new_window(&self, size: u64) -> io::Result<Arc<DaxWindow>> {
        let shared = Arc::new(Shared {
            window: Window::new(size)?,
            spare: Window::new(size)?,
            inotify: OnceLock::new(),
            state: Mutex::default(),
        });
        let window = Arc::new(DaxWindow { listener: OnceLock::new(), shared });
        let mut windows = self.windows.lock();
        windows.retain(|window| window.strong_count() > 0);
        windows.push(Arc::downgrade(&window));
        Ok(window)
    }

    /// Handles an EFAULT from `KVM_RUN`, and returns whether the vCPU should retry. `generation`
    /// belongs to that vCPU. It starts at 0, and tells whether anything has changed since its last fault.
    pub fn handle_efault(&self, generation: &mut u64) -> bool {
        let windows = self.windows.lock();
        let windows: Vec<_> = windows.iter().filter_map(Weak::upgrade).collect();
        let count = || windows.iter().map(|window| window.shared.catch_up().generation).sum();
        // The file may have grown, or another vCPU may have handled the same fault.
        if std::mem::replace(generation, count()) != *generation {
            return true;
        }
        // A file on a network file system grows without an event.
        windows.iter().for_each(|window| window.shared.measure_short_chunks());
        if std::mem::replace(generation, count()) != *generation {
            return true;
        }
        let suspects = windows.iter().filter_map(|window| Some((window.shared.suspect()?, window)));
        let Some(((.., offset), window)) = suspects.max_by_key(|(suspect, _)| *suspect) else {
            // The listener or a server may have filled the last short chunk since the check above.
            return std::mem::replace(generation, count()) != *generation;
        };
        warn_limited!("the guest touched a mapped file past its end, and gets zeroes");
        let is_padded = window.shared.pad(offset).is_ok();
        if let Some(Some(listener)) = window.listener.get() {
            listener.wake();
        }
        *generation += 1;
        is_padded
    }
}

impl DaxWindow {
    fn listen(&self) -> io::Result<Listener> {
        let inotify = Inotify::new()?;
        let shared = self.shared.clone();
        let inotify = self.shared.inotify.get_or_init(|| inotify);
        inotify.listen(
            |task| sandbox::spawn("dax-guard", roles::MAPPER, task),
            move || shared.on_wakeup(),
        )
    }

    fn watch(&self, file: BorrowedFd) -> io::Result<i32> {
        let start = || self.listen().inspect_err(|error| warn_limited!("{error}")).ok();
        self.listener.get_or_init(start);
        let inotify = self.shared.inotify.get().ok_or(Errno::MFILE)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(inotify::add_watch(inotify, path, WatchFlags::MODIFY)?)
    }

    pub fn map(&self, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        if range.is_empty()
            || range.end > self.size()
            || !(range.start | range.end).is_multiple_of(CHUNK)
        {
            return Err(Errno::INVAL.into());
        }
        let shared = &self.shared;
        let mut state = shared.state.lock();
        for offset in range.clone().step_by(CHUNK as usize) {
            shared.forget(&mut state, offset);
        }
        shared.window.map(range.clone(), source)?;
        let Some(Source { file, offset: in_file, writable }) = source else { return Ok(()) };
        let watch = self
            .watch(file)
            .inspect_err(|error| {
                warn_limited!(
                    "can't watch a mapped file, so its truncation would stall the guest: {error}"
                );
            })
            .ok();
        // After the watch, so that no truncation falls between the two.
        let mut left = (rustix::fs::fstat(file)?.st_size as u64)
            .next_multiple_of(page_size())
            .saturating_sub(in_file);
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, writable);
        for offset in range.step_by(CHUNK as usize) {
            let filled = left.min(CHUNK);
            // Linux maps only chunks that it believes to have data, so an empty one has shrunk.
            let chunk = Chunk {
                watch,
                access,
                filled,
                has_shrunk: filled == 0,
                changed: Instant::now(),
                is_padded: false,
            };
            shared.protect_tail(offset, &chunk)?;
            if let Some(watch) = watch {
                state.files.entry(watch).or_default().insert(offset);
            }
            state.chunks.insert(offset, chunk);
            left -= filled;
        }
        state.generation += 1;
        Ok(())
    }
}

#[allow(unsafe_code)]
// SAFETY: this is the range of the window, which `shared` owns and never replaces.
unsafe impl DeviceMemory for DaxWindow {
    fn start(&self) -> usize {
        self.shared.window.start()
    }

    fn size(&self) -> u64 {
        self.shared.window.size()
    }

    /// A device, unlike a vCPU, gets no second try at a page that the file has grown into.
    fn prepare(&self) {
        drop(self.shared.catch_up());
    }
}

fn span(offset: u64) -> Range<u64> {
    offset..offset + CHUNK
}

impl Shared {
    fn forget(&self, state: &mut State, offset: u64) {
        let Some(chunk) = state.chunks.remove(&offset) else { return };
        if chunk.is_padded {
            let _ = self.spare.map(span(offset), None);
        }
        let Some(watch) = chunk.watch else { return };
        if state.files.get_mut(&watch).is_some_and(|all| all.remove(&offset) && all.is_empty()) {
            state.files.remove(&watch);
            let _ = self.inotify.get().map(|inotify| inotify::remove_watch(inotify, watch));
        }
    }

    /// Makes the pages past the end of the file inaccessible.
    fn protect_tail(&self, offset: u64, chunk: &Chunk) -> io::Result<()> {
        match offset + chunk.filled..offset + CHUNK {
            tail if tail.is_empty() => Ok(()),
            tail => self.window.protect(tail, MprotectFlags::empty()),
        }
    }

    /// Finds where a chunk's file ends now, by probing its pages, since no fd is kept.
    fn measure(&self, state: &mut State, offset: u64) -> io::Result<()> {
        let Some(chunk) = state.chunks.get_mut(&offset) else { return Ok(()) };
        if std::mem::take(&mut chunk.is_padded) {
            self.spare.protect(span(offset), chunk.access)?;
            self.window.copy_mapping(span(offset), &self.spare)?;
            self.spare.map(span(offset), None)?;
        }
        self.window.protect(span(offset), chunk.access)?;
        let exists =
            |end: u64| try_read(self.window.start() + (offset + end - 1) as usize, &mut [0]);
        let mut filled = if exists(CHUNK) { CHUNK } else { 0 };
        let mut missing = CHUNK;
        while missing - filled > page_size() {
            let middle = filled.midpoint(missing);
            if exists(middle) {
                filled = middle;
            } else {
                missing = middle;
            }
        }
        state.generation += u64::from(filled > chunk.filled);
        if filled != chunk.filled {
            chunk.has_shrunk = filled < chunk.filled;
            chunk.filled = filled;
            chunk.changed = Instant::now();
        }
        self.protect_tail(offset, chunk)
    }

    fn measure_all(&self, state: &mut State, offsets: impl IntoIterator<Item = u64>) {
        for offset in offsets {
            if let Err(error) = self.measure(state, offset) {
                warn_limited!("can't follow the size of a mapped file: {error}");
            }
        }
    }

    fn measure_short_chunks(&self) {
        let mut state = self.state.lock();
        let short =
            state.chunks.iter().filter(|(_, chunk)| chunk.filled < CHUNK && !chunk.is_padded);
        let offsets: Vec<_> = short.map(|(&offset, _)| offset).collect();
        self.measure_all(&mut state, offsets);
    }

    /// Applies the pending inotify events.
    fn catch_up(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let mut watches = BTreeSet::new();
        let Some(inotify) = self.inotify.get() else { return state };
        inotify.drain(|watch, flags, _| {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                watches.extend(state.files.keys());
            } else {
                watches.insert(watch);
            }
        });
        let files = watches.iter().filter_map(|watch| state.files.get(watch));
        let offsets: Vec<_> = files.flatten().copied().collect();
        self.measure_all(&mut state, offsets);
        state
    }

    /// Applies events and removes expired padding. Returns the time until the next expiry.
    fn on_wakeup(&self) -> Option<Duration> {
        let mut state = self.catch_up();
        if state.padded_until.take_if(|until| *until <= Instant::now()).is_some() {
            let padded = state.chunks.iter().filter(|(_, chunk)| chunk.is_padded);
            let offsets: Vec<_> = padded.map(|(&offset, _)| offset).collect();
            self.measure_all(&mut state, offsets);
        }
        state.padded_until.map(|until| until.saturating_duration_since(Instant::now()))
    }

    /// The chunk that most likely caused a fault: whether it has shrunk, when it changed, and its
    /// offset. A greater tuple is more likely.
    fn suspect(&self) -> Option<(bool, Instant, u64)> {
        let state = self.state.lock();
        let short =
            state.chunks.iter().filter(|(_, chunk)| chunk.filled < CHUNK && !chunk.is_padded);
        short.map(|(&offset, chunk)| (chunk.has_shrunk, chunk.changed, offset)).max()
    }

    /// Maps zero pages past the end of the chunk's file.
    fn pad(&self, offset: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        // Not every change of size has an event.
        self.measure(state, offset)?;
        state.generation += 1;
        if let Some(chunk) = state.chunks.get_mut(&offset).filter(|chunk| chunk.filled < CHUNK) {
            self.spare.copy_mapping(span(offset), &self.window)?;
            chunk.is_padded = true;
            state.padded_until = Some(Instant::now() + PADDING_TIME);
            let tail = offset + chunk.filled..offset + CHUNK;
            self.window.clear(tail, ProtFlags::READ | ProtFlags::WRITE)?;
        }
        Ok(())
    }
}
