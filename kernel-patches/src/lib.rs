//! Kernels for guests and emulated hosts: Ringlet's own, built from the configs and patches beside
//! this crate, and a distribution's, with its modules. Nothing is installed into the system.

mod architecture;
mod cache;
mod debian;
mod distribution;
mod modules;
mod recipe;
mod source;
mod tool;

use std::io;
use std::path::{Path, PathBuf};

pub use architecture::Architecture;
pub use cache::directory as cache_directory;
pub use distribution::{
    distribution, distribution_at_hand, distribution_in, distribution_packages,
};
pub use modules::{Modules, index as module_index, modules, read_module};
pub use recipe::{
    MARKER_SECTION, Progress, build, build_baseline, build_for, build_host, build_host_for,
    build_node, build_unpatched, built, built_for, built_host, built_host_for,
};

/// Why a kernel could not be found or built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("there is nowhere to keep kernels; set HOME or RINGLET_CACHE_DIR")]
    NoCache,
    #[error("{}", path.display())]
    #[non_exhaustive]
    File { path: PathBuf, source: io::Error },
    #[error("`{tool}` is not installed; on Debian it is in the package {package}")]
    #[non_exhaustive]
    MissingTool { tool: &'static str, package: &'static str },
    #[error("{task} failed:\n{output}")]
    #[non_exhaustive]
    Tool { task: String, output: String },
    #[error("can't get the Debian package {package}; run `apt-get update`, or {alternative}")]
    #[non_exhaustive]
    Package { package: String, alternative: &'static str, source: Box<Error> },
    #[error(
        "there is no readable kernel with the drivers for a microVM; install your distribution's, \
         run `ringlet kernel build`, or give one with --kernel"
    )]
    NoKernel,
    #[error(
        "apt knows no kernel to download; run `apt-get update`, or give a kernel with --kernel"
    )]
    NoKernelPackage,
    #[error("{found} is not the source of Linux 6.12.y; give that with --source")]
    #[non_exhaustive]
    WrongSource { found: String },
    #[error("this source does not take these lines of Ringlet's config: {}", lines.join(", "))]
    #[non_exhaustive]
    ConfigDropped { lines: Vec<String> },
    #[error("the kernel {} has no `{name}` driver; use another kernel", kernel.display())]
    #[non_exhaustive]
    MissingModule { kernel: PathBuf, name: String },
}

type Result<T> = std::result::Result<T, Error>;

/// Adds the path of the file to an I/O error.
trait WithPath<T> {
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T> WithPath<T> for io::Result<T> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::File { path: path.into(), source })
    }
}

/// The paths in `directory`, sorted, or none if it can't be read.
fn entries(directory: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(directory) else { return Vec::new() };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
