//! The paths that a thread may open, through Landlock.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr,
};
use rustix::fs::{Mode, OFlags};

/// Later versions add devices' ioctls, which seccomp covers.
const VERSION: ABI = ABI::V3;

/// What may be done with a file, or with everything below a directory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Reading the names in directories.
    List,
    /// That, and reading files.
    Read,
    /// Removing files, and nothing else.
    Remove,
    /// All but running programs.
    Write,
}

/// Allows something at one place.
#[derive(Clone, Debug)]
pub struct Rule(Place, Access);

#[derive(Clone, Debug)]
enum Place {
    Path(PathBuf),
    Open(Arc<OwnedFd>),
}

impl Rule {
    /// A path that doesn't exist when the rule is applied allows nothing.
    pub fn new(path: impl Into<PathBuf>, access: Access) -> Self {
        Self(Place::Path(path.into()), access)
    }

    /// A rule for a file or directory that is already open.
    pub fn for_open(file: Arc<OwnedFd>, access: Access) -> Self {
        Self(Place::Open(file), access)
    }

    /// Lets the file at `path` be removed, which Landlock grants only for its whole directory.
    pub fn to_remove(path: &Path) -> Self {
        Self::new(path.with_file_name("."), Access::Remove)
    }

    fn open(&self) -> io::Result<Option<Arc<OwnedFd>>> {
        match &self.0 {
            Place::Open(file) => Ok(Some(file.clone())),
            Place::Path(path) => {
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
            Access::Write => AccessFs::from_all(VERSION) & !AccessFs::Execute,
        }
    }
}

/// Whether the host has the Landlock of Linux 5.19. The first version forbade every move of a file
/// to another directory, which would break shares.
pub fn has_landlock() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::Refer).is_ok()
}

/// Returns descriptors to keep, since 9p and procfs give a file a new inode once nobody has it open.
pub(crate) fn restrict(rules: &[Rule]) -> io::Result<Vec<Arc<OwnedFd>>> {
    if !has_landlock() {
        return Ok(Vec::new());
    }
    let mut open = Vec::new();
    for rule in rules {
        open.extend(rule.open()?.map(|file| (file, rule.rights())));
    }
    let apply = || {
        let rules = open.iter().map(|(file, rights)| Ok(PathBeneath::new(file, *rights)));
        let ruleset = Ruleset::default().handle_access(AccessFs::from_all(VERSION))?.create()?;
        ruleset.add_rules::<_, _, _, landlock::RulesetError>(rules)?.restrict_self()
    };
    apply().map_err(io::Error::other)?;
    Ok(open.into_iter().map(|(file, _)| file).collect())
}
