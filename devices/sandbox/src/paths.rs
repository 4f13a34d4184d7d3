//! Restricts the paths that a thread may open, with Landlock.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr,
};
use rustix::fs::{Mode, OFlags};

/// Later ABI versions add ioctls on devices, which seccomp already restricts.
const LANDLOCK_ABI: ABI = ABI::V3;

/// What may be done with a file, or with everything below a directory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Reading the names in directories.
    List,
    /// Listing directories and reading files.
    Read,
    /// Removing files, and nothing else.
    Remove,
    /// Everything except executing files.
    Write,
}

/// Grants an [`Access`] to one file, or to one directory tree.
#[derive(Clone, Debug)]
pub struct Rule(Target, Access);

#[derive(Clone, Debug)]
enum Target {
    Path(PathBuf),
    Open(Arc<OwnedFd>),
}

impl Rule {
    /// A rule for `path`. It grants nothing if the path doesn't exist when the rule is applied.
    pub fn new(path: impl Into<PathBuf>, access: Access) -> Self {
        Self(Target::Path(path.into()), access)
    }

    /// A rule for a file or directory that is already open.
    pub fn for_open(file: Arc<OwnedFd>, access: Access) -> Self {
        Self(Target::Open(file), access)
    }

    /// Allows removing the file at `path`. Landlock can grant that only for the file's whole
    /// directory.
    pub fn to_remove(path: &Path) -> Self {
        Self::new(path.with_file_name("."), Access::Remove)
    }

    fn open(&self) -> io::Result<Option<Arc<OwnedFd>>> {
        match &self.0 {
            Target::Open(file) => Ok(Some(file.clone())),
            Target::Path(path) => {
                match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                    Ok(file) => Ok(Some(file.into())),
                    Err(errno) => {
                        ringlet_sys::resource_exhaustion(&errno.into()).map_or(Ok(None), Err)
                    }
                }
            }
        }
    }

    fn rights(&self) -> BitFlags<AccessFs> {
        match self.1 {
            Access::List => AccessFs::ReadDir.into(),
            Access::Read => AccessFs::ReadDir | AccessFs::ReadFile,
            Access::Remove => AccessFs::RemoveFile.into(),
            Access::Write => AccessFs::from_all(LANDLOCK_ABI) & !AccessFs::Execute,
        }
    }
}

/// Whether the host has Landlock ABI 2 (Linux 5.19) or later. ABI 1 forbids moving any file to
/// another directory, which would break shares.
pub fn has_landlock() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::Refer).is_ok()
}

/// Applies `rules` to the calling thread. The caller must keep the returned fds open: rules are
/// tied to inodes, and 9p and procfs give a file a new inode once nothing has it open.
pub(crate) fn restrict(rules: &[Rule]) -> io::Result<Vec<Arc<OwnedFd>>> {
    if !has_landlock() {
        return Ok(Vec::new());
    }
    let mut open = Vec::new();
    for rule in rules {
        if let Some(file) = rule.open()? {
            open.push((file, rule.rights()));
        }
    }
    let apply = || {
        let rules = open.iter().map(|(file, rights)| Ok(PathBeneath::new(file, *rights)));
        let ruleset =
            Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK_ABI))?.create()?;
        ruleset.add_rules::<_, _, _, landlock::RulesetError>(rules)?.restrict_self()
    };
    apply().map_err(io::Error::other)?;
    Ok(open.into_iter().map(|(file, _)| file).collect())
}
