//! The AML for adding and removing vCPUs.

use acpi_tables::aml::{
    self, Arg, Device, FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule, If, Local,
    Method, MethodCall, Name, Path, Return, Store,
};
use acpi_tables::madt::{EnabledStatus, ProcessorLocalApic};
use acpi_tables::{Aml, AmlSink};

use super::{Encoded, NOTIFY_DEVICE_CHECK, NOTIFY_EJECT, device, irq};
use crate::arch::Topology;
use crate::arch::layout::{CPU_HOTPLUG_GSI, CPU_HOTPLUG_PORTS};
use crate::arch::registers::cpu_hotplug::{NEXT_ADDED, NO_CPU};

const PRESENT_AND_WORKING: u8 = 0xf;

/// A container with a device for each possible vCPU, and the GED that notifies those.
pub struct Cpus(pub Topology);

impl Aml for Cpus {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        let count = self.0.count() as u8;
        let mut body = Vec::new();
        Name::new("_HID".into(), &"ACPI0010").to_aml_bytes(&mut body);
        registers(count, &mut body);
        for index in 0..count {
            processor(index, self.0.apic_id(index), &mut body);
        }
        scan_methods(count, &mut body);
        Device::new("_SB_.CPUS".into(), vec![&Encoded(body)]).to_aml_bytes(sink);

        let scan = MethodCall::new("\\_SB_.CPUS.SCAN".into(), vec![]);
        let on_event = Method::new("_EVT".into(), 1, false, vec![&scan]);
        sink.vec(&device("_SB_.GED3", &"ACPI0013", vec![&irq(CPU_HOTPLUG_GSI)], Some(&on_event)));
    }
}

fn name(letter: char, index: u8) -> String {
    format!("{letter}{index:03}")
}

fn registers(count: u8, sink: &mut dyn AmlSink) {
    let (start, len) = (CPU_HOTPLUG_PORTS.start, CPU_HOTPLUG_PORTS.len());
    aml::OpRegion::new("REGS".into(), aml::OpRegionSpace::SystemIO, &start, &len)
        .to_aml_bytes(sink);
    let bit = |index| name('P', index).into_bytes().try_into().expect("a name has four letters");
    let fields = ((0..count).map(|index| FieldEntry::Named(bit(index), 1)))
        .chain([FieldEntry::Reserved(8 * NEXT_ADDED as usize - usize::from(count))])
        .chain([b"NADD", b"NREM", b"EJCT"].map(|name| FieldEntry::Named(*name, 8)));
    let (lock, update) = (FieldLockRule::NoLock, FieldUpdateRule::WriteAsZeroes);
    aml::Field::new("REGS".into(), FieldAccessType::Byte, lock, update, fields.collect())
        .to_aml_bytes(sink);
}

fn processor(index: u8, apic_id: u8, sink: &mut dyn AmlSink) {
    let mut madt_entry = Vec::new();
    ProcessorLocalApic::new(index, apic_id, EnabledStatus::Enabled).to_aml_bytes(&mut madt_entry);
    let (is_present, eject) = (Path::new(&name('P', index)), Path::new("EJCT"));
    let present = Return::new(&PRESENT_AND_WORKING);
    let (if_present, absent) = (If::new(&is_present, vec![&present]), Return::new(&aml::ZERO));
    Device::new(
        Path::new(&name('C', index)),
        vec![
            &Name::new("_HID".into(), &"ACPI0007"),
            &Name::new("_UID".into(), &index),
            &Name::new("_MAT".into(), &aml::BufferData::new(madt_entry)),
            &Method::new("_STA".into(), 0, false, vec![&if_present, &absent]),
            &Method::new("_EJ0".into(), 1, false, vec![&Store::new(&eject, &index)]),
        ],
    )
    .to_aml_bytes(sink);
}

/// `SCAN` reads all events, and `NTFY` sends one to the vCPU with that index.
fn scan_methods(count: u8, sink: &mut dyn AmlSink) {
    let mut notify = Vec::new();
    for index in 0..count {
        let processor = Path::new(&name('C', index));
        If::new(&aml::Equal::new(&Arg(0), &index), vec![&aml::Notify::new(&processor, &Arg(1))])
            .to_aml_bytes(&mut notify);
    }
    Method::new("NTFY".into(), 2, false, vec![&Encoded(notify)]).to_aml_bytes(sink);

    let mut scan = Vec::new();
    for (register, event) in [("NADD", NOTIFY_DEVICE_CHECK), ("NREM", NOTIFY_EJECT)] {
        let register = Path::new(register);
        let read_next = Store::new(&Local(0), &register);
        let notify = MethodCall::new("NTFY".into(), vec![&Local(0), &event]);
        read_next.to_aml_bytes(&mut scan);
        aml::While::new(&aml::LessThan::new(&Local(0), &NO_CPU), vec![&notify, &read_next])
            .to_aml_bytes(&mut scan);
    }
    Method::new("SCAN".into(), 0, true, vec![&Encoded(scan)]).to_aml_bytes(sink);
}
