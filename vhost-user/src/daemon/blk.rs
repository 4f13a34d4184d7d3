//! `ringlet-vhost-blk`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ringlet_devices::block::{self, Block, DiskFormat, FlushHistory};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_sys::retry_while_busy;

use crate::backend::{Backend, JournalFile};
use crate::daemon::rate_limit::RateLimitFlags;
use crate::daemon::{self, Server};

/// How long to wait for the image's lock. A killed daemon holds the lock until the kernel has
/// finished its last writes.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves a raw or qcow2 disk image to a VMM over vhost-user.
#[derive(clap::Parser)]
#[command(name = "ringlet-vhost-blk")]
struct Arguments {
    #[command(flatten)]
    daemon: daemon::Options,
    /// The image or block device
    #[arg(long, value_name = "PATH")]
    blk_file: PathBuf,
    /// Refuse writes, and share the image with other readers
    #[arg(long, alias = "readonly")]
    read_only: bool,
    /// Bypass the host's page cache
    #[arg(long)]
    direct: bool,
    /// The image's format [default: qcow2 if its name ends in .qcow2, else raw unless it looks like another]
    #[arg(long, value_name = "raw|qcow2", value_parser = ["raw", "qcow2"], hide_possible_values = true)]
    image_type: Option<String>,
    /// Open the backing files that a qcow2 image names
    #[arg(long)]
    backing_files: bool,
    /// Lock the image only when the guest arrives, since it is yet to migrate from another daemon
    #[arg(long)]
    incoming: bool,
    #[command(flatten)]
    rate_limit: RateLimitFlags,
    /// The serial number, of at most 20 bytes [default: one from the image's device and inode]
    #[arg(long, value_name = "TEXT")]
    serial: Option<String>,
    /// The most queues that the VMM may use; each one in use has a thread
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    num_queues: u16,
    /// Where to record requests in flight, for a restart [default: SOCKET.journal]
    #[arg(long, value_name = "PATH")]
    journal: Option<PathBuf>,
}

fn run(arguments: Arguments, server: &Server) -> Result<()> {
    let Arguments { daemon, blk_file, read_only, direct, image_type, .. } = arguments;
    let endpoint = daemon.endpoint()?;
    let journal = arguments.journal.or(endpoint.journal_path());
    let follows_crash = journal.as_ref().is_some_and(|path| path.exists());

    let is_qcow2 =
        image_type.as_ref().map_or(DiskFormat::is_named_qcow2(&blk_file), |name| name == "qcow2");
    let options = ImageOptions {
        read_only,
        direct,
        raw: true,
        starts_released: arguments.incoming,
        ..Default::default()
    };
    let unusable = || format!("can't use {}", blk_file.display());
    let timeout = if follows_crash { LOCK_TIMEOUT } else { Duration::ZERO };
    let image = retry_while_busy(timeout, || Ok(Image::open(&blk_file, options)?));
    let image = image.with_context(unusable)?;
    let queues = arguments.num_queues;
    let journal = journal.map(|path| daemon::open_journal(&path, queues.into())).transpose()?;
    // Check the format only on the first start. After a restart the guest must get its disk back,
    // even if it has written something that looks like a qcow2 header.
    if !journal.as_ref().is_some_and(|journal| journal.is_of_image(image.metadata_at_open())) {
        if image_type.is_none() && !is_qcow2 {
            image.check_format().with_context(unusable)?;
        }
        if let Some(journal) = &journal {
            journal.set_image(image.metadata_at_open());
        }
    }
    let options = block::Options {
        queues,
        serial: arguments.serial.unwrap_or_else(|| image.default_serial()),
        format: if is_qcow2 {
            DiskFormat::qcow2(&blk_file, arguments.backing_files)
        } else {
            DiskFormat::Raw
        },
        limiter: arguments.rate_limit.limiter(),
        ..Default::default()
    };
    let device = Block::for_daemon(image, options, journal.clone().map(flush_history));
    let device = device.with_context(unusable)?;
    server.serve([(endpoint, Backend { journal, ..daemon.backend(device, None)? })])
}

fn flush_history(journal: Arc<JournalFile>) -> FlushHistory {
    let has_failed = journal.has_failed_flush();
    if has_failed {
        tracing::warn!(
            "an earlier flush lost data, so all flushes fail; stop the VM and this daemon, check \
             the disk's file systems, and remove {}",
            journal.path().display()
        );
    }
    FlushHistory { has_failed, on_failure: Box::new(move || journal.note_failed_flush()) }
}

/// Runs the program.
pub fn main() -> ExitCode {
    daemon::main(
        r#"{"type": "block", "features": ["read-only", "blk-file"]}"#,
        |arguments| &arguments.daemon,
        run,
    )
}
