//! The Linux source that a kernel is built from.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::tool::{self, Tool};
use crate::{Error, Result, WithPath, debian, entries};

const PACKAGE: &str = "linux-source-6.12";

pub(crate) enum Source {
    Debian,
    Package(PathBuf),
    Tarball(PathBuf),
    Tree(PathBuf),
}

fn unavailable(error: Error) -> Error {
    debian::unavailable(PACKAGE, "give a tarball or tree of Linux 6.12.y with --source")(error)
}

impl Source {
    /// Tells the kind of source from the file's content. No path means Debian's package.
    pub(crate) fn new(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::Debian) };
        let path = path.canonicalize().with_path(path)?;
        if path.is_dir() {
            check_version(&path, &path)?;
            return Ok(Self::Tree(path));
        }
        let mut magic = Vec::new();
        File::open(&path).and_then(|file| file.take(7).read_to_end(&mut magic)).with_path(&path)?;
        Ok(if magic == b"!<arch>" { Self::Package(path) } else { Self::Tarball(path) })
    }

    /// Feeds `hash` something that changes whenever the source does.
    pub(crate) fn identify(&self, hash: &mut Sha256) -> Result<()> {
        match self {
            Self::Debian => hash.update(debian::file_name(PACKAGE).map_err(unavailable)?),
            Self::Package(file) | Self::Tarball(file) => {
                hash.update(fs::read(file).with_path(file)?)
            }
            Self::Tree(tree) => identify_tree(tree, hash)?,
        }
        Ok(())
    }

    /// Unpacks or copies the source into `workspace`, and returns the tree, which may be patched.
    pub(crate) fn unpack(&self, workspace: &Path) -> Result<PathBuf> {
        let tree = workspace.join("linux");
        match self {
            Self::Debian => {
                let package = debian::download(PACKAGE, workspace).map_err(unavailable)?;
                return Self::Package(package).unpack(workspace);
            }
            Self::Package(package) => {
                let contents = workspace.join("package");
                debian::unpack(package, &contents)?;
                let tarball = contents.join(format!("usr/src/{PACKAGE}.tar.xz"));
                if !tarball.exists() {
                    return Err(Error::WrongSource { found: package.display().to_string() });
                }
                return Self::Tarball(tarball).unpack(workspace);
            }
            Self::Tarball(tarball) => {
                fs::create_dir(&tree).with_path(&tree)?;
                let mut tar = Tool::new("tar", "tar").command()?;
                tar.args(["--strip-components=1", "--no-same-owner", "-xf"]).arg(tarball);
                tool::run("unpacking the source", tar.current_dir(&tree))?;
                check_version(&tree, tarball)?;
            }
            Self::Tree(original) => {
                fs::create_dir(&tree).with_path(&tree)?;
                let parts = entries(original).into_iter().filter(|path| !path.ends_with(".git"));
                let mut copy = Tool::new("cp", "coreutils").command()?;
                copy.args(["-RP", "--reflink=auto", "-t"]).arg(&tree).args(parts);
                tool::run("copying the source", &mut copy)?;
            }
        }
        Ok(tree)
    }
}

fn identify_tree(directory: &Path, hash: &mut Sha256) -> Result<()> {
    for path in entries(directory).into_iter().filter(|path| !path.ends_with(".git")) {
        let file = fs::symlink_metadata(&path).with_path(&path)?;
        hash.update(format!("{path:?} {} {}.{}", file.len(), file.mtime(), file.mtime_nsec()));
        if file.is_dir() {
            identify_tree(&path, hash)?;
        }
    }
    Ok(())
}

fn check_version(tree: &Path, origin: &Path) -> Result<()> {
    let makefile = fs::read_to_string(tree.join("Makefile")).unwrap_or_default();
    let value = |name| makefile.lines().find_map(|line| line.strip_prefix(name));
    let found = match (value("VERSION = "), value("PATCHLEVEL = ")) {
        (Some("6"), Some("12")) => return Ok(()),
        (Some(major), Some(minor)) => format!("{} (Linux {major}.{minor})", origin.display()),
        _ => origin.display().to_string(),
    };
    Err(Error::WrongSource { found })
}
