//! User-space drivers, which this test program runs in a guest whose kernel has none for the devices.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use ringlet_test_driver::daemon::eventually;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::support::noise;

pub const FLAG: &str = "--drive";
pub const READS: u64 = 5000;
/// Linux counts interrupts on this vector, and doesn't use it on a single CPU.
const RESCHEDULE: u8 = 0xfd;

struct PciDevice {
    config: File,
    registers: MmapRegion,
}

impl PciDevice {
    fn open(device_id: &str) -> Self {
        let has_id = |path: &PathBuf| {
            fs::read_to_string(path.join("device")).is_ok_and(|id| id.trim() == device_id)
        };
        let find = || {
            fs::read_dir("/sys/bus/pci/devices")
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .find(has_id)
        };
        eventually("the device is there", || {
            find().is_some_and(|path| path.join("resource0").exists())
        });
        let open =
            |name| File::options().read(true).write(true).open(find().unwrap().join(name)).unwrap();
        let registers = MmapRegion::from_file(FileOffset::new(open("resource0"), 0), 4096).unwrap();
        let device = Self { config: open("config"), registers };
        device.write_config(4, &[0b110]);
        device
    }

    fn write_config(&self, offset: u64, bytes: &[u8]) {
        self.config.write_all_at(bytes, offset).unwrap();
    }

    fn read(&self, offset: usize) -> u32 {
        self.registers.get_ref(offset).unwrap().load()
    }

    fn write(&self, offset: usize, value: u32) {
        self.registers.get_ref(offset).unwrap().store(value);
    }
}

fn interrupts() -> u32 {
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    table.split_once("RES:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn physical_address(address: usize) -> u32 {
    let mut entry = [0; 8];
    File::open("/proc/self/pagemap")
        .unwrap()
        .read_exact_at(&mut entry, address as u64 / 4096 * 8)
        .unwrap();
    u32::try_from(u64::from_le_bytes(entry) << 12 & !0 >> 9).unwrap()
}

/// Has QEMU's `edu` copy between pages, and waits for the interrupt of each DMA transfer.
fn edu() {
    const MSI: u64 = 0x40;
    const BUFFER: u32 = 0x4_0000;
    const LEN: usize = 4000;
    let device = PciDevice::open("0x11e8");
    let memory = MmapRegion::<()>::new(64 << 20).unwrap();
    for _ in 0..READS {
        assert_eq!(device.read(0), 0x0100_00ed);
    }
    device.write_config(MSI + 4, &0xfee0_0000u64.to_le_bytes());
    device.write_config(MSI + 12, &[RESCHEDULE, 0]);
    device.write_config(MSI + 2, &[1]);
    let copy = |from, to, command| {
        let before = interrupts();
        for (register, value) in [(0x80, from), (0x88, to), (0x90, LEN as u32), (0x98, command)] {
            device.write(register, value);
        }
        eventually("the device interrupts", || interrupts() == before + 1);
        device.write(0x64, device.read(0x24));
    };
    // So many pages include some that were reported as free.
    let bytes = memory.as_volatile_slice();
    let page = |offset| physical_address(memory.as_ptr().addr() + offset);
    for offset in (0..bytes.len()).step_by(4096) {
        bytes.write_obj(1u8, offset).unwrap();
    }
    for offset in (0..bytes.len()).step_by(16 << 20) {
        let data = &noise(LEN + (offset >> 20))[..LEN];
        let mut copied = [0; LEN];
        bytes.write_slice(data, offset).unwrap();
        copy(page(offset), BUFFER, 0b101);
        copy(BUFFER, page(offset + 4096), 0b111);
        bytes.read_slice(&mut copied, offset + 4096).unwrap();
        assert!(copied == data);
    }

    device.write_config(MSI + 2, &[0]);
    let before = interrupts();
    device.write(0x60, 1);
    sleep(Duration::from_millis(100));
    device.write(0x64, 1);
    assert_eq!(interrupts(), before, "MSI is off");
    // With memory decoding off in the command register, the BAR reads as all ones.
    device.write_config(4, &[0]);
    assert_eq!(device.read(0), !0);
}

/// Checks that an NVMe controller is in its reset state, and leaves it configured.
fn nvme() {
    const CONFIGURATION: usize = 0x14;
    const POWER_CONTROL: u64 = 0x64;
    let device = PciDevice::open("0x0010");
    assert_eq!(device.read(CONFIGURATION), 0);
    device.write_config(POWER_CONTROL, &[3]);
    assert_eq!(device.read(CONFIGURATION), !0, "the device is in D3");
    device.write_config(POWER_CONTROL, &[0]);
    device.write(CONFIGURATION, 0x46_0000);
    assert_eq!(device.read(CONFIGURATION), 0x46_0000);
}

pub fn main(name: &str) {
    match name {
        "edu" => edu(),
        "nvme" => nvme(),
        _ => panic!("there is no driver {name}"),
    }
}
