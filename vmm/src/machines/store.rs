//! The directory of a user's machines.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ringlet_devices::image::copy_sparse;
use ringlet_sys::sigxfsz;

use super::changes::Applied;
use super::claim::{Claim, is_claimed};
use super::directory::*;
use super::machine::{Access, Machine};
use super::record::{Record, Spec};
use super::server::Request;
use crate::error::{Context, Error, Result, invalid};
use crate::guest::ext4;

const MAX_NAME_LEN: usize = 64;

/// A directory of machines. Any number of threads and processes may use it at once.
#[derive(Clone, Debug)]
pub struct Store(PathBuf);

fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// Creates a file that will hold a guest's secrets.
pub(super) fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// Removes a temporary machine that has stopped, or whose monitor was killed. Returns whether it has.
fn remove_if_abandoned(directory: &Directory) -> bool {
    // A sandboxed monitor can only empty the directory.
    fs::remove_dir(&directory.path).is_ok()
        || Record::read(directory).is_ok_and(|record| record.options.is_temporary)
            && matches!(Claim::try_take(directory), Ok(Some(_claim)) if directory.remove().is_ok())
}

impl Store {
    /// The store that `ringlet` uses: `machines` in `$RINGLET_DATA_DIR`, or else in `ringlet` in the
    /// user's data directory.
    pub fn for_user() -> Result<Self> {
        let Some(data) = ringlet_sys::data_directory() else {
            invalid!("there is no home directory for machines; set RINGLET_DATA_DIR");
        };
        Self::new(data.join("machines"))
    }

    /// The store in `directory`, which the first machine creates.
    pub fn new(directory: impl AsRef<Path>) -> Result<Self> {
        std::path::absolute(directory).map(Self).context("find the machines' directory")
    }

    fn directory(&self, name: &str) -> Result<Directory> {
        if !is_name(name) {
            invalid!(
                "a machine's name has up to {MAX_NAME_LEN} letters, digits and `-._`, and begins with \
                 a letter or a digit, unlike {name:?}"
            );
        }
        Ok(Directory { name: name.into(), path: self.0.join(name) })
    }

    /// The machine with this name.
    pub fn open(&self, name: &str) -> Result<Machine> {
        let directory = self.directory(name)?;
        if !directory.file(LOCK).try_exists().map_err(directory.error("find"))? {
            return Err(Error::NoMachine { name: name.into() });
        }
        Ok(Machine { directory })
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// All machines, by name.
    pub fn list(&self) -> Result<Vec<Machine>> {
        let mut names = self.names().context("list the machines")?;
        names.sort();
        let directories = names.iter().filter_map(|name| self.directory(name).ok());
        let kept =
            directories.filter(|found| !remove_if_abandoned(found) && found.file(LOCK).exists());
        Ok(kept.map(|directory| Machine { directory }).collect())
    }

    /// Makes a directory for a new machine, and removes those that a crash has left.
    fn begin_draft(&self, name: &str) -> io::Result<Claim> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        // No other process may find the new draft before it is claimed.
        let lock = File::options().append(true).create(true).open(self.0.join(".lock"))?;
        lock.lock()?;
        for draft in self.names()?.iter().filter(|name| name.starts_with(DRAFT_PREFIX)) {
            let draft = Directory { name: name.into(), path: self.0.join(draft) };
            if !is_claimed(&draft).unwrap_or(false) {
                let _ = fs::remove_dir_all(draft.path);
            }
        }
        let private = Permissions::from_mode(0o700);
        let mut builder = tempfile::Builder::new();
        let path = builder.prefix(DRAFT_PREFIX).permissions(private).tempdir_in(&self.0)?.keep();
        let own_lock = create_private(&path.join(LOCK))?;
        own_lock.lock()?;
        let mut claim = Claim::with_lock(&Directory { name: name.into(), path }, own_lock.into());
        claim.is_new = true;
        Ok(claim)
    }

    /// Makes a machine from the `record` and from the files that `fill` adds. It gets its name only once
    /// all of it is on the disk.
    fn add(
        &self,
        name: &str,
        record: &Record,
        fill: impl FnOnce(&Directory) -> Result<()>,
    ) -> Result<Claim> {
        let directory = self.directory(name)?;
        let name_in_use = || Error::NameInUse { name: name.into() };
        if directory.path.exists() && !remove_if_abandoned(&directory) {
            return Err(name_in_use());
        }
        let failed = directory.error("create");
        let mut claim = self.begin_draft(name).map_err(&failed)?;
        sigxfsz::blocked_during(|| {
            fill(&claim.directory)?;
            record.write(&claim.directory).map_err(&failed)
        })?;
        match fs::rename(&claim.directory.path, &directory.path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Err(name_in_use()),
            result => result.map_err(&failed),
        }?;
        claim.directory = directory.clone();
        File::open(&self.0).and_then(|store| store.sync_all()).map_err(&failed)?;
        Ok(claim)
    }

    /// Makes a new machine, which is to be [started](Claim::prepare) next.
    pub fn create(&self, name: &str, spec: &Spec) -> Result<Claim> {
        let record = Record::new(spec)?;
        let fill = |draft: &Directory| {
            if let Some(image) = &spec.image_path {
                fs::hard_link(image, draft.file(IMAGE))?;
            }
            if let Some(disk) =
                record.config.scratch_disk().filter(|_| !record.options.is_temporary)
            {
                let file = create_private(&draft.file(DISK))?;
                ext4::format(&file, disk.size, disk.has_journal)?;
                file.sync_all()?;
            }
            Ok(())
        };
        self.add(name, &record, |draft| fill(draft).map_err(draft.error("create")))
    }

    /// Copies a machine, without its published ports and its log. The two then use the same shares.
    ///
    /// If the original runs, this returns a claim whose [start](Claim::prepare) has the copy go on from
    /// this moment, with the same memory and processes. The copy of a stopped machine is stopped.
    pub fn fork(&self, name: &str, new_name: &str) -> Result<Option<Claim>> {
        let original = self.open(name)?;
        let source = &original.directory;
        let record = Record::read(source)?.for_fork()?;
        let failed = source.error("fork");
        let mut has_memory = false;
        let mut claim = self.add(new_name, &record, |draft| {
            Applied::read(source)?.write(draft).map_err(&failed)?;
            if record.options.image.is_some() {
                fs::hard_link(source.file(IMAGE), draft.file(IMAGE)).map_err(&failed)?;
            }
            match original.access()? {
                Access::Running(monitor) => {
                    let saved: Result<(), String> = original.ask(&monitor, &Request::Fork)?;
                    saved.map_err(io::Error::other).map_err(&failed)?;
                    has_memory = true;
                    let memory = draft.file(FORK_MEMORY);
                    fs::rename(source.file(FORK_DRAFT), &memory)
                        .and_then(|()| fs::rename(memory.join(DISK), draft.file(DISK)))
                }
                Access::Stopped(_claim) => File::open(source.file(DISK)).and_then(|disk| {
                    copy_sparse(&disk, disk.metadata()?.len(), &create_private(&draft.file(DISK))?)
                }),
            }
            .and_then(|()| File::open(draft.file(DISK))?.sync_all())
            .map_err(&failed)
        })?;
        claim.is_new = has_memory;
        Ok(has_memory.then_some(claim))
    }
}
