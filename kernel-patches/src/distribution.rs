//! A distribution's kernel: one that is installed, or Debian's, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{self, Workspace};
use crate::tool::{self, Tool};
use crate::{Result, WithPath, debian, entries, modules};

/// Debian 12's name for Linux 6.12, then the name of any later Debian's own kernel.
const PACKAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
const CACHE_ENTRY: &str = "distribution";

/// The kernel images under `root`, newest first.
fn images(root: &Path) -> Vec<PathBuf> {
    let mut images = entries(&root.join("boot"));
    images.retain(|path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz-"))
    });
    images.sort_by_key(|path| {
        std::cmp::Reverse(fs::metadata(path).and_then(|metadata| metadata.modified()).ok())
    });
    images
}

/// A kernel that has the `drivers`, from the cache or `/boot`, without downloading.
pub fn distribution_at_hand(drivers: &[&str]) -> Option<PathBuf> {
    let cached = cache::directory().ok().map(|cache| cache.join(CACHE_ENTRY));
    let mut candidates = cached.into_iter().chain(["/".into()]).flat_map(|root| images(&root));
    candidates.find(|image| matches!(modules(image, drivers), Ok(Some(_))))
}

/// A kernel with the `drivers`, from the cache or `/boot`, or else downloaded.
pub fn distribution(drivers: &[&str]) -> Result<PathBuf> {
    if let Some(image) = distribution_at_hand(drivers) {
        return Ok(image);
    }
    let cache = cache::directory()?;
    let workspace = Workspace::acquire(&cache, "download")?;
    let entry = cache.join(CACHE_ENTRY);
    // Another process may have downloaded the kernel while this one waited for the lock.
    if images(&entry).is_empty() {
        let root = fetch(workspace.path())?;
        let _ = fs::remove_dir_all(&entry);
        fs::rename(root, &entry).with_path(&entry)?;
    }
    images(&entry).into_iter().next().ok_or(std::io::ErrorKind::NotFound.into()).with_path(&entry)
}

fn fetch(workspace: &Path) -> Result<PathBuf> {
    let depmod = Tool::new("depmod", "kmod");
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
        std::os::unix::fs::symlink("usr/lib", root.join("lib")).with_path(&root)?;
    }
    for release in entries(&root.join("lib/modules")).iter().filter_map(|path| path.file_name()) {
        tool::run("indexing the modules", depmod.command()?.arg("-b").arg(&root).arg(release))?;
    }
    Ok(root)
}
