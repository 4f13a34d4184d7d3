//! The device tree, from which a guest learns its machine.

use std::ops::Range;

use vm_fdt::{FdtWriter, FdtWriterResult as Result};

use crate::arch::aarch64::layout::*;
use crate::arch::aarch64::vcpu::affinity;
use crate::arch::{Board, DeviceLayout, PciLayout, Topology};

// The numbers by which nodes refer to others.
const GIC: u32 = 1;
const ITS: u32 = 2;
const BUS_CLOCK: u32 = 3;
const FIRST_CPU: u32 = 4;

const SPI: u32 = 0;
const PPI: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;
/// Those of the secure, the physical, the virtual and the hypervisor's timer, as KVM has them.
const TIMER_PPIS: [u32; 4] = [13, 14, 11, 10];

const PCI_MEMORY_32: u32 = 0x0200_0000;
const PCI_PREFETCHABLE_64: u32 = 0x4300_0000;
const KEY_POWER: u32 = 116;

/// What a bootloader would choose.
pub struct Chosen {
    /// With its final NUL.
    pub command_line: String,
    pub initramfs: Range<u64>,
    pub kaslr_seed: [u8; 8],
    pub rng_seed: [u8; 32],
}

struct Tree(FdtWriter);

pub fn build(board: &Board, cpus: u8, ram_size: u64, chosen: &Chosen) -> Result<Vec<u8>> {
    let mut tree = Tree(FdtWriter::new()?);
    tree.node("", |root| {
        root.0.property_string("compatible", "linux,dummy-virt")?;
        root.0.property_string("model", "Ringlet microVM")?;
        root.cells(2, 2)?;
        root.0.property_u32("interrupt-parent", GIC)?;
        root.0.property_null("dma-coherent")?;
        root.chosen(chosen)?;
        root.node(&format!("memory@{:x}", RESERVED_RAM.end), |node| {
            node.0.property_string("device_type", "memory")?;
            let ram = RESERVED_RAM.end..RAM_START + ram_size;
            node.reg(&[ram])
        })?;
        root.cpus(cpus, board.topology)?;
        root.gic(cpus, matches!(board.devices, DeviceLayout::Pci(_)))?;
        root.platform()?;
        match board.devices {
            DeviceLayout::Pci(pci) => root.pci(pci),
            DeviceLayout::Mmio { last_slot } => (1..=last_slot).try_for_each(|slot| {
                let (registers, gsi) = virtio_mmio(slot);
                root.device("virtio", &["virtio,mmio"], registers, |node| node.interrupt(gsi))
            }),
        }
    })?;
    tree.0.finish()
}

impl Tree {
    fn node(&mut self, name: &str, fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let node = self.0.begin_node(name)?;
        fill(self)?;
        self.0.end_node(node)
    }

    fn device(
        &mut self,
        name: &str,
        compatible: &[&str],
        registers: Range<u64>,
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.node(&format!("{name}@{:x}", registers.start), |node| {
            node.0.property_string_list(
                "compatible",
                compatible.iter().map(|&name| name.into()).collect(),
            )?;
            node.reg(&[registers])?;
            fill(node)
        })
    }

    /// How many words the children's addresses and sizes have.
    fn cells(&mut self, address: u32, size: u32) -> Result<()> {
        self.0.property_u32("#address-cells", address)?;
        self.0.property_u32("#size-cells", size)
    }

    fn reg(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        let words = ranges.iter().flat_map(|range| [range.start, range.end - range.start]);
        self.0.property_array_u64("reg", &Vec::from_iter(words))
    }

    /// An irqfd makes edges.
    fn interrupt(&mut self, gsi: u32) -> Result<()> {
        self.0.property_array_u32("interrupts", &[SPI, gsi, RISING_EDGE])
    }

    fn chosen(&mut self, chosen: &Chosen) -> Result<()> {
        self.node("chosen", |node| {
            node.0.property("bootargs", chosen.command_line.as_bytes())?;
            node.0.property_string("stdout-path", &format!("/serial@{:x}", SERIAL.start))?;
            node.0.property("kaslr-seed", &chosen.kaslr_seed)?;
            node.0.property("rng-seed", &chosen.rng_seed)?;
            // The BARs have their addresses already.
            node.0.property_u32("linux,pci-probe-only", 1)?;
            if !chosen.initramfs.is_empty() {
                node.0.property_u64("linux,initrd-start", chosen.initramfs.start)?;
                node.0.property_u64("linux,initrd-end", chosen.initramfs.end)?;
            }
            Ok(())
        })
    }

    fn cpus(&mut self, count: u8, topology: Topology) -> Result<()> {
        self.node("cpus", |cpus| {
            cpus.cells(1, 0)?;
            for index in 0..count {
                cpus.node(&format!("cpu@{:x}", affinity(index)), |cpu| {
                    cpu.0.property_string("device_type", "cpu")?;
                    cpu.0.property_string("compatible", "arm,armv8")?;
                    cpu.0.property_string("enable-method", "psci")?;
                    cpu.0.property_u32("reg", affinity(index))?;
                    cpu.0.property_phandle(FIRST_CPU + u32::from(index))
                })?;
            }
            let Topology { threads, cores, dies, packages } = topology;
            let levels =
                [("socket", packages), ("cluster", dies), ("core", cores), ("thread", threads)];
            let levels = if threads == 1 { &levels[..3] } else { &levels };
            cpus.node("cpu-map", |map| map.cpu_map(levels, 0))
        })?;
        self.node("psci", |node| {
            node.0.property_string("compatible", "arm,psci-0.2")?;
            node.0.property_string("method", "hvc")
        })?;
        self.node("timer", |node| {
            node.0.property_string("compatible", "arm,armv8-timer")?;
            node.0.property_null("always-on")?;
            node.0.property_array_u32(
                "interrupts",
                TIMER_PPIS.map(|ppi| [PPI, ppi, HIGH_LEVEL]).as_flattened(),
            )
        })
    }

    /// The contents of the unit that has this `number` among all of its level.
    fn cpu_map(&mut self, levels: &[(&str, u8)], number: u32) -> Result<()> {
        let [(name, count), lower @ ..] = levels else {
            return self.0.property_u32("cpu", FIRST_CPU + number);
        };
        let count = u32::from(*count);
        (0..count).try_for_each(|index| {
            self.node(&format!("{name}{index}"), |node| node.cpu_map(lower, number * count + index))
        })
    }

    /// Setting an ITS up takes time, and only PCI devices use it.
    fn gic(&mut self, cpus: u8, has_its: bool) -> Result<()> {
        self.node(&format!("interrupt-controller@{:x}", GIC_DISTRIBUTOR.start), |gic| {
            gic.0.property_string("compatible", "arm,gic-v3")?;
            gic.reg(&[GIC_DISTRIBUTOR, gic_redistributors(cpus.into())])?;
            gic.0.property_null("interrupt-controller")?;
            gic.0.property_u32("#interrupt-cells", 3)?;
            gic.0.property_phandle(GIC)?;
            gic.cells(2, 2)?;
            gic.0.property_null("ranges")?;
            if has_its {
                gic.device("msi-controller", &["arm,gic-v3-its"], GIC_ITS, |its| {
                    its.0.property_null("msi-controller")?;
                    its.0.property_u32("#msi-cells", 1)?;
                    its.0.property_phandle(ITS)
                })?;
            }
            Ok(())
        })
    }

    fn platform(&mut self) -> Result<()> {
        // Linux binds no PrimeCell without a clock.
        self.node("clock", |node| {
            node.0.property_string("compatible", "fixed-clock")?;
            node.0.property_u32("#clock-cells", 0)?;
            node.0.property_u32("clock-frequency", 24_000_000)?;
            node.0.property_phandle(BUS_CLOCK)
        })?;
        self.device("serial", &["arm,pl011", "arm,primecell"], SERIAL, |node| {
            node.0.property_array_u32("clocks", &[BUS_CLOCK; 2])?;
            node.0
                .property_string_list("clock-names", vec!["uartclk".into(), "apb_pclk".into()])?;
            node.interrupt(SERIAL_GSI)
        })?;
        self.device("rtc", &["arm,pl031", "arm,primecell"], RTC, |node| {
            node.0.property_u32("clocks", BUS_CLOCK)?;
            node.0.property_string("clock-names", "apb_pclk")
        })?;
        self.device("pvpanic", &["qemu,pvpanic-mmio"], PVPANIC, |_| Ok(()))?;
        self.device("rng", &["microsoft,vmgenid"], VMGENID..VMGENID + 16, |node| {
            node.interrupt(VMGENID_GSI)
        })?;
        // A key that has an interrupt and no GPIO is pressed and released at each edge.
        self.node("keys", |keys| {
            keys.0.property_string("compatible", "gpio-keys")?;
            keys.node("key-power", |key| {
                key.0.property_u32("linux,code", KEY_POWER)?;
                key.interrupt(POWER_BUTTON_GSI)
            })
        })
    }

    fn pci(&mut self, PciLayout { pmem_end, hotplug, .. }: PciLayout) -> Result<()> {
        // The space, the address on the bus, the same address for the vCPUs, and the size.
        let window = |space: u32, Range { start, end }: Range<u64>| {
            let halves =
                [start, start, end - start].map(|value| [(value >> 32) as u32, value as u32]);
            [&[space], halves.as_flattened()].concat()
        };
        let low = window(PCI_MEMORY_32, PCI_WINDOW_32.start.into()..PCI_WINDOW_32.end.into());
        let high = window(PCI_PREFETCHABLE_64, pci_window_64(pmem_end));
        self.device("pcie", &["pci-host-ecam-generic"], PCI_ECAM, |node| {
            node.0.property_string("device_type", "pci")?;
            node.cells(3, 2)?;
            node.0.property_array_u32("bus-range", &[0, 0])?;
            node.0.property_array_u32("ranges", &[low, high].concat())?;
            // The ITS knows each of the 256 functions by its requester id.
            node.0.property_array_u32("msi-map", &[0, ITS, 0, 256])
        })?;
        if hotplug {
            self.device("hotplug", &["ringlet,pci-hotplug"], HOTPLUG, |node| {
                node.interrupt(HOTPLUG_GSI)
            })?;
        }
        Ok(())
    }
}
