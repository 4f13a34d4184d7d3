//! `ringlet kernel`.

use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ringlet::kernel::{self, Progress};

/// Progress is a line for every so many files, and a terminal sees each.
const FILES_PER_LINE: u64 = 200;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Build Ringlet's guest kernel into the cache, unless it is there, and print its path
    Build {
        /// Linux 6.12.y as a tarball, a tree or a .deb [default: download Debian's source package]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
        /// Build the kernel for `ringlet emulate --kernel` instead, whose vhost has packed rings
        #[arg(long)]
        host: bool,
    },
    /// Print the path of Ringlet's guest kernel
    Path {
        /// Print that of a distribution's kernel instead, downloading one if need be
        #[arg(long)]
        distribution: bool,
        /// Print that of `ringlet kernel build --host` instead
        #[arg(long, conflicts_with = "distribution")]
        host: bool,
    },
}

pub fn run(action: Action) -> Result<u8> {
    let path = match action {
        Action::Build { source, host } => build(source.as_deref(), host)?,
        Action::Path { distribution: true, .. } => kernel::distribution()?,
        Action::Path { host: true, .. } => kernel::built_host()
            .context("Ringlet's host kernel is not built; run `ringlet kernel build --host`")?,
        Action::Path { .. } => {
            kernel::built().context("Ringlet's kernel is not built; run `ringlet kernel build`")?
        }
    };
    io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(0)
}

fn build(source: Option<&Path>, host: bool) -> Result<PathBuf> {
    let mut files = 0u64;
    let show = |progress: Progress| match progress {
        Progress::Step(step) => tracing::info!("{step}"),
        Progress::Compiling(_) => {
            files += 1;
            if files.is_multiple_of(FILES_PER_LINE) {
                tracing::info!("compiled {files} files");
            } else if io::stderr().is_terminal() {
                // The next line of any kind is longer, and covers this.
                let _ = write!(io::stderr(), "{files} files\r");
            }
        }
        _ => {}
    };
    Ok(if host { kernel::build_host(source, show) } else { kernel::build(source, show) }?)
}
