//! Write protection of 128-byte sub-pages, and the log of the writes that it has caught.
//!
//! A protected page has a read-only memslot, so KVM hands each write to it over as an MMIO exit.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use ringlet_state::machine as saved;
use ringlet_sys::MIN_PAGE_SIZE;
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress};

use crate::arch::Feature;
use crate::error::{Result, invalid};

const SUBPAGE_SIZE: u64 = MIN_PAGE_SIZE / u32::BITS as u64;
/// Each protected page takes up to two memslots.
const MAX_PAGES: usize = 1024;
const MAX_RECORDS: usize = 4096;

/// What a write to a protected part of a page does, besides being reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnWrite {
    /// The write is discarded. The guest can tell only by reading the memory back.
    Drop,
    /// The write is performed.
    Allow,
    /// The VM pauses. When it resumes, the write is performed only if the page allows it by then.
    Pause,
}

/// How a page is protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageProtection {
    /// Bit `n` protects the 128 bytes from offset `128 * n`.
    pub map: u32,
    /// What a write to the protected bytes does.
    pub on_write: OnWrite,
}

/// A write to protected memory. A long write comes in pieces of up to 8 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProtectedWrite {
    /// Counts from 0. Only the latest 4,096 writes are kept, so a gap shows how many were missed.
    pub number: u64,
    /// The vCPU that wrote.
    pub vcpu: u8,
    /// The guest-physical address of the first protected byte.
    pub address: u64,
    /// What was written to the protected bytes.
    pub data: Vec<u8>,
    /// What was done about it.
    pub on_write: OnWrite,
}

#[derive(Default)]
struct Records {
    waiting: VecDeque<ProtectedWrite>,
    total: u64,
    is_closed: bool,
}

/// The protected pages and the log. It outlives the VM, so that the last writes can still be taken.
#[derive(Default)]
pub struct WriteProtection {
    pages: RwLock<BTreeMap<u64, PageProtection>>,
    records: Mutex<Records>,
    recorded: Condvar,
}

impl PageProtection {
    /// The indices of the protected bytes in a write. They are contiguous, since a write is too short
    /// to touch three sub-pages.
    fn covered(self, address: u64, len: usize) -> Range<usize> {
        let is_covered = |&index: &usize| {
            self.map >> ((address + index as u64) % MIN_PAGE_SIZE / SUBPAGE_SIZE) & 1 != 0
        };
        let start = (0..len).find(is_covered).unwrap_or(len);
        start..start + (start..len).take_while(is_covered).count()
    }
}

/// Stores all but the `withheld` bytes.
fn store(memory: &Memory, address: u64, data: &[u8], withheld: Range<usize>) {
    for Range { start, end } in [0..withheld.start, withheld.end..data.len()] {
        // This can't fail: the address is in RAM, and KVM splits a write at the end of a page.
        let _ =
            memory.mapping().write_slice(&data[start..end], GuestAddress(address + start as u64));
    }
    if let Some(log) = memory.dirty_log() {
        log.mark(address..address + data.len() as u64);
    }
}

impl WriteProtection {
    pub fn pages(&self) -> BTreeMap<u64, PageProtection> {
        self.pages.read().clone()
    }

    pub fn check(&self, memory: &Memory, page: u64, map: u32) -> Result<()> {
        Feature::WriteProtection.require()?;
        if !memory.usable_ranges().any(|ram| ram.contains(&page)) {
            let ranges =
                memory.usable_ranges().map(|ram| format!("{:#x}-{:#x}", ram.start, ram.end - 1));
            let ranges = ranges.collect::<Vec<_>>().join(" and ");
            invalid!("{page:#x} is not in the guest's RAM; give a physical address in {ranges}");
        }
        if !page.is_multiple_of(MIN_PAGE_SIZE) {
            let start = page - page % MIN_PAGE_SIZE;
            let bit = page % MIN_PAGE_SIZE / SUBPAGE_SIZE;
            invalid!("{page:#x} doesn't begin a page; it is bit {bit} of the page at {start:#x}");
        }
        let pages = self.pages.read();
        if map != 0 && pages.len() >= MAX_PAGES && !pages.contains_key(&page) {
            invalid!("at most {MAX_PAGES} pages are protected; give another a map of 0 first");
        }
        Ok(())
    }

    /// Once this returns, no write is judged by the page's earlier protection.
    pub fn set(&self, page: u64, protection: PageProtection) {
        let mut pages = self.pages.write();
        if protection.map == 0 {
            pages.remove(&page)
        } else {
            pages.insert(page, protection)
        };
    }

    pub fn save(&self) -> BTreeMap<u64, (u32, saved::OnWrite)> {
        let save = |(&address, page): (&u64, &PageProtection)| {
            let on_write = match page.on_write {
                OnWrite::Drop => saved::OnWrite::Drop,
                OnWrite::Allow => saved::OnWrite::Allow,
                OnWrite::Pause => saved::OnWrite::Pause,
            };
            (address, (page.map, on_write))
        };
        self.pages.read().iter().map(save).collect()
    }

    pub fn restore(
        &self,
        memory: &Memory,
        pages: &BTreeMap<u64, (u32, saved::OnWrite)>,
    ) -> Result<()> {
        for (&address, &(map, on_write)) in pages {
            let on_write = match on_write {
                saved::OnWrite::Drop => OnWrite::Drop,
                saved::OnWrite::Allow => OnWrite::Allow,
                saved::OnWrite::Pause => OnWrite::Pause,
            };
            self.check(memory, address, map)?;
            self.set(address, PageProtection { map, on_write });
        }
        Ok(())
    }

    pub fn clear(&self) {
        self.pages.write().clear();
    }

    /// Performs a trapped write, or returns it if it must pause the VM.
    pub fn write(
        &self,
        memory: &Memory,
        vcpu: u8,
        address: u64,
        data: &[u8],
    ) -> Option<ProtectedWrite> {
        let pages = self.pages.read();
        let page = pages.get(&(address & !(MIN_PAGE_SIZE - 1)));
        let hit = page.map(|page| (page.covered(address, data.len()), page.on_write));
        let Some((covered, on_write)) = hit.filter(|(covered, _)| !covered.is_empty()) else {
            store(memory, address, data, 0..0);
            return None;
        };
        let write = ProtectedWrite {
            number: 0,
            vcpu,
            address: address + covered.start as u64,
            data: data[covered.clone()].into(),
            on_write,
        };
        match on_write {
            OnWrite::Pause => return Some(write),
            OnWrite::Drop => store(memory, address, data, covered),
            OnWrite::Allow => store(memory, address, data, 0..0),
        }
        self.record(write);
        None
    }

    /// Whether a write to `address` would pause the VM now.
    pub fn pauses_at(&self, address: u64) -> bool {
        let pages = self.pages.read();
        let page = pages.get(&(address & !(MIN_PAGE_SIZE - 1)));
        page.is_some_and(|page| {
            page.on_write == OnWrite::Pause && !page.covered(address, 1).is_empty()
        })
    }

    /// Performs as much of a write that paused the VM as its page now allows.
    pub fn release(&self, memory: &Memory, address: u64, data: &[u8]) {
        let pages = self.pages.read();
        let page = pages
            .get(&(address & !(MIN_PAGE_SIZE - 1)))
            .filter(|page| page.on_write != OnWrite::Allow);
        store(memory, address, data, page.map_or(0..0, |page| page.covered(address, data.len())));
    }

    pub fn record(&self, write: ProtectedWrite) {
        let records = &mut *self.records.lock();
        if records.waiting.len() == MAX_RECORDS {
            records.waiting.pop_front();
        }
        records.waiting.push_back(ProtectedWrite { number: records.total, ..write });
        records.total += 1;
        self.recorded.notify_all();
    }

    /// Returns `None` once the VM has ended and the log is empty.
    pub fn take(&self, timeout: Duration) -> Option<Vec<ProtectedWrite>> {
        let mut records = self.records.lock();
        let is_quiet = |records: &mut Records| records.waiting.is_empty() && !records.is_closed;
        self.recorded.wait_while_for(&mut records, is_quiet, timeout);
        let writes = Vec::from(std::mem::take(&mut records.waiting));
        (!writes.is_empty() || !records.is_closed).then_some(writes)
    }

    pub fn close(&self) {
        self.records.lock().is_closed = true;
        self.recorded.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::GuestMemoryMmap;

    use super::*;

    fn memory() -> Memory {
        Memory::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 8 << 20)]).unwrap())
    }

    #[test]
    fn each_byte_of_every_write_goes_by_its_own_part() {
        const MAP: u32 = 0x8000_5a33;
        let memory = memory();
        let protection = WriteProtection::default();
        protection.set(MIN_PAGE_SIZE, PageProtection { map: MAP, on_write: OnWrite::Drop });
        let writes =
            (MIN_PAGE_SIZE..2 * MIN_PAGE_SIZE).flat_map(|at| (1..=8).map(move |len| at..at + len));
        for write in writes.filter(|write| write.end <= 2 * MIN_PAGE_SIZE) {
            let start = GuestAddress(write.start);
            let mut found = vec![0; write.clone().count()];
            let data: Vec<u8> = (1..).take(found.len()).collect();
            memory.mapping().write_slice(&found, start).unwrap();
            assert_eq!(protection.write(&memory, 0, write.start, &data), None);
            memory.mapping().read_slice(&mut found, start).unwrap();

            let mut caught = Vec::new();
            for ((at, byte), found) in write.zip(data).zip(found) {
                let is_protected = MAP & 1 << ((at - MIN_PAGE_SIZE) / 128) != 0;
                assert_eq!(found, if is_protected { 0 } else { byte });
                caught.extend(is_protected.then_some((at, byte)));
            }
            let reported = protection.take(Duration::ZERO).unwrap();
            let reported = reported.into_iter().flat_map(|write| (write.address..).zip(write.data));
            assert_eq!(reported.collect::<Vec<_>>(), caught);
        }
    }

    #[test]
    fn a_caught_write_pauses_only_while_its_part_asks_for_that() {
        let protection = WriteProtection::default();
        let settings =
            [(2, OnWrite::Pause), (1, OnWrite::Pause), (2, OnWrite::Drop), (0, OnWrite::Pause)];
        let pauses = settings.map(|(map, on_write)| {
            protection.set(MIN_PAGE_SIZE, PageProtection { map, on_write });
            protection.pauses_at(MIN_PAGE_SIZE + 130)
        });
        assert_eq!(pauses, [true, false, false, false]);
    }

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86 has write protection")]
    fn pages_and_records_are_bounded() {
        let memory = memory();
        let protection = WriteProtection::default();
        let whole = PageProtection { map: !0, on_write: OnWrite::Allow };
        (0..1024).for_each(|page| protection.set(page * MIN_PAGE_SIZE, whole));
        assert!(protection.check(&memory, 0, 1).and(protection.check(&memory, 4 << 20, 0)).is_ok());
        assert!(protection.check(&memory, 4 << 20, 1).is_err());

        (0..5000).for_each(|_| drop(protection.write(&memory, 0, 0, &[1])));
        protection.close();
        let numbers = protection.take(Duration::MAX).unwrap().into_iter().map(|write| write.number);
        assert!(numbers.eq(904..5000));
        assert_eq!(protection.take(Duration::MAX), None);
    }
}
