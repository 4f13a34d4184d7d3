//! `ringlet-vhost-fs`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ringlet_devices::fs::{self, Access, Filter, Fs, IdMap, IdRange, Pattern};
use ringlet_sys::units::{seconds, size};

use crate::daemon::{self, Server, fs_sandbox};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cache {
    /// Not at all
    #[value(alias = "none")]
    Never,
    /// Names and attributes for the timeout, and contents until a file is opened again
    Auto,
    /// Forever, which suits a directory that only this guest changes
    Always,
    /// Until the host or another VM changes it; without Ringlet's guest kernel and VMM, not at all
    Shared,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Owners {
    /// The host gets all that the daemon has the right to set
    Real,
    /// The guest sees all that it sets, and the host gets no setuid bit, device node or capability
    Virtual,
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
    /// How long the guest trusts what it has seen [default: shared, or auto with --timeout or --writeback]
    #[arg(long, value_enum)]
    cache: Option<Cache>,
    /// How long `--cache auto` trusts names and attributes [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Offer the guest a window into which files are mapped, for `mount -o dax` [default size: 1G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    dax: Option<Option<u64>>,
    /// What becomes of the owners and privileges that the guest gives to files
    #[arg(long, value_enum, default_value = "real")]
    owners: Owners,
    /// Map these user IDs into the guest, and no others; may be repeated
    #[arg(long, value_name = "GUEST:HOST:COUNT")]
    uid_map: Vec<IdRange>,
    /// Map these group IDs into the guest, and no others; may be repeated
    #[arg(long, value_name = "GUEST:HOST:COUNT")]
    gid_map: Vec<IdRange>,
    /// Pass extended attributes and ACLs through
    #[arg(long, alias = "posix-acl")]
    xattr: bool,
    /// Let the guest buffer writes in its page cache; nothing else should change the files then
    #[arg(long)]
    writeback: bool,
    /// Refuse every change
    #[arg(long, alias = "read-only")]
    readonly: bool,
    /// Keep the files with such a name from the guest, at any depth; may be repeated
    #[arg(long, value_name = "PATTERN")]
    hide: Vec<Pattern>,
    /// Let a guest migrate to another daemon while it has a write lock, which is free during the downtime
    #[arg(long)]
    allow_lock_gap: bool,
    /// How the daemon makes the directory its root [default: namespace, or none for a user who gets no user namespace]
    #[arg(long, value_enum, conflicts_with = "no_sandbox")]
    sandbox: Option<fs_sandbox::Kind>,
    /// The most request queues that the VMM may use; each one in use has a thread
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=255))]
    num_queues: u16,
}

impl Arguments {
    fn options(&self) -> Result<fs::Options> {
        let implies_auto = self.writeback || self.timeout.is_some();
        let cache = self.cache.unwrap_or(if implies_auto { Cache::Auto } else { Cache::Shared });
        let cache = match (cache, self.timeout) {
            (Cache::Auto, timeout) => fs::Cache::Auto(timeout.unwrap_or(fs::DEFAULT_TIMEOUT)),
            (_, Some(_)) => {
                bail!("only the cache mode auto has a timeout; leave out one or the other")
            }
            (Cache::Never, _) => fs::Cache::Never,
            (Cache::Always, _) => fs::Cache::Always,
            (Cache::Shared, _) => fs::Cache::Shared,
        };
        Ok(fs::Options {
            access: if self.readonly { Access::ReadOnly } else { Access::ReadWrite },
            filter: Filter::hiding(self.hide.clone()),
            cache,
            writeback: self.writeback,
            xattr: self.xattr,
            owners: match self.owners {
                Owners::Real => fs::Owners::Real,
                Owners::Virtual => fs::Owners::Virtual,
            },
            window: self.dax.map(|size| size.unwrap_or(fs::DEFAULT_WINDOW)),
            users: IdMap::new(&self.uid_map).map_err(|cause| anyhow!(cause))?,
            groups: IdMap::new(&self.gid_map).map_err(|cause| anyhow!(cause))?,
            queues: self.num_queues,
            allows_lock_gap: self.allow_lock_gap,
            ..Default::default()
        })
    }
}

fn run(arguments: Arguments, server: &Server) -> Result<()> {
    let Arguments { daemon, shared_dir, .. } = &arguments;
    let cannot_share = || format!("can't share {}", shared_dir.display());
    let options = arguments.options().with_context(cannot_share)?;
    // The guest learns its tag from the VMM.
    let open = |directory: &Path, options| {
        Fs::new("unused", directory, options).with_context(cannot_share)
    };

    let mut endpoint = daemon.endpoint()?;
    let mut device = open(shared_dir, options.clone())?;
    // This reads /proc, so it comes before the sandbox.
    std::sync::LazyLock::force(&ringlet_devices::DEFAULT_POLL);
    let kind = match arguments.sandbox {
        Some(kind) => kind,
        None if daemon.no_sandbox => fs_sandbox::Kind::None,
        None => fs_sandbox::default_kind(shared_dir)?,
    };
    let sandbox = fs_sandbox::enter(kind, shared_dir, &mut endpoint)?;
    if let Some((_socket_remover, mount_table)) = &sandbox {
        // Open the directory again: from the fd that was opened outside the sandbox, `..` would
        // lead out of it.
        let fd_directory = fs_sandbox::FD_DIRECTORY;
        let mount_table = Some(mount_table.clone());
        device = open("/".as_ref(), fs::Options { fd_directory, mount_table, ..options })?;
    }
    server.serve_within(device.rules(), [(endpoint, daemon.backend(device, None)?)])
}

/// Runs the program.
pub fn main() -> ExitCode {
    daemon::main(
        r#"{"type": "fs", "features": ["separate-options"]}"#,
        |arguments| &arguments.daemon,
        run,
    )
}
