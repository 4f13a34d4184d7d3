//! Write protection of parts of a page.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{fs, slice};

use ringlet::{Balloon, Cache, Child, Command, Error, OnWrite, Share, Stdio, Vm};
use ringlet_test_driver::daemon::eventually;
use rustix::rand::GetRandomFlags;
use vm_memory::MmapRegion;

use crate::support::*;

crate::scenarios! {
    protected_parts_drop_allow_and_pause {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, arm: No,
    }
    protection_outlasts_the_balloon_and_leaves_other_pages_alone {
        kernels: [Ringlet], rings: [Packed], host: Any, long: Long, seconds: 10, arm: No,
    }
}

pub const WRITER: &str = "--writer";
const VALUE: u64 = 0x8877_6655_4433_2211;
const PAGES: usize = 2;

/// In the guest: prints the physical addresses of its pages. Each line of input then names a kind
/// of write and an offset, and is answered with the 8 bytes at that offset. A `draw` also leaves
/// fresh random bytes, and the 16 bytes at the offset, in `/tmp/drawn`.
#[allow(unsafe_code)]
pub fn writer() {
    let pages = MmapRegion::<()>::new(PAGES * 4096).unwrap();
    let pagemap = fs::File::open("/proc/self/pagemap").unwrap();
    let mut entry = [0; 8];
    // SAFETY: locking changes no contents.
    assert_eq!(unsafe { libc::mlock(pages.as_ptr().cast(), pages.size()) }, 0);
    for page in 0..PAGES as u64 {
        pagemap.read_exact_at(&mut entry, (pages.as_ptr() as u64 / 4096 + page) * 8).unwrap();
        println!("{}", u64::from_le_bytes(entry) << 12);
    }
    for line in io::stdin().lines().map(Result::unwrap) {
        let (kind, offset) = line.split_once(' ').unwrap();
        let at = pages.as_ptr().wrapping_add(offset.parse().unwrap());
        // SAFETY: the scenarios keep each access within the pages, which nothing else uses.
        unsafe {
            match kind {
                #[cfg(target_arch = "x86_64")]
                "store" => asm!("mov [{}], {}", in(reg) at, in(reg) VALUE),
                #[cfg(not(target_arch = "x86_64"))]
                "store" | "draw" => at.cast::<u64>().write_unaligned(VALUE),
                #[cfg(target_arch = "x86_64")]
                "add" => asm!("lock inc qword ptr [{}]", in(reg) at),
                #[cfg(target_arch = "x86_64")]
                "sse" | "draw" => {
                    asm!("pcmpeqb {1}, {1}", "movups [{0}], {1}", in(reg) at, out(xmm_reg) _)
                }
                #[cfg(target_arch = "x86_64")]
                "fill" => {
                    asm!("rep stosb", inout("rdi") at => _, inout("rcx") 300 => _, in("al") 7u8)
                }
                #[cfg(target_arch = "x86_64")]
                "x87" => asm!("fld1", "fstp qword ptr [{}]", in(reg) at, clobber_abi("C")),
                _ => assert_eq!(kind, "load"),
            }
            if kind == "draw" {
                let mut drawn = [0; 16];
                rustix::rand::getrandom(&mut drawn, GetRandomFlags::empty()).unwrap();
                let written = at.cast::<[u64; 2]>().read();
                let report = format!("running_process_random={drawn:?}\nwritten={written:?}\n");
                fs::write("/tmp/drawn", report).unwrap();
            }
            println!("{}", u64::from_le_bytes(slice::from_raw_parts(at, 8).try_into().unwrap()));
        }
    }
}

/// The host's handle on a [`writer`], which runs on the second vCPU.
pub struct Writer(Child);

impl Writer {
    pub fn start(vm: &Vm) -> (Self, [u64; PAGES]) {
        let mut command = Command::new("taskset");
        command.arg("2").arg(this_program().1).arg(WRITER);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut writer = Self(command.spawn(vm).unwrap());
        let pages = [(); PAGES].map(|()| writer.answer());
        (writer, pages)
    }

    pub fn order(&mut self, kind: &str, offset: u64) {
        let line = format!("{kind} {offset}\n");
        self.0.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn answer(&mut self) -> u64 {
        read_until(self.0.stdout.as_mut().unwrap(), "\n").trim().parse().unwrap()
    }

    pub fn run(&mut self, kind: &str, offset: u64) -> u64 {
        self.order(kind, offset);
        self.answer()
    }
}

pub fn boot(guest: &Guest) -> Vm {
    let share = Share::new(this_program().0, "/mnt").cache(Cache::Always);
    guest.builder().cpus(2).share(share).balloon(Balloon::new()).start().unwrap()
}

/// The offsets and the data of the second vCPU's writes.
fn caught(vm: &Vm, page: u64, on_write: OnWrite) -> Vec<(u64, Vec<u8>)> {
    let timeout = Duration::from_secs(if on_write == OnWrite::Pause { 120 } else { 0 });
    let writes = vm.take_protected_writes(timeout).unwrap();
    assert!(writes.iter().all(|write| (write.vcpu, write.on_write) == (1, on_write)), "{writes:?}");
    writes.into_iter().map(|write| (write.address - page, write.data)).collect()
}

fn protected_parts_drop_allow_and_pause(guest: &Guest) {
    let vm = boot(guest);
    let bytes = VALUE.to_le_bytes();
    let (mut writer, [page, _]) = Writer::start(&vm);
    let map = 1 << 1 | 1 << 9 | 1 << 31;
    vm.protect_page(page, map, OnWrite::Drop).unwrap();
    assert_eq!(vm.protected_pages()[&page].map, map);
    assert_eq!([writer.run("store", 0), writer.run("add", 0)], [VALUE, VALUE + 1]);
    assert_eq!([writer.run("store", 128), writer.run("add", 128)], [0, 0]);
    let one = 1u64.to_le_bytes().into();
    assert_eq!(caught(&vm, page, OnWrite::Drop), [(128, bytes.into()), (128, one)]);

    // Stores that cross into a protected part, out of it, and out of another into the next page.
    let straddling = [125, 253, 4093].map(|offset| writer.run("store", offset));
    assert_eq!(straddling, [VALUE & 0xff_ffff, VALUE & !0xff_ffff, VALUE & !0xff_ffff]);
    let expected = [(128, bytes[3..].into()), (253, bytes[..3].into()), (4093, bytes[..3].into())];
    assert_eq!(caught(&vm, page, OnWrite::Drop), expected);
    assert_eq!([writer.run("sse", 248), writer.run("load", 256)], [0, !0]);
    assert_eq!(caught(&vm, page, OnWrite::Drop), [(248, vec![0xff; 8])]);
    let filled = [("fill", 1100), ("load", 1152), ("load", 1392)];
    let sevens = u64::from_le_bytes([7; 8]);
    assert_eq!(filled.map(|(kind, offset)| writer.run(kind, offset)), [sevens, 0, sevens]);
    let dropped =
        caught(&vm, page, OnWrite::Drop).into_iter().flat_map(|(at, data)| (at..).zip(data));
    assert!(dropped.eq((1152..1280).map(|at| (at, 7))));

    vm.protect_page(page, map, OnWrite::Allow).unwrap();
    assert_eq!(writer.run("store", 136), VALUE);
    assert_eq!(caught(&vm, page, OnWrite::Allow), [(136, bytes.into())]);

    let verdicts =
        [(map, OnWrite::Pause, 0), (map, OnWrite::Allow, VALUE), (0, OnWrite::Drop, VALUE)];
    for (offset, (map_by_then, verdict, result)) in (144..).step_by(8).zip(verdicts) {
        vm.protect_page(page, map, OnWrite::Pause).unwrap();
        writer.order("store", offset);
        assert_eq!(caught(&vm, page, OnWrite::Pause), [(offset, bytes.into())]);
        vm.protect_page(page, map_by_then, verdict).unwrap();
        assert!(vm.is_paused());
        vm.resume().unwrap();
        assert_eq!(writer.answer(), result);
    }
    assert!(vm.protected_pages().is_empty());

    // KVM emulates no x87 store.
    assert_eq!(writer.run("x87", 512), 1f64.to_bits());
    vm.protect_page(page, map, OnWrite::Drop).unwrap();
    writer.order("x87", 512);
    assert_eq!(writer.0.wait().unwrap().signal(), Some(libc::SIGILL));
    vm.protect_page(page, 0, OnWrite::Drop).unwrap();

    for (address, words) in [(page + 130, "bit 1 of the page"), (1 << 40, "in 0x0-0xfffffff")] {
        let refusal = vm.protect_page(address, 1, OnWrite::Drop).unwrap_err();
        assert!(matches!(&refusal, Error::Config(message) if message.contains(words)), "{refusal}");
    }
    vm.shutdown().unwrap();
}

fn protection_outlasts_the_balloon_and_leaves_other_pages_alone(guest: &Guest) {
    let vm = boot(guest);
    let (mut writer, [page, _]) = Writer::start(&vm);
    vm.protect_page(page, 1, OnWrite::Drop).unwrap();
    let exits = || vm.counters().unwrap()["vcpu1"]["mmio_exits"];
    let before = exits();
    writer.run("fill", 4096);
    assert_eq!(exits(), before);
    writer.run("fill", 128);
    assert!(exits() > before);

    // Discard the page, as the balloon does with a page that the guest gives it.
    discard(guest_ram_address() + page);
    for size in [64 << 20, 0] {
        vm.resize_balloon(size).unwrap();
        eventually("the guest has obeyed", || vm.balloon_size().unwrap() == size);
    }
    assert_eq!(writer.run("load", 128), 0);
    assert_eq!([writer.run("store", 0), writer.run("store", 128)], [0, VALUE]);

    // Memslots change under a busy guest, and their numbers are reused.
    let mut busy = Command::new("sh");
    busy.args(["-ec", "while :; do ls / > /dev/null; done"]).stdin(Stdio::null());
    let mut busy = busy.spawn(&vm).unwrap();
    for round in 0..20 {
        vm.protect_page(page, round % 2, OnWrite::Pause).unwrap();
    }
    let others = (0..).map(|index| (64 << 20) + index * 8192).filter(|&address| address != page);
    let others: Vec<_> = others.take(if guest.long { 1023 } else { 8 }).collect();
    // The guest may have page tables there.
    vm.pause().unwrap();
    for map in [1, 0] {
        for &other in &others {
            vm.protect_page(other, map, OnWrite::Drop).unwrap();
        }
    }
    vm.resume().unwrap();
    assert_eq!([writer.run("load", 128), vm.protected_pages().len() as u64], [VALUE, 1]);
    assert_eq!(busy.try_wait().unwrap(), None);
    writer.order("store", 0);
    eventually("the write pauses the VM", || vm.is_paused());
    vm.shutdown().unwrap();
}

/// Where this process has mapped the guest's 256 MiB.
fn guest_ram_address() -> u64 {
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        if end - start == 256 << 20 {
            return start;
        }
    }
    panic!("guest RAM is not mapped");
}

#[allow(unsafe_code)]
fn discard(address: u64) {
    // SAFETY: this is a page of the guest's RAM, to which this process has no reference.
    assert_eq!(unsafe { libc::madvise(address as _, 4096, libc::MADV_DONTNEED) }, 0);
}
