//! Memory and files, without KVM.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_sys::{MIN_PAGE_SIZE, page_size};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::*;
use crate::arch::layout::{self, RAM_START};
use crate::config::HugePages;
use crate::error::chain as causes;

const SIZE: u64 = 3200 << 20;
const PLACE_COUNT: usize = 12;

impl Decode for () {}

fn config(size: u64, shared: bool) -> MemoryConfig {
    let mut config = MemoryConfig::default();
    config.size = size;
    config.shared = Some(shared);
    config.set_huge_pages(HugePages::Off);
    config
}

fn save(memory: &Memory, directory: &Path, parent: Option<&Path>) -> io::Result<()> {
    let mut writer = Writer::begin(directory, parent)?;
    writer.add_memory(memory, &[])?;
    writer.commit(())
}

fn load(directory: &Path, config: &MemoryConfig) -> Memory {
    Snapshot::<()>::open(directory).unwrap().memory(config, &[]).unwrap()
}

/// Counts the host's pages from the start of RAM.
fn first_byte(page: u64) -> GuestAddress {
    GuestAddress(RAM_START + page * page_size())
}

fn last_byte(page: u64) -> GuestAddress {
    GuestAddress(first_byte(page + 1).0 - 1)
}

/// Pages that are neighbours, have gaps within and beyond a mapping, and are on both sides of x86's hole.
fn places() -> [u64; PLACE_COUNT] {
    let page_at = |address: u64| (address - RAM_START) / page_size();
    let hole = page_at(RAM_START + (3 << 30));
    let end = page_at(layout::ram(SIZE).last().unwrap().end);
    let upper = end - (SIZE - (3 << 30)) / page_size();
    [0, 1, 2, 255, 256, 700, 5000, hole - 2, hole - 1, upper, upper + 1, end - 1]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_generation_has_the_memory_of_the_last_and_stores_only_what_differs(
        generations in prop::collection::vec((any::<[bool; 2]>(), prop::collection::vec((0..PLACE_COUNT, 0..3u8), 0..9)), 1..6)
    ) {
        let directory = tempfile::tempdir().unwrap();
        let path = |generation: usize| directory.path().join(generation.to_string());
        let mut memory = memory::allocate(&config(SIZE, false), &[]).unwrap();
        let mut model = [0; PLACE_COUNT];
        for (generation, ([is_diff, shared], writes)) in generations.into_iter().enumerate() {
            let parent = generation.checked_sub(1).filter(|_| is_diff).map(path);
            let before = if parent.is_some() { model } else { Default::default() };
            for (place, value) in writes {
                memory.mapping().write_obj(value, last_byte(places()[place])).unwrap();
                model[place] = value;
            }
            save(&memory, &path(generation), parent.as_deref()).unwrap();
            let state: saved::Snapshot<()> = decode(&file::open(&path(generation)).unwrap().state).unwrap();
            let stored: u64 = state.pages.stored.iter().map(|run| run[1]).sum();
            let changed = model.iter().zip(before).filter(|&(&now, before)| now != 0 && now != before);
            prop_assert_eq!(stored * MIN_PAGE_SIZE, changed.count() as u64 * page_size());

            // One copy is checked, and the next generation starts from an untouched one.
            let copy = load(&path(generation), &config(SIZE, !shared));
            prop_assert_eq!(places().map(|page| copy.mapping().read_obj::<u8>(last_byte(page)).unwrap()), model);
            memory = load(&path(generation), &config(SIZE, shared));
        }
    }
}

#[test]
fn a_scattered_diff_takes_a_bounded_number_of_mappings() {
    let directory = tempfile::tempdir().unwrap();
    let config = config(16_384 * page_size(), false);
    let [full, diff] = ["full", "diff"].map(|name| directory.path().join(name));
    let memory = memory::allocate(&config, &[]).unwrap();
    save(&memory, &full, None).unwrap();
    let pages = || (0..16_384u64).step_by(3);
    pages().for_each(|page| memory.mapping().write_obj(!page, first_byte(page)).unwrap());
    save(&memory, &diff, Some(&full)).unwrap();
    let copy = load(&diff, &config);
    assert!(
        pages().all(|page| { copy.mapping().read_obj::<u64>(first_byte(page)).unwrap() == !page })
    );
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert_eq!(maps.matches(diff.to_str().unwrap()).count(), chain::MAX_MAPPINGS);
}

#[test]
fn pages_that_a_clone_gives_up_are_zeroes_and_leave_the_file_alone() {
    let directory = tempfile::tempdir().unwrap();
    let config = config(64 << 20, false);
    let memory = memory::allocate(&config, &[]).unwrap();
    [1, 3].into_iter().for_each(|page| memory.mapping().write_obj(1u8, last_byte(page)).unwrap());
    save(&memory, directory.path(), None).unwrap();
    let room = fs::metadata(directory.path().join("vm.snapshot")).unwrap().blocks() * 512;
    assert_eq!(room, 4 * page_size(), "the header, two pages and the state");

    let [one, other] = [(); 2].map(|()| load(directory.path(), &config));
    let start = one.mapping().get_host_address(first_byte(0)).unwrap().addr();
    assert!(one.owner().detach(start..start + 2 * page_size() as usize));
    one.mapping().write_obj(2u8, last_byte(3)).unwrap();
    let bytes = |memory: Memory| {
        [1, 3].map(|page| memory.mapping().read_obj::<u8>(last_byte(page)).unwrap())
    };
    assert_eq!([one, other].map(bytes), [[0, 2], [1, 1]]);
}

#[test]
fn any_damage_is_refused_with_its_cause() {
    let directory = tempfile::tempdir().unwrap();
    let [full, diff] = ["full", "diff"].map(|name| directory.path().join(name));
    let memory = memory::allocate(&config(64 << 20, false), &[]).unwrap();
    [0, 2].into_iter().for_each(|page| memory.mapping().write_obj(1u8, last_byte(page)).unwrap());
    save(&memory, &full, None).and_then(|()| save(&memory, &diff, Some(&full))).unwrap();
    let refusal = |path: &Path| causes(&Snapshot::<()>::open(path).err().unwrap());

    let path = full.join("vm.snapshot");
    let end_of_pages = 4 * page_size() as usize;
    let good = fs::read(&path).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();
    let pages = (page_size() as usize..end_of_pages).step_by(end_of_pages / 16 - 23);
    for at in (0..48).chain(pages).chain(end_of_pages..good.len()) {
        file.write_all_at(&[good[at] ^ 0x10], at as u64).unwrap();
        // File times move in steps.
        file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(at as u64))
            .unwrap();
        let words = match at {
            ..16 => "not a snapshot",
            16..20 => "use a newer one",
            20..48 => "the header's checksum",
            _ if at < end_of_pages => "the memory's checksum",
            _ => "the state's checksum",
        };
        assert!(refusal(&full).contains(words) && refusal(&diff).contains(words), "{at}");
        file.write_all_at(&good[at..=at], at as u64).unwrap();
    }
    assert!(Snapshot::<()>::open(&diff).is_ok());
    for len in [good.len() - 1, end_of_pages, 48, 47, 20, 5, 0] {
        file.set_len(len as u64).unwrap();
        assert!(refusal(&full).contains("it is cut short"), "{len}");
    }
    save(&memory, &full, None).unwrap();
    assert!(refusal(&diff).contains("another has replaced that"));
}

#[test]
fn another_architecture_is_refused_by_name() {
    let pages = Pages::default();
    let state = saved::Snapshot {
        arch: "riscv64".into(),
        id: [0; 16],
        parent: None,
        pages,
        images: [].into(),
        vm: (),
    };
    let bytes = encode(&state);
    // With a VM that this architecture can decode, and with one that it can't.
    for error in [decode_state::<()>(&bytes).err(), decode_state::<SavedVm>(&bytes).err()] {
        assert!(error.unwrap().to_string().starts_with("its guest is riscv64, and this host"));
    }
}

#[test]
fn writers_take_turns_and_chains_end() {
    let directory = tempfile::tempdir().unwrap();
    let path = |layer: usize| directory.path().join(layer.to_string());
    let first = Writer::begin(&path(0), None).unwrap();
    assert_eq!(Writer::begin(&path(0), None).err().unwrap().kind(), io::ErrorKind::ResourceBusy);
    first.commit(()).unwrap();
    let add = |layer| Writer::begin(&path(layer), Some(&path(layer - 1)))?.commit(());
    (1..MAX_LAYERS).try_for_each(add).unwrap();
    assert!(Snapshot::<()>::open(&path(MAX_LAYERS - 1)).is_ok());
    assert!(add(MAX_LAYERS).unwrap_err().to_string().contains("at most 127 diffs"));
}
