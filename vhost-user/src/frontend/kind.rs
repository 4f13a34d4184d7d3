//! What the frontend must know about each device type.

use std::collections::BTreeMap;
use std::io;

use ringlet_devices::regions::Region;
use ringlet_devices::{Description, block, fs, net, vsock};
use ringlet_state::migration as saved;
use ringlet_virtqueue::features;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::*;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MQ;

use super::connection::Connection;

/// The block features that need nothing from the frontend except the configuration space.
const BLOCK_FEATURES: u64 = 1 << VIRTIO_BLK_F_SIZE_MAX
    | 1 << VIRTIO_BLK_F_SEG_MAX
    | 1 << VIRTIO_BLK_F_GEOMETRY
    | 1 << VIRTIO_BLK_F_RO
    | 1 << VIRTIO_BLK_F_BLK_SIZE
    | 1 << VIRTIO_BLK_F_FLUSH
    | 1 << VIRTIO_BLK_F_TOPOLOGY
    | 1 << VIRTIO_BLK_F_MQ
    | 1 << VIRTIO_BLK_F_DISCARD
    | 1 << VIRTIO_BLK_F_WRITE_ZEROES;

const TABLE_SIZES: std::ops::RangeInclusive<u64> = 4096..=1 << 30;

/// The type of device that a daemon is expected to serve. vhost-user has no message to ask for it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Kind {
    Block {
        queues: u16,
    },
    /// Only the data path, for a [`net::Nic`].
    Net {
        pairs: u16,
    },
    Fs {
        tag: String,
        queues: u16,
    },
    Vsock,
}

impl Kind {
    /// The number of virtqueues that the daemon serves. vsock's event queue stays in the VMM,
    /// unused.
    pub(super) fn queues(&self) -> usize {
        usize::from(match *self {
            Self::Block { queues } => queues,
            Self::Net { pairs } => 2 * pairs,
            Self::Fs { queues, .. } => 1 + queues,
            Self::Vsock => 2,
        })
    }

    /// Whether the device has state beyond its virtqueues' positions.
    pub(super) fn has_state(&self) -> bool {
        matches!(self, Self::Fs { .. } | Self::Vsock)
    }

    pub(super) fn describe(&self, daemon: &mut Connection) -> io::Result<Description> {
        let mut regions = BTreeMap::new();
        let config = match self {
            Self::Block { queues } => {
                self.check_queues(daemon, *queues, 1 << VIRTIO_BLK_F_MQ)?;
                daemon.config(block::CONFIG_SIZE)?
            }
            Self::Net { pairs } => {
                self.check_queues(daemon, *pairs, 1 << VIRTIO_NET_F_MQ)?;
                Vec::new()
            }
            Self::Fs { queues, .. } => {
                self.check_queues(daemon, *queues, 0)?;
                regions.extend((0..=u8::MAX).zip(daemon.region_sizes()?));
                Vec::new()
            }
            Self::Vsock => daemon.config(size_of::<u64>())?,
        };
        self.describe_from(saved::Daemon { features: daemon.features, config, regions })
    }

    /// Describes the device of a daemon that has given these answers, to this process or to another.
    pub(super) fn describe_from(&self, daemon: saved::Daemon) -> io::Result<Description> {
        let mut config = daemon.config;
        let mut regions = Vec::new();
        let (id, allowed_features, queue_sizes) = match self {
            Self::Block { queues } => {
                config.resize(block::CONFIG_SIZE, 0);
                config[block::CONFIG_QUEUES..][..2].copy_from_slice(&queues.to_le_bytes());
                (VIRTIO_ID_BLOCK, BLOCK_FEATURES, vec![block::QUEUE_SIZE; self.queues()])
            }
            Self::Net { .. } => {
                (VIRTIO_ID_NET, net::DATA_PATH_FEATURES, vec![net::QUEUE_SIZE; self.queues()])
            }
            Self::Fs { tag, queues } => {
                config = fs::config(tag, *queues)?;
                regions = fs_regions(&daemon.regions)?;
                (VIRTIO_ID_FS, 0, fs::queue_sizes(*queues, fs::QUEUE_SIZE))
            }
            Self::Vsock => (VIRTIO_ID_VSOCK, vsock::FEATURES, vsock::QUEUE_SIZES.into()),
        };
        let features = daemon.features & (allowed_features | features::ALL);
        Ok(Description { id, features, queue_sizes, config, regions })
    }

    /// Gives the request queues of a disk or a share another size.
    pub(super) fn resize_queues(&self, description: &mut Description, size: u16) {
        match *self {
            Self::Block { .. } => {
                description.queue_sizes.fill(size);
                let field = description.config[block::CONFIG_SEG_MAX..].first_chunk_mut();
                let field = field.expect("the configuration space is whole");
                *field = u32::from_le_bytes(*field).min(block::max_segments(size)).to_le_bytes();
            }
            Self::Fs { queues, .. } => description.queue_sizes = fs::queue_sizes(queues, size),
            Self::Net { .. } | Self::Vsock => {}
        }
    }

    /// Checks that the daemon supports the `requested` number of request queues or queue pairs.
    /// More than one also needs `feature`.
    fn check_queues(
        &self,
        daemon: &mut Connection,
        requested: u16,
        feature: u64,
    ) -> io::Result<()> {
        if requested > 1 && (feature & !daemon.features != 0 || daemon.queues()? < self.queues()) {
            return Err(io::Error::other("it has too few queues; give it more, or ask for fewer"));
        }
        Ok(())
    }
}

/// The regions of a file daemon, given their sizes by id.
fn fs_regions(sizes: &BTreeMap<u8, u64>) -> io::Result<Vec<Region>> {
    let [window, table] = [fs::WINDOW_REGION, fs::TABLE_REGION]
        .map(|id| sizes.get(&id).copied().filter(|&size| size > 0));
    if let Some(size) = window {
        fs::check_window(size).map_err(io::Error::other)?;
    }
    if table.is_some_and(|size| !size.is_power_of_two() || !TABLE_SIZES.contains(&size)) {
        return Err(io::Error::other("its version table has a size that no guest could use"));
    }
    Ok(fs::regions(window, table))
}
