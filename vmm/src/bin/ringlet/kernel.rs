//! `ringlet kernel`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use ringlet::kernel::{self, Progress};

/// Without a terminal, progress is a line for every so many files.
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
    let style = ProgressStyle::with_template("{spinner} [{elapsed}] {pos} files {wide_msg}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let show = |progress: Progress| match progress {
        Progress::Step(step) => {
            bar.enable_steady_tick(Duration::from_millis(200));
            bar.suspend(|| tracing::info!("{step}"));
        }
        Progress::Compiling(file) => {
            bar.inc(1);
            bar.set_message(file.to_owned());
            if bar.is_hidden() && bar.position().is_multiple_of(FILES_PER_LINE) {
                tracing::info!("compiled {} files", bar.position());
            }
        }
        _ => {}
    };
    let built = if host { kernel::build_host(source, show) } else { kernel::build(source, show) };
    bar.finish_and_clear();
    Ok(built?)
}
