//! The ACPI tables of a hardware-reduced platform.

use std::ops::Range;

use acpi_tables::aml::{self, AddressSpace, AddressSpaceCacheable, Device, EISAName, Name};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, GAS};
use acpi_tables::madt::{self, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::{Aml, AmlSink, mcfg::MCFG, rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};

use super::layout::*;
use crate::pci::MAX_DEVICES;

const OEM: [u8; 6] = *b"RNGLET";
const OEM_TABLE: [u8; 8] = *b"RINGLET ";

/// The sleep type that `\_S5_` names.
pub const SLEEP_TYPE_OFF: u8 = 5;
pub const RESET_VALUE: u8 = 1;

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;
/// A press to a button, and a new ID to a generation counter.
const NOTIFY_CHANGE: u8 = 0x80;
const NOTIFY_DEVICE_CHECK: u8 = 1;
const NOTIFY_EJECT: u8 = 3;

/// What the tables say of the PCI bus.
#[derive(Clone, Copy)]
pub struct Bus {
    /// The window for large BARs comes after this.
    pub end_of_pmem: u64,
    pub hotplug: bool,
    /// Only devices of the host have an extended configuration space.
    pub is_extended: bool,
}

/// All tables, to be placed at [`ACPI`]. The root pointer comes first.
pub fn tables(cpus: u8, bus: Bus) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = ACPI + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(bus));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(append(&fadt(dsdt).finalize()));
    xsdt.add_entry(append(&madt(cpus)));
    if bus.is_extended {
        let mut mcfg = MCFG::new(OEM, OEM_TABLE, 1);
        mcfg.add_ecam(PCI_CONFIG_WINDOW.start, 0, 0, 0);
        xsdt.add_entry(append(&mcfg));
    }
    let mut root = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> FADTBuilder {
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
    (fadt.reset_reg, fadt.reset_value) = (port(RESET_PORT), RESET_VALUE);
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (port(SLEEP_PORT), port(SLEEP_PORT));
    fadt
}

fn madt(cpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(LOCAL_APIC));
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, madt::EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    madt
}

fn dsdt(Bus { end_of_pmem, hotplug, is_extended }: Bus) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, OEM_TABLE, 1);
    let mut body = Vec::new();
    let mut device =
        |path: &str, id: &dyn Aml, resources: Vec<&dyn Aml>, method: Option<&dyn Aml>| {
            let id = Name::new("_HID".into(), id);
            let resources = Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources));
            let children = [&id as &dyn Aml, &resources].into_iter().chain(method).collect();
            Device::new(path.into(), children).to_aml_bytes(&mut body);
        };
    let ports = |start: u16, len: usize| aml::IO::new(start, start, 1, len as u8);
    let irq = |line| aml::Interrupt::new(true, true, false, false, line);

    let buses = AddressSpace::new_bus_number(0u16, 0);
    let config_ports = ports(PCI_CONFIG_PORTS.start, PCI_CONFIG_PORTS.len());
    let uncached = AddressSpaceCacheable::NotCacheable;
    let window =
        AddressSpace::new_memory(uncached, true, PCI_WINDOW.start, PCI_WINDOW.end - 1, None);
    let (high, cached) = (high_pci_window(end_of_pmem), AddressSpaceCacheable::PreFetchable);
    let high = AddressSpace::new_memory(cached, true, high.start, high.end - 1, None);
    let resources: Vec<&dyn Aml> = vec![&buses, &config_ports, &window, &high];
    device("_SB_.PCI0", &EISAName::new("PNP0A03"), resources, hotplug.then_some(&Slots));
    if hotplug {
        let tell = aml::MethodCall::new("\\_SB_.PCI0.NEWS".into(), vec![]);
        let on_event = aml::Method::new("_EVT".into(), 1, false, vec![&tell]);
        device("_SB_.GED2", &"ACPI0013", vec![&irq(HOTPLUG_IRQ)], Some(&on_event));
    }
    if is_extended {
        // Linux uses the window only if a device of the motherboard claims it.
        let Range { start, end } = PCI_CONFIG_WINDOW;
        let window = aml::Memory32Fixed::new(true, start as u32, (end - start) as u32);
        device("_SB_.ECAM", &EISAName::new("PNP0C02"), vec![&window], None);
    }

    let serial_ports = ports(SERIAL_PORTS.start, SERIAL_PORTS.len());
    device("_SB_.COM1", &EISAName::new("PNP0501"), vec![&serial_ports, &irq(SERIAL_IRQ)], None);
    device("_SB_.PANC", &"QEMU0001", vec![&ports(PANIC_PORT, 1)], None);

    // Each generic event device turns its interrupt into a notification.
    for (path, line, target) in [
        ("_SB_.GED0", POWER_BUTTON_IRQ, "\\_SB_.PWRB"),
        ("_SB_.GED1", GENERATION_IRQ, "\\_SB_.VGEN"),
    ] {
        let target = aml::Path::new(target);
        let notify = aml::Notify::new(&target, &NOTIFY_CHANGE);
        let on_event = aml::Method::new("_EVT".into(), 1, false, vec![&notify]);
        device(path, &"ACPI0013", vec![&irq(line)], Some(&on_event));
    }
    let generation_id = Name::new("_HID".into(), &"VMGENCTR");
    let halves = aml::Package::new(vec![&(GENERATION_ID as u32), &0u32]);
    let address = Name::new("ADDR".into(), &halves);
    Device::new("_SB_.VGEN".into(), vec![&generation_id, &address]).to_aml_bytes(&mut body);
    let button_id = Name::new("_HID".into(), &EISAName::new("PNP0C0C"));
    Device::new("_SB_.PWRB".into(), vec![&button_id]).to_aml_bytes(&mut body);

    Name::new("_S5_".into(), &aml::Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut body);
    dsdt.append_slice(&body);
    dsdt
}

/// The bus's slots, each of which can be ejected, and the method `NEWS` that reads what is new.
struct Slots;

impl Aml for Slots {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        use aml::{
            FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule, Local, Path, Store,
        };
        let (start, len) = (HOTPLUG_PORTS.start, HOTPLUG_PORTS.len());
        aml::OpRegion::new("PLUG".into(), aml::OpRegionSpace::SystemIO, &start, &len)
            .to_aml_bytes(sink);
        let registers = [b"CAME", b"GONE", b"EJCT"].map(|name| FieldEntry::Named(*name, 32));
        let (lock, update) = (FieldLockRule::NoLock, FieldUpdateRule::WriteAsZeroes);
        aml::Field::new("PLUG".into(), FieldAccessType::DWord, lock, update, registers.into())
            .to_aml_bytes(sink);

        let mut news = Vec::new();
        Store::new(&Local(0), &Path::new("CAME")).to_aml_bytes(&mut news);
        Store::new(&Local(1), &Path::new("GONE")).to_aml_bytes(&mut news);
        for slot in 1..=MAX_DEVICES as u32 {
            let (name, bit, register) = (format!("SL{slot:02}"), 1u32 << slot, Path::new("EJCT"));
            let store = Store::new(&register, &bit);
            let eject = aml::Method::new("_EJ0".into(), 1, false, vec![&store]);
            let (address, number) =
                (Name::new("_ADR".into(), &(slot << 16)), Name::new("_SUN".into(), &slot));
            Device::new(Path::new(&name), vec![&address, &number, &eject]).to_aml_bytes(sink);
            for (local, event) in [(Local(0), NOTIFY_DEVICE_CHECK), (Local(1), NOTIFY_EJECT)] {
                let (is_set, device) = (aml::And::new(&aml::ZERO, &local, &bit), Path::new(&name));
                aml::If::new(&is_set, vec![&aml::Notify::new(&device, &event)])
                    .to_aml_bytes(&mut news);
            }
        }
        aml::Method::new("NEWS".into(), 0, true, vec![&Encoded(news)]).to_aml_bytes(sink);
    }
}

struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}
