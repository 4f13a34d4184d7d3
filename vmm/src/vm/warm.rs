//! The cache of snapshots of booted guests, from which warm starts are restored.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ringlet_agent::protocol::{Done, Request};
use ringlet_state::{decode, encode};
use ringlet_virtqueue::Memory;

use super::handle::Vm;
use crate::config::{Cache, Root, VmConfig};
use crate::error::{Error, IoctlError, Result, chain};
use crate::guest::Command;
use crate::snapshot::images::Purpose;
use crate::snapshot::{Snapshot, areas};

/// Each entry takes as much disk space as its guest has used memory.
const MAX_ENTRIES: usize = 8;

/// How long a guest idles before it is saved. Each warm start would repeat the boot's leftover work.
const SETTLE_TIME: Duration = Duration::from_millis(100);
/// That work includes the first report of free pages, which Ringlet's kernel makes after a second.
const SETTLE_TIME_WITH_REPORTS: Duration = Duration::from_millis(1200);
/// The file that lists the snapshot's pages which the guest wrote to during a short command.
const WORKING_SET: &str = "working-set";
/// In the host's pages.
const MAX_WORKING_SET: u64 = 1024;

/// The directory for the snapshot of one config.
#[derive(Clone)]
pub struct CacheEntry(PathBuf);

/// The files that a booted guest has parts of in memory. The agent is a part of this executable.
fn cached_files(config: &VmConfig) -> impl Iterator<Item = &Path> {
    let root = match &config.root {
        Some(Root::Directory(path) | Root::Image(path)) => path,
        _ => Path::new("/"),
    };
    let shares = config.shares.iter().filter(|share| share.cache == Some(Cache::Always));
    (config.payload.kernel.iter().chain(shares.flat_map(|share| &share.path)))
        .chain(config.disks.iter().flat_map(|disk| &disk.path))
        .chain(config.pmem.iter().map(|pmem| &pmem.path))
        .map(|source| &**source)
        .chain([root, Path::new("/proc/self/exe")])
}

impl CacheEntry {
    /// `config` must name its kernel.
    pub fn of(config: &VmConfig) -> Result<Self> {
        let mut key = DefaultHasher::new();
        let mut saved = config.for_snapshot();
        saved.make_paths_absolute();
        encode(&saved).hash(&mut key);
        // A missing file is reported later, when it is opened.
        for file in cached_files(config).flat_map(Path::metadata) {
            (file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec())
                .hash(&mut key);
        }
        Ok(Self(ringlet_kernel::cache_directory()?.join(format!("warm/{:016x}", key.finish()))))
    }

    /// The directory of all entries. It is created now, since Landlock can allow only what exists.
    pub fn directory(&self) -> &Path {
        let directory = self.0.parent().expect("it is in the cache");
        let _ = fs::create_dir_all(directory);
        directory
    }

    pub fn open(&self) -> Option<Snapshot> {
        // The mtime records the last use, for eviction.
        let _ = File::open(&self.0).ok()?.set_modified(SystemTime::now());
        Snapshot::open(&self.0).inspect_err(|error| self.log_rejection(error)).ok()
    }

    /// Copies the pages that the guest is about to write to. Most would otherwise cost two page
    /// faults, since the guest reads them first. Returns false if the working set is not known yet.
    pub fn prefault_working_set(&self, memory: &Memory) -> bool {
        let Ok(ranges) =
            fs::read(self.0.join(WORKING_SET)).and_then(|bytes| decode::<Vec<[u64; 2]>>(&bytes))
        else {
            return false;
        };
        for area in areas(memory, &[]) {
            for &[start, end] in &ranges {
                area.prefault(&(start..end));
            }
        }
        true
    }

    /// Records the pages that a restored guest has written to, once it has ended.
    pub fn record_working_set(&self, memory: &Memory) {
        let ranges: Vec<Range<u64>> =
            areas(memory, &[]).iter().flat_map(|area| area.copied()).flatten().collect();
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>()
            <= MAX_WORKING_SET * ringlet_sys::page_size()
        {
            let ranges: Vec<_> = ranges.into_iter().map(|range| [range.start, range.end]).collect();
            let _ = fs::write(self.0.join(WORKING_SET), encode(&ranges));
        }
    }

    pub fn log_rejection(&self, error: &Error) {
        let cause = if let Error::Restore { source, .. } = error { source.get_ref() } else { None };
        // A new snapshot fixes any other cause, but KVM would refuse the new one too.
        if cause.is_some_and(|cause| cause.is::<IoctlError>()) {
            tracing::warn!("this start isn't warm: {}", chain(error));
        } else {
            tracing::debug!("booting afresh: {}", chain(error));
        }
    }

    /// Saves a guest that has just booted. After a failure, the next start just boots.
    pub fn fill(&self, vm: &Vm) {
        let _ = fs::remove_file(self.0.join(WORKING_SET));
        // This leaves the C library in the guest's page cache, and the agent ready for a command. A
        // root that has no `true` just starts less quickly.
        let _ = Command::new("true").output(vm);
        // Each warm start would otherwise begin by writing back what the boot has changed.
        let _ = vm.connect_to_agent().and_then(|agent| agent.ask::<Done>(&Request::Sync));
        let reports =
            vm.shared.config.lock().balloon.is_some_and(|balloon| balloon.free_page_reporting);
        std::thread::sleep(if reports { SETTLE_TIME_WITH_REPORTS } else { SETTLE_TIME });
        match vm.save(&self.0, None, Purpose::WarmStart) {
            Ok(()) => self.evict(),
            // Another start is saving the same thing.
            Err(Error::Save { source, .. })
                if source.kind() == std::io::ErrorKind::ResourceBusy => {}
            Err(error) => tracing::warn!("the next start won't be warm: {}", chain(&error)),
        }
    }

    /// Removes the least recently used entries.
    fn evict(&self) {
        let entries = self.0.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
        let others = entries.map(|entry| entry.path()).filter(|path| *path != self.0);
        let mut others: Vec<_> = others
            .filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)))
            .collect();
        others.sort();
        for (_, path) in others.into_iter().rev().skip(MAX_ENTRIES - 1) {
            let _ = fs::remove_dir_all(path);
        }
    }
}
