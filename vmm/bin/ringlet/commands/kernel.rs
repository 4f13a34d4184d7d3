//! `ringlet kernel`.

use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ringlet::kernel::{self, Architecture, Progress};

/// A build logs a line after this many files. A terminal also shows a running count.
const FILES_PER_LINE: u64 = 200;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Build Ringlet's guest kernel into the cache, unless it is there, and print its path
    Build {
        /// Linux 6.12.y as a tarball, a tree or a .deb [default: download Debian's source package]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
        /// Build the kernel for `ringlet emulate --kernel` instead, whose vhost has packed virtqueues
        #[arg(long)]
        host: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Print the path of Ringlet's guest kernel
    Path {
        /// Print the path of a distribution's kernel instead, downloading one if need be
        #[arg(long, conflicts_with = "architecture")]
        distribution: bool,
        /// Print the path of the kernel from `ringlet kernel build --host` instead
        #[arg(long, conflicts_with = "distribution")]
        host: bool,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The kernel's architecture: x86_64 or aarch64
    #[arg(long = "arch", value_name = "NAME", default_value = Architecture::NATIVE.name())]
    architecture: Architecture,
}

pub fn run(action: Action) -> Result<u8> {
    let path = match action {
        Action::Build { source, host, target } => {
            build(target.architecture, source.as_deref(), host)?
        }
        Action::Path { distribution: true, .. } => kernel::distribution()?,
        Action::Path { host: true, target, .. } => kernel::built_host_for(target.architecture)
            .context("Ringlet's host kernel is not built; run `ringlet kernel build --host`")?,
        Action::Path { target, .. } => kernel::built_for(target.architecture)
            .context("Ringlet's kernel is not built; run `ringlet kernel build`")?,
    };
    io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(0)
}

fn build(architecture: Architecture, source: Option<&Path>, host: bool) -> Result<PathBuf> {
    let mut files = 0u64;
    let report = |progress: Progress| match progress {
        Progress::Step(step) => tracing::info!("{step}"),
        Progress::Compiling(_) => {
            files += 1;
            if files.is_multiple_of(FILES_PER_LINE) {
                tracing::info!("compiled {files} files");
            } else if io::stderr().is_terminal() {
                // Any later line is longer, and so overwrites this count.
                let _ = write!(io::stderr(), "{files} files\r");
            }
        }
        _ => {}
    };
    Ok(if host {
        kernel::build_host_for(architecture, source, report)
    } else {
        kernel::build_for(architecture, source, report)
    }?)
}
