//! `ringlet-vhost-blk`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringlet_devices::block::{self, Block, FlushHistory};
use ringlet_devices::image::{Image, ImageError, ImageOptions};

use crate::backend::{Backend, JournalFile};
use crate::daemon::{self, Server};

/// How long to wait for the image's lock. A killed daemon holds the lock until the kernel has
/// finished its last writes.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves a raw disk image to a VMM over vhost-user.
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
    /// Treat the image as raw even if it looks like qcow2, VHD or another format
    #[arg(long, value_name = "raw", value_parser = ["raw"], hide_possible_values = true)]
    image_type: Option<String>,
    /// The serial number, of at most 20 bytes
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

    let options = ImageOptions { read_only, direct, raw: true };
    let unusable = || format!("can't use {}", blk_file.display());
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let image = loop {
        match Image::open(&blk_file, options) {
            Err(ImageError::InUse) if follows_crash && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            image => break image.with_context(unusable)?,
        }
    };
    let queues = arguments.num_queues;
    let journal = journal.map(|path| daemon::open_journal(&path, queues.into())).transpose()?;
    // Check the format only on the first start. After a restart the guest must get its disk back,
    // even if it has written something that looks like a qcow2 header.
    if !journal.as_ref().is_some_and(|journal| journal.is_of_image(image.metadata_at_open())) {
        if image_type.is_none() {
            image.check_format().with_context(unusable)?;
        }
        if let Some(journal) = &journal {
            journal.set_image(image.metadata_at_open());
        }
    }
    let options = block::Options { queues, serial: arguments.serial.unwrap_or_default() };
    let device = Block::for_daemon(image, options, journal.clone().map(flush_history))?;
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
