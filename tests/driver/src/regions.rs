//! A device's shared memory regions, mapped as a VMM would map them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringlet_devices::regions::{Mapper, Region, Source, Window};
use ringlet_virtqueue::{DeviceMemory, Memory, try_read};

/// The guest address of the region with this id.
pub fn address(region: u8) -> u64 {
    (1 + u64::from(region)) << 40
}

/// The id and the mapping of each region.
pub struct Regions(Vec<(u8, Arc<Window>)>);

impl Regions {
    pub(crate) fn new(regions: &[Region], memory: &Memory) -> Self {
        let windows = regions.iter().map(|region| {
            let window = Arc::new(Window::new(region.size).unwrap());
            memory.place(&(window.clone() as _), region.writable.then_some(address(region.id)));
            (region.id, window)
        });
        Self(windows.collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn empty(&self) {
        for (_, window) in &self.0 {
            window.map(0..window.size(), None).unwrap();
        }
    }

    fn window(&self, region: u8) -> &Window {
        &self.0.iter().find(|(id, _)| *id == region).expect("the device has that region").1
    }

    /// Reads as a guest would. Returns `None` if nothing is mapped at `offset`.
    pub fn read<const N: usize>(&self, region: u8, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        try_read(self.window(region).start() + offset as usize, &mut bytes).then_some(bytes)
    }
}

impl Mapper for Regions {
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        self.window(region).map(range, source)
    }

    fn address(&self, region: u8) -> Option<u64> {
        Some(address(region))
    }
}
