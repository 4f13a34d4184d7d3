//! The APIC ids, which say how vCPUs form cores, dies and packages.

use super::MAX_VCPUS;
use crate::arch::Topology;

fn bits(count: u8) -> u32 {
    u32::from(count).next_power_of_two().ilog2()
}

impl Topology {
    /// The lowest bits of the core's, the die's and the package's number in an APIC id.
    pub(super) fn shifts(&self) -> [u32; 3] {
        let core = bits(self.threads);
        let die = core + bits(self.cores);
        [core, die, die + bits(self.dies)]
    }

    fn wide_apic_id(&self, index: u32) -> u32 {
        let [core_shift, die_shift, package_shift] = self.shifts();
        let [threads, cores, dies] = [self.threads, self.cores, self.dies].map(u32::from);
        let core = index / threads;
        let die = core / cores;
        (index % threads)
            | (core % cores) << core_shift
            | (die % dies) << die_shift
            | (die / dies) << package_shift
    }

    /// Whether all ids are valid. Each level's count is rounded up to a power of two in them.
    pub fn fits(&self) -> bool {
        (1..=MAX_VCPUS).contains(&self.count()) && self.wide_apic_id(self.count() - 1) < 0xff
    }

    /// The topology must [fit](Self::fits).
    pub(super) fn apic_id(&self, index: u8) -> u8 {
        self.wide_apic_id(index.into()) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_has_its_own_bits_of_an_apic_id() {
        let topology = Topology { threads: 2, cores: 3, dies: 1, packages: 2 };
        let ids = Vec::from_iter((0..12).map(|index| topology.apic_id(index)));
        assert_eq!(ids, [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13]);
        assert!((0..254).all(|index| Topology::flat(254).apic_id(index) == index));
        assert!(!Topology { threads: 3, cores: 65, dies: 1, packages: 1 }.fits());
    }
}
