//! What differs between the kinds of device.

use std::io;

use ringlet_devices::regions::Region;
use ringlet_devices::{Description, block, fs, net, vsock};
use ringlet_virtqueue::features;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::*;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MQ;

use super::connection::Connection;

/// Features that ask nothing of the front end but the configuration space.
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

/// The device that a daemon is expected to be. The protocol has no way to ask.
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
    /// The queues that the daemon serves. A socket device's event queue stays idle in the VMM.
    pub(super) fn queues(&self) -> usize {
        usize::from(match *self {
            Self::Block { queues } => queues,
            Self::Net { pairs } => 2 * pairs,
            Self::Fs { queues, .. } => 1 + queues,
            Self::Vsock => 2,
        })
    }

    /// Whether the daemon knows anything that its rings don't show.
    pub(super) fn has_state(&self) -> bool {
        matches!(self, Self::Fs { .. } | Self::Vsock)
    }

    pub(super) fn describe(&self, daemon: &mut Connection) -> io::Result<Description> {
        let (id, passed_on, queue_sizes, config) = match self {
            Self::Block { queues } => {
                self.check_queues(daemon, *queues, 1 << VIRTIO_BLK_F_MQ)?;
                let mut config = daemon.config(block::CONFIG_SIZE)?;
                config[block::CONFIG_QUEUES..][..2].copy_from_slice(&queues.to_le_bytes());
                (VIRTIO_ID_BLOCK, BLOCK_FEATURES, vec![block::QUEUE_SIZE; self.queues()], config)
            }
            Self::Net { pairs } => {
                self.check_queues(daemon, *pairs, 1 << VIRTIO_NET_F_MQ)?;
                let sizes = vec![net::QUEUE_SIZE; self.queues()];
                (VIRTIO_ID_NET, net::DATA_PATH_FEATURES, sizes, Vec::new())
            }
            Self::Fs { tag, queues } => {
                self.check_queues(daemon, *queues, 0)?;
                (VIRTIO_ID_FS, 0, fs::queue_sizes(*queues), fs::config(tag, *queues)?)
            }
            Self::Vsock => {
                let config = daemon.config(size_of::<u64>())?;
                (VIRTIO_ID_VSOCK, vsock::FEATURES, vsock::QUEUE_SIZES.into(), config)
            }
        };
        let features = daemon.features & (passed_on | features::ALL);
        Ok(Description { id, features, queue_sizes, config, regions: self.regions(daemon)? })
    }

    fn regions(&self, daemon: &mut Connection) -> io::Result<Vec<Region>> {
        let Self::Fs { .. } = self else { return Ok(Vec::new()) };
        let sizes = daemon.region_sizes()?;
        let [window, table] = [fs::WINDOW_REGION, fs::TABLE_REGION]
            .map(|id| Some(sizes[usize::from(id)]).filter(|&size| size > 0));
        window.map_or(Ok(()), fs::check_window).map_err(io::Error::other)?;
        if table.is_some_and(|size| !size.is_power_of_two() || !TABLE_SIZES.contains(&size)) {
            return Err(io::Error::other("its version table has a size that no guest could use"));
        }
        Ok(fs::regions(window, table))
    }

    fn check_queues(&self, daemon: &mut Connection, groups: u16, feature: u64) -> io::Result<()> {
        if groups > 1 && (feature & !daemon.features != 0 || daemon.queues()? < self.queues()) {
            return Err(io::Error::other("it has too few queues; give it more, or ask for fewer"));
        }
        Ok(())
    }
}
