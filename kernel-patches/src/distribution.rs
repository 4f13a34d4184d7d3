//! A distribution's kernel: one that is installed, or one that apt has, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{self, Workspace};
use crate::tool::{self, Tool};
use crate::{Architecture, Error, Result, WithPath, debian, entries, modules};

/// How the names of the packages that hold a kernel's files begin.
const PARTS: [&str; 3] = ["linux-image-", "linux-binary-", "linux-modules-"];
const DEPMOD: Tool = Tool::new("depmod", "kmod");
const CACHE_ENTRY: &str = "distribution";

/// Debian 12's name for Linux 6.12, the name of any later Debian's own kernel, and Ubuntu's.
fn metapackages() -> [String; 3] {
    let name = Architecture::NATIVE.debian_name();
    [&format!("6.12-{name}"), name, "virtual"].map(|flavor| format!("linux-image-{flavor}"))
}

/// The kernel images under `root`, newest first. Arch and Fedora keep one beside its modules, which
/// is readable even where `/boot` isn't.
fn images(root: &Path) -> Vec<PathBuf> {
    let mut images = entries(&root.join("boot"));
    images.retain(|path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz-"))
    });
    let releases = entries(&root.join("lib/modules")).into_iter();
    images.extend(releases.map(|release| release.join("vmlinuz")).filter(|image| image.exists()));
    images.sort_by_key(|path| {
        std::cmp::Reverse(fs::metadata(path).and_then(|metadata| metadata.modified()).ok())
    });
    images
}

/// A readable kernel that has the `drivers`, in the cache or installed, without downloading.
pub fn distribution_at_hand(drivers: &[&str]) -> Option<PathBuf> {
    let cached = cache::directory().ok().map(|cache| cache.join(CACHE_ENTRY));
    let mut roots = cached.into_iter().chain(["/".into()]);
    roots.find_map(|root| distribution_in(&root, Architecture::NATIVE, drivers))
}

/// A readable kernel that has the `drivers`, of those that are installed under `root`.
pub fn distribution_in(
    root: &Path,
    architecture: Architecture,
    drivers: &[&str],
) -> Option<PathBuf> {
    images(root).into_iter().find(|image| {
        Architecture::of_vmlinuz(image) == Some(architecture)
            && matches!(modules(image, drivers), Ok(Some(_)))
    })
}

/// A kernel with the `drivers`, in the cache or installed, or else downloaded.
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

/// The packages that [`distribution`] would download, if this host has the tools for that.
pub fn distribution_packages() -> Result<Vec<String>> {
    debian::APT_CACHE.find().map_err(|_| Error::NoKernel)?;
    let parts_of = |package: &str| {
        let mut parts = debian::dependencies(package).unwrap_or_default();
        parts.retain(|name| PARTS.iter().any(|start| name.starts_with(start)));
        parts
    };
    let mut candidates = metapackages().into_iter().map(|package| parts_of(&package));
    let mut packages = candidates.find(|parts| !parts.is_empty()).ok_or(Error::NoKernelPackage)?;
    for part in parts_of(&packages[0]) {
        if !packages.contains(&part) {
            packages.push(part);
        }
    }
    DEPMOD.find()?;
    Ok(packages)
}

fn fetch(workspace: &Path) -> Result<PathBuf> {
    let root = workspace.join("root");
    for package in distribution_packages()? {
        tracing::info!("downloading {package} into Ringlet's cache, once");
        let file = debian::download(&package, workspace)
            .map_err(debian::unavailable(&package, "give a kernel with --kernel"))?;
        debian::unpack(&file, &root)?;
    }
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib")).with_path(&root)?;
    }
    for release in entries(&root.join("lib/modules")).iter().filter_map(|path| path.file_name()) {
        tool::run("indexing the modules", DEPMOD.command()?.arg("-b").arg(&root).arg(release))?;
    }
    Ok(root)
}
