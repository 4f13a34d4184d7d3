//! The file system daemon.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ringlet_devices::fs::{self, Access, Fs};
use ringlet_vhost_user::daemon::{self, Stop, sandbox};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cache {
    /// Not at all
    #[value(alias = "none")]
    Never,
    /// Names and attributes for a second, and contents until a file is opened again
    Auto,
    /// For good, which suits a directory that only this guest changes
    Always,
}

/// Serves a directory to a VMM over vhost-user, as virtio-fs.
#[derive(clap::Parser)]
#[command(name = "ringlet-vhost-fs")]
struct Arguments {
    #[command(flatten)]
    daemon: daemon::Options,
    /// The directory
    #[arg(long, value_name = "DIR")]
    shared_dir: PathBuf,
    /// How long the guest trusts what it has seen
    #[arg(long, value_enum, default_value = "auto")]
    cache: Cache,
    /// Pass extended attributes through
    #[arg(long)]
    xattr: bool,
    /// Let the guest gather writes in its cache; nobody else should change the files then
    #[arg(long)]
    writeback: bool,
    /// Refuse every change
    #[arg(long, alias = "read-only")]
    readonly: bool,
    /// How the daemon confines itself to the directory
    #[arg(long, value_enum, default_value = "namespace")]
    sandbox: sandbox::Kind,
    /// The most request queues that the VMM may use; each one in use has a thread
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=255))]
    num_queues: u16,
}

fn run(arguments: Arguments, stop: &Stop) -> Result<()> {
    let Arguments { daemon, shared_dir, xattr, writeback, num_queues: queues, .. } = arguments;
    let access = if arguments.readonly { Access::ReadOnly } else { Access::ReadWrite };
    let cache = match arguments.cache {
        Cache::Never => fs::Cache::Never,
        Cache::Auto => fs::Cache::Auto,
        Cache::Always => fs::Cache::Always,
    };
    let options = fs::Options { access, cache, writeback, xattr, queues, ..Default::default() };
    // The guest learns its tag from the VMM.
    let open = |directory: &Path, options| {
        Fs::new("unused", directory, options)
            .with_context(|| format!("can't share {}", shared_dir.display()))
    };

    let mut endpoint = daemon.endpoint()?;
    let mut device = open(&shared_dir, options.clone())?;
    // This reads /proc, so it comes before the sandbox.
    std::sync::LazyLock::force(&ringlet_devices::DEFAULT_POLL);
    let janitor = sandbox::enter(arguments.sandbox, &shared_dir, &mut endpoint)?;
    if janitor.is_some() {
        // The first descriptor would lead back out.
        let descriptor_directory = sandbox::DESCRIPTOR_DIRECTORY;
        device = open("/".as_ref(), fs::Options { descriptor_directory, ..options })?;
    }
    stop.serve([(endpoint, daemon.backend(device, None)?)])
}

fn main() -> ExitCode {
    daemon::main(r#"{"type": "fs", "features": ["separate-options"]}"#, run)
}
