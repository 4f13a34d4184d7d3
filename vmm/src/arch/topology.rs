//! How vCPUs form cores, dies and packages.

/// Each number counts the parts of one unit of the next level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    pub threads: u8,
    pub cores: u8,
    pub dies: u8,
    pub packages: u8,
}

impl Topology {
    /// One package, with a core of one thread for each vCPU.
    pub fn flat(count: u8) -> Self {
        Self { threads: 1, cores: count, dies: 1, packages: 1 }
    }

    pub fn count(&self) -> u32 {
        [self.threads, self.cores, self.dies, self.packages].map(u32::from).iter().product()
    }
}
