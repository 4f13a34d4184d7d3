//! Keeps a guest going when the host truncates a file that the guest has mapped.
//!
//! KVM takes a page past the end of a file for one that is slow to arrive, and has the guest try
//! again for ever. So those pages are made inaccessible, which stops the vCPU instead. KVM doesn't
//! say where. The likeliest places get pages of zeroes, one by one, until the vCPU goes on. These
//! stay only for a moment, since the file may grow again.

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
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{DeviceMemory, try_read};
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::mm::{MprotectFlags, ProtFlags};

const PAGE: u64 = 4096;
/// How long zeroes stay after the vCPU last needed any.
const COVER_TIME: Duration = Duration::from_millis(50);

/// Looks after all of a machine's windows.
#[derive(Default)]
pub struct Guard {
    windows: Mutex<Vec<Weak<GuardedWindow>>>,
}

/// A window whose files may shrink.
pub struct GuardedWindow {
    /// Started by the first mapping, since most windows never get one.
    listener: OnceLock<Option<Listener>>,
    shared: Arc<Shared>,
}

struct Shared {
    window: Window,
    /// Has a chunk's real mapping while zeroes cover a part of it.
    spare: Window,
    inotify: OnceLock<Inotify>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By their offset.
    chunks: HashMap<u64, Chunk>,
    /// The offsets of the chunks of each watched file.
    files: HashMap<i32, BTreeSet<u64>>,
    covered_until: Option<Instant>,
    /// Counts the times that pages became accessible.
    openings: u64,
}

struct Chunk {
    watch: Option<i32>,
    access: MprotectFlags,
    /// How much of it the file fills, in whole pages.
    filled: u64,
    has_shrunk: bool,
    changed: Instant,
    is_covered: bool,
}

impl Guard {
    pub fn new_window(&self, size: u64) -> io::Result<Arc<GuardedWindow>> {
        let (window, spare, inotify) = (Window::new(size)?, Window::new(size)?, OnceLock::new());
        let shared = Arc::new(Shared { window, spare, inotify, state: Mutex::default() });
        let window = Arc::new(GuardedWindow { listener: OnceLock::new(), shared });
        let mut windows = self.windows.lock();
        windows.retain(|it| it.strong_count() > 0);
        windows.push(Arc::downgrade(&window));
        Ok(window)
    }

    /// Called when a vCPU has touched an inaccessible page. Returns whether it should try again.
    /// `openings` is that vCPU's own, and starts at 0.
    pub fn mend(&self, openings: &mut u64) -> bool {
        let windows = self.windows.lock();
        let windows: Vec<_> = windows.iter().filter_map(Weak::upgrade).collect();
        let count = || windows.iter().map(|it| it.shared.catch_up().openings).sum();
        // The file may have grown, or another vCPU may have had the same trouble.
        if std::mem::replace(openings, count()) != *openings {
            return true;
        }
        // A file on a network file system grows without an event.
        windows.iter().for_each(|window| window.shared.measure_short_chunks());
        if std::mem::replace(openings, count()) != *openings {
            return true;
        }
        let suspects = windows.iter().filter_map(|it| Some((it.shared.suspect()?, it)));
        let Some(((.., offset), window)) = suspects.max_by_key(|(suspect, _)| *suspect) else {
            return false;
        };
        warn_limited!("the guest touched a mapped file past its end, and gets zeroes");
        let is_covered = window.shared.cover(offset).is_ok();
        if let Some(Some(listener)) = window.listener.get() {
            listener.wake();
        }
        *openings += 1;
        is_covered
    }
}

impl GuardedWindow {
    fn listen(&self) -> io::Result<Listener> {
        let (inotify, shared) = (Inotify::new()?, self.shared.clone());
        let inotify = self.shared.inotify.get_or_init(|| inotify);
        inotify
            .listen(|task| sandbox::spawn("dax-guard", roles::MAPPER, task), move || shared.tend())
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
        let (shared, mut state) = (&self.shared, self.shared.state.lock());
        range.clone().step_by(CHUNK as usize).for_each(|offset| shared.forget(&mut state, offset));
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
            .next_multiple_of(PAGE)
            .saturating_sub(in_file);
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, writable);
        for offset in range.step_by(CHUNK as usize) {
            let (filled, changed) = (left.min(CHUNK), Instant::now());
            // Linux maps no chunk that it doesn't believe to have data.
            let chunk = Chunk {
                watch,
                access,
                filled,
                has_shrunk: filled == 0,
                changed,
                is_covered: false,
            };
            shared.close_tail(offset, &chunk)?;
            watch.into_iter().for_each(|it| _ = state.files.entry(it).or_default().insert(offset));
            state.chunks.insert(offset, chunk);
            left -= filled;
        }
        state.openings += 1;
        Ok(())
    }
}

#[allow(unsafe_code)]
// SAFETY: this is the range of the window, which `shared` owns and never replaces.
unsafe impl DeviceMemory for GuardedWindow {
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
        if chunk.is_covered {
            let _ = self.spare.map(span(offset), None);
        }
        let Some(watch) = chunk.watch else { return };
        if state.files.get_mut(&watch).is_some_and(|all| all.remove(&offset) && all.is_empty()) {
            state.files.remove(&watch);
            let _ = self.inotify.get().map(|inotify| inotify::remove_watch(inotify, watch));
        }
    }

    fn close_tail(&self, offset: u64, chunk: &Chunk) -> io::Result<()> {
        match offset + chunk.filled..offset + CHUNK {
            tail if tail.is_empty() => Ok(()),
            tail => self.window.protect(tail, MprotectFlags::empty()),
        }
    }

    /// Finds where a chunk's file ends now, by trying its pages, since no descriptor is kept.
    fn measure(&self, state: &mut State, offset: u64) -> io::Result<()> {
        let Some(chunk) = state.chunks.get_mut(&offset) else { return Ok(()) };
        if std::mem::take(&mut chunk.is_covered) {
            self.spare.protect(span(offset), chunk.access)?;
            self.window.copy_mapping(span(offset), &self.spare)?;
            self.spare.map(span(offset), None)?;
        }
        self.window.protect(span(offset), chunk.access)?;
        let exists =
            |end: u64| try_read(self.window.start() + (offset + end - 1) as usize, &mut [0]);
        let (mut filled, mut missing) = (if exists(CHUNK) { CHUNK } else { 0 }, CHUNK);
        while missing - filled > PAGE {
            let middle = filled.midpoint(missing);
            *if exists(middle) { &mut filled } else { &mut missing } = middle;
        }
        state.openings += u64::from(filled > chunk.filled);
        if filled != chunk.filled {
            (chunk.has_shrunk, chunk.filled, chunk.changed) =
                (filled < chunk.filled, filled, Instant::now());
        }
        self.close_tail(offset, chunk)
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
            state.chunks.iter().filter(|(_, chunk)| chunk.filled < CHUNK && !chunk.is_covered);
        let offsets: Vec<_> = short.map(|(&offset, _)| offset).collect();
        self.measure_all(&mut state, offsets);
    }

    /// Takes in the changes to files so far.
    fn catch_up(&self) -> parking_lot::MutexGuard<'_, State> {
        let (mut state, mut watches) = (self.state.lock(), BTreeSet::new());
        let Some(inotify) = self.inotify.get() else { return state };
        inotify.drain(|watch, flags, _| match flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            true => watches.extend(state.files.keys()),
            false => _ = watches.insert(watch),
        });
        let files = watches.iter().filter_map(|watch| state.files.get(watch));
        let offsets: Vec<_> = files.flatten().copied().collect();
        self.measure_all(&mut state, offsets);
        state
    }

    /// Returns how soon to be called again, if nothing happens.
    fn tend(&self) -> Option<Duration> {
        let mut state = self.catch_up();
        if state.covered_until.take_if(|until| *until <= Instant::now()).is_some() {
            let covered = state.chunks.iter().filter(|(_, chunk)| chunk.is_covered);
            let offsets: Vec<_> = covered.map(|(&offset, _)| offset).collect();
            self.measure_all(&mut state, offsets);
        }
        state.covered_until.map(|until| until.saturating_duration_since(Instant::now()))
    }

    /// The chunk whose inaccessible pages the guest most likely touched, after how likely that is.
    fn suspect(&self) -> Option<(bool, Instant, u64)> {
        let state = self.state.lock();
        let closed = state.chunks.iter().filter(|(_, it)| it.filled < CHUNK && !it.is_covered);
        closed.map(|(&offset, chunk)| (chunk.has_shrunk, chunk.changed, offset)).max()
    }

    fn cover(&self, offset: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        // Not every change of size has an event.
        self.measure(state, offset)?;
        state.openings += 1;
        if let Some(chunk) = state.chunks.get_mut(&offset).filter(|chunk| chunk.filled < CHUNK) {
            self.spare.copy_mapping(span(offset), &self.window)?;
            (chunk.is_covered, state.covered_until) = (true, Some(Instant::now() + COVER_TIME));
            let tail = offset + chunk.filled..offset + CHUNK;
            self.window.clear(tail, ProtFlags::READ | ProtFlags::WRITE)?;
        }
        Ok(())
    }
}
