//! The cache of booted guests, from which warm starts go on.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ringlet_state::{decode, encode};
use ringlet_virtqueue::Memory;

use crate::config::{Init, SavedConfig, VmConfig};
use crate::error::chain;
use crate::machine::IoctlError;
use crate::snapshot::images::Purpose;
use crate::snapshot::{Snapshot, areas};
use crate::{Cache, Error, Result, Root, Vm};

/// Each takes as much room as its guest has used.
const MAX_ENTRIES: usize = 8;

/// What is left of a boot's work would otherwise be done again at each start.
const SETTLING: Duration = Duration::from_millis(100);
/// That includes the first report of free pages, which Ringlet's kernel makes after a second.
const SETTLING_WITH_REPORTS: Duration = Duration::from_millis(1200);
/// Lists the snapshot's pages that a short command had the guest write to.
const WORKING_SET: &str = "working-set";
const MAX_WORKING_SET: u64 = 4 << 20;

/// The place for the snapshot of one configuration.
#[derive(Clone)]
pub struct Entry(PathBuf);

/// The files of which a booted guest remembers something. Ringlet's own program has the agent.
fn remembered(config: &VmConfig) -> impl Iterator<Item = &Path> {
    let root = match &config.init {
        Init::Agent(Root::Directory(path) | Root::Image(path)) => path,
        _ => Path::new("/"),
    };
    let shares = config.shares.iter().filter(|it| it.cache == Some(Cache::Always));
    (config.kernel.iter().chain(shares.map(|it| &it.path)))
        .chain(config.disks.iter().map(|it| &it.path))
        .chain(config.pmem.iter().map(|it| &it.path))
        .map(|it| &**it)
        .chain([root, Path::new("/proc/self/exe")])
}

impl Entry {
    /// `config` must have its kernel.
    pub fn of(config: &VmConfig) -> Result<Self> {
        let mut key = DefaultHasher::new();
        let mut anchored = config.clone();
        anchored.anchor_paths();
        encode(&SavedConfig::new(&anchored)).hash(&mut key);
        // One that is missing is refused when it is opened.
        for it in remembered(config).flat_map(Path::metadata) {
            (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()).hash(&mut key);
        }
        Ok(Self(ringlet_kernel::cache_directory()?.join(format!("warm/{:016x}", key.finish()))))
    }

    /// Where all entries are. It is made now, since a sandbox can allow only what exists.
    pub fn directory(&self) -> &Path {
        let directory = self.0.parent().expect("it is in the cache");
        let _ = fs::create_dir_all(directory);
        directory
    }

    pub fn open(&self) -> Option<Snapshot> {
        // The time tells which entries are least missed.
        let _ = File::open(&self.0).ok()?.set_modified(SystemTime::now());
        Snapshot::open(&self.0).inspect_err(|error| self.reject(error)).ok()
    }

    /// Copies the pages that the guest is about to write to. Most of them would cost it two exits,
    /// since it reads them first. Returns false if they are not known yet.
    pub fn prefetch(&self, memory: &Memory) -> bool {
        let Ok(ranges) =
            fs::read(self.0.join(WORKING_SET)).and_then(|it| decode::<Vec<[u64; 2]>>(&it))
        else {
            return false;
        };
        for area in areas(memory, &[]) {
            ranges.iter().for_each(|&[start, end]| area.copy_ahead(&(start..end)));
        }
        true
    }

    /// Notes those pages, once a restored guest has ended.
    pub fn learn(&self, memory: &Memory) {
        let ranges: Vec<Range<u64>> =
            areas(memory, &[]).iter().flat_map(|it| it.copied()).flatten().collect();
        if ranges.iter().map(|it| it.end - it.start).sum::<u64>() <= MAX_WORKING_SET {
            let ranges: Vec<_> = ranges.into_iter().map(|it| [it.start, it.end]).collect();
            let _ = fs::write(self.0.join(WORKING_SET), encode(&ranges));
        }
    }

    pub fn reject(&self, error: &Error) {
        let cause = if let Error::Restore { source, .. } = error { source.get_ref() } else { None };
        // A new snapshot cures all else, but KVM would refuse that one too.
        if cause.is_some_and(|cause| cause.is::<IoctlError>()) {
            tracing::warn!("this start isn't warm: {}", chain(error));
        } else {
            tracing::debug!("booting afresh: {}", chain(error));
        }
    }

    /// Saves a guest that has just booted. A failure only costs the next start its time.
    pub fn fill(&self, vm: &Vm) {
        let _ = fs::remove_file(self.0.join(WORKING_SET));
        let reports =
            vm.shared.config.lock().balloon.is_some_and(|it| it.options.free_page_reporting);
        std::thread::sleep(if reports { SETTLING_WITH_REPORTS } else { SETTLING });
        match vm.save(&self.0, None, Purpose::WarmStart) {
            Ok(()) => self.evict(),
            // Another start has just the same to save.
            Err(Error::Save { source, .. })
                if source.kind() == std::io::ErrorKind::ResourceBusy => {}
            Err(error) => tracing::warn!("the next start won't be warm: {}", chain(&error)),
        }
    }

    fn evict(&self) {
        let entries = self.0.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
        let others = entries.map(|it| it.path()).filter(|it| *it != self.0);
        let mut others: Vec<_> =
            others.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it))).collect();
        others.sort();
        for (_, path) in others.into_iter().rev().skip(MAX_ENTRIES - 1) {
            let _ = fs::remove_dir_all(path);
        }
    }
}
