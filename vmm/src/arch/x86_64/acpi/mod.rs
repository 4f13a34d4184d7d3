//! The ACPI tables of a hardware-reduced platform.

mod cpus;
mod wdat;

use std::ops::Range;

use acpi_tables::aml::{self, AddressSpace, AddressSpaceCacheable, Device, EISAName, Name};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, GAS};
use acpi_tables::madt::{self, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::{Aml, AmlSink, mcfg::MCFG, rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};
use ringlet_bus::pci::MAX_DEVICES;

use super::layout::*;
use super::power::{RESET_VALUE, SLEEP_TYPE_OFF};
use crate::arch::registers::CMOS_CENTURY;
use crate::arch::{Board, DeviceLayout, PciLayout, Topology};

const OEM: [u8; 6] = *b"RNGLET";
const OEM_TABLE: [u8; 8] = *b"RINGLET ";

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;
/// Means a press to the power button, and a new ID to the generation counter.
const NOTIFY_CHANGE: u8 = 0x80;
const NOTIFY_DEVICE_CHECK: u8 = 1;
const NOTIFY_EJECT: u8 = 3;

/// All tables, to be placed at [`ACPI`]. The RSDP comes first. The first `cpus` vCPUs are present.
pub fn tables(cpus: u8, board: &Board) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = ACPI + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(board));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(append(&fadt(dsdt, board).finalize()));
    xsdt.add_entry(append(&madt(cpus, board.topology)));
    if board.has_watchdog {
        xsdt.add_entry(append(&wdat::table()));
    }
    if let DeviceLayout::Pci(PciLayout { has_ecam: true, .. }) = board.devices {
        let mut mcfg = MCFG::new(OEM, OEM_TABLE, 1);
        mcfg.add_ecam(PCI_ECAM.start, 0, 0, 0);
        xsdt.add_entry(append(&mcfg));
    }
    let mut root = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64, board: &Board) -> FADTBuilder {
    let port = |port: u16| {
        GAS::new(gas::AddressSpace::SystemIo, 8, 0, gas::AccessSize::ByteAccess, port.into())
    };
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    if board.has_firmware {
        (fadt.iapc_boot_arch, fadt.century) = (NO_VGA.into(), CMOS_CENTURY);
    }
    (fadt.reset_reg, fadt.reset_value) = (port(RESET_PORT), RESET_VALUE);
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (port(SLEEP_PORT), port(SLEEP_PORT));
    fadt
}

fn madt(cpus: u8, topology: Topology) -> MADT {
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(LOCAL_APIC));
    for cpu in 0..topology.count() as u8 {
        let status = match cpu < cpus {
            true => madt::EnabledStatus::Enabled,
            false => madt::EnabledStatus::DisabledOnlineCapable,
        };
        madt.add_structure(ProcessorLocalApic::new(cpu, topology.apic_id(cpu), status));
    }
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    madt
}

/// A device with an id, resources, and perhaps further objects.
fn device(path: &str, id: &dyn Aml, resources: Vec<&dyn Aml>, more: Option<&dyn Aml>) -> Vec<u8> {
    let id = Name::new("_HID".into(), id);
    let resources = Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources));
    let children = [&id as &dyn Aml, &resources].into_iter().chain(more).collect();
    let mut bytes = Vec::new();
    Device::new(path.into(), children).to_aml_bytes(&mut bytes);
    bytes
}

fn ports(start: u16, len: usize) -> aml::IO {
    aml::IO::new(start, start, 1, len as u8)
}

fn window_32(Range { start, end }: Range<u64>) -> aml::Memory32Fixed {
    aml::Memory32Fixed::new(true, start as u32, (end - start) as u32)
}

/// An edge-triggered interrupt.
fn irq(gsi: u32) -> aml::Interrupt {
    aml::Interrupt::new(true, true, false, false, gsi)
}

fn pci_devices(PciLayout { pmem_end, hotplug, has_ecam }: PciLayout) -> Vec<u8> {
    let buses = AddressSpace::new_bus_number(0u16, 0);
    let config_ports = ports(PCI_CONFIG_PORTS.start, PCI_CONFIG_PORTS.len());
    let uncached = AddressSpaceCacheable::NotCacheable;
    let window =
        AddressSpace::new_memory(uncached, true, PCI_WINDOW_32.start, PCI_WINDOW_32.end - 1, None);
    let cached = AddressSpaceCacheable::PreFetchable;
    let high = pci_window_64(pmem_end);
    let high = AddressSpace::new_memory(cached, true, high.start, high.end - 1, None);
    let resources: Vec<&dyn Aml> = vec![&buses, &config_ports, &window, &high];
    let mut body =
        device("_SB_.PCI0", &EISAName::new("PNP0A03"), resources, hotplug.then_some(&Slots));
    if hotplug {
        let scan = aml::MethodCall::new("\\_SB_.PCI0.PSCN".into(), vec![]);
        let on_event = aml::Method::new("_EVT".into(), 1, false, vec![&scan]);
        body.extend(device("_SB_.GED2", &"ACPI0013", vec![&irq(HOTPLUG_GSI)], Some(&on_event)));
    }
    if has_ecam {
        // Linux uses the ECAM only if a motherboard resource reserves it.
        let id = EISAName::new("PNP0C02");
        body.extend(device("_SB_.ECAM", &id, vec![&window_32(PCI_ECAM)], None));
    }
    body
}

fn mmio_device(slot: u8) -> Vec<u8> {
    let (registers, gsi) = virtio_mmio(slot);
    let shared_irq = aml::Interrupt::new(true, true, false, true, gsi);
    let path = format!("_SB_.VM{slot:02}");
    device(&path, &"LNRO0005", vec![&window_32(registers), &shared_irq], None)
}

fn dsdt(board: &Board) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, OEM_TABLE, 1);
    let mut body = match board.devices {
        DeviceLayout::Pci(pci) => pci_devices(pci),
        DeviceLayout::Mmio { last_slot } => (1..=last_slot).flat_map(mmio_device).collect(),
    };

    if board.has_cpu_hotplug {
        cpus::Cpus(board.topology).to_aml_bytes(&mut body);
    }
    if board.has_firmware {
        let registers = ports(CMOS_PORTS.start, CMOS_PORTS.len());
        body.extend(device("_SB_.RTC0", &EISAName::new("PNP0B00"), vec![&registers], None));
    }
    let serial_ports = ports(SERIAL_PORTS.start, SERIAL_PORTS.len());
    let serial_id = EISAName::new("PNP0501");
    body.extend(device("_SB_.COM1", &serial_id, vec![&serial_ports, &irq(SERIAL_GSI)], None));
    body.extend(device("_SB_.PANC", &"QEMU0001", vec![&ports(PVPANIC_PORT, 1)], None));

    // Each Generic Event Device turns its interrupt into a `Notify`.
    for (path, gsi, target) in
        [("_SB_.GED0", POWER_BUTTON_GSI, "\\_SB_.PWRB"), ("_SB_.GED1", VMGENID_GSI, "\\_SB_.VGEN")]
    {
        let target = aml::Path::new(target);
        let notify = aml::Notify::new(&target, &NOTIFY_CHANGE);
        let on_event = aml::Method::new("_EVT".into(), 1, false, vec![&notify]);
        body.extend(device(path, &"ACPI0013", vec![&irq(gsi)], Some(&on_event)));
    }
    let generation_id = Name::new("_HID".into(), &"VMGENCTR");
    let halves = aml::Package::new(vec![&(VMGENID as u32), &0u32]);
    let address = Name::new("ADDR".into(), &halves);
    Device::new("_SB_.VGEN".into(), vec![&generation_id, &address]).to_aml_bytes(&mut body);
    let button_id = Name::new("_HID".into(), &EISAName::new("PNP0C0C"));
    Device::new("_SB_.PWRB".into(), vec![&button_id]).to_aml_bytes(&mut body);

    Name::new("_S5_".into(), &aml::Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut body);
    dsdt.append_slice(&body);
    dsdt
}

/// An ejectable device for each slot, and the method `PSCN`, which reads the hotplug controller and
/// notifies the slots that have events.
struct Slots;

impl Aml for Slots {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        use aml::{
            FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule, Local, Path, Store,
        };
        let start = HOTPLUG_PORTS.start;
        let len = HOTPLUG_PORTS.len();
        aml::OpRegion::new("PLUG".into(), aml::OpRegionSpace::SystemIO, &start, &len)
            .to_aml_bytes(sink);
        let registers = [b"PADD", b"PREM", b"EJCT"].map(|name| FieldEntry::Named(*name, 32));
        let lock = FieldLockRule::NoLock;
        let update = FieldUpdateRule::WriteAsZeroes;
        aml::Field::new("PLUG".into(), FieldAccessType::DWord, lock, update, registers.into())
            .to_aml_bytes(sink);

        let mut scan = Vec::new();
        Store::new(&Local(0), &Path::new("PADD")).to_aml_bytes(&mut scan);
        Store::new(&Local(1), &Path::new("PREM")).to_aml_bytes(&mut scan);
        for slot in 1..=MAX_DEVICES as u32 {
            let name = format!("SL{slot:02}");
            let bit = 1u32 << slot;
            let register = Path::new("EJCT");
            let store = Store::new(&register, &bit);
            let eject = aml::Method::new("_EJ0".into(), 1, false, vec![&store]);
            let address = Name::new("_ADR".into(), &(slot << 16));
            let number = Name::new("_SUN".into(), &slot);
            Device::new(Path::new(&name), vec![&address, &number, &eject]).to_aml_bytes(sink);
            for (local, event) in [(Local(0), NOTIFY_DEVICE_CHECK), (Local(1), NOTIFY_EJECT)] {
                let is_set = aml::And::new(&aml::ZERO, &local, &bit);
                let device = Path::new(&name);
                aml::If::new(&is_set, vec![&aml::Notify::new(&device, &event)])
                    .to_aml_bytes(&mut scan);
            }
        }
        aml::Method::new("PSCN".into(), 0, true, vec![&Encoded(scan)]).to_aml_bytes(sink);
    }
}

/// AML that is already encoded.
struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}
