//! A distribution's kernel: one that is installed, or Debian's, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{self, Workspace};
use crate::tool::{self, Tool};
use crate::{At, Result, debian, entries, modules};

/// Debian 12's name for Linux 6.12, then the name of any later Debian's own kernel.
const PACKAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
const CACHE_ENTRY: &str = "distribution";

/// The kernel images under `root`, newest first.
fn images(root: &Path) -> Vec<PathBuf> {
    let mut images = entries(&root.join("boot"));
    images.retain(|path| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"vmlinuz-"))
    });
    images.sort_by_key(|path| {
        std::cmp::Reverse(fs::metadata(path).and_then(|it| it.modified()).ok())
    });
    images
}

/// A kernel with the `drivers` that needs no download.
pub fn distribution_at_hand(drivers: &[&str]) -> Option<PathBuf> {
    let cached = cache::directory().ok().map(|cache| cache.join(CACHE_ENTRY));
    let mut candidates = cached.into_iter().chain(["/".into()]).flat_map(|root| images(&root));
    candidates.find(|image| matches!(modules(image, drivers), Ok(Some(_))))
}

/// A kernel with the `drivers`, downloaded if none is at hand.
pub fn distribution(drivers: &[&str]) -> Result<PathBuf> {
    if let Some(image) = distribution_at_hand(drivers) {
        return Ok(image);
    }
    let cache = cache::directory()?;
    let (workspace, entry) = (Workspace::acquire(&cache, "download")?, cache.join(CACHE_ENTRY));
    if images(&entry).is_empty() {
        let root = fetch(workspace.path())?;
        let _ = fs::remove_dir_all(&entry);
        fs::rename(root, &entry).at(&entry)?;
    }
    images(&entry).into_iter().next().ok_or(std::io::ErrorKind::NotFound.into()).at(&entry)
}

fn fetch(workspace: &Path) -> Result<PathBuf> {
    let depmod = Tool("depmod", "kmod");
    let unavailable =
        debian::unavailable(PACKAGES[0], "install a kernel that is readable in /boot");
    let package = debian::dependency_of(PACKAGES[0])
        .or_else(|error| debian::dependency_of(PACKAGES[1]).map_err(|_| error))
        .map_err(&unavailable)?;
    depmod.find()?;
    tracing::info!("downloading {package} into Ringlet's cache, once");
    let root = workspace.join("root");
    debian::unpack(&debian::download(&package, workspace).map_err(&unavailable)?, &root)?;
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib")).at(&root)?;
    }
    for release in entries(&root.join("lib/modules")).iter().filter_map(|it| it.file_name()) {
        tool::run("indexing the modules", depmod.command()?.arg("-b").arg(&root).arg(release))?;
    }
    Ok(root)
}
