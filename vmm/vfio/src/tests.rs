//! Decodes the replies in `tests/fixtures/zpci`, whole and damaged.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::ByteOrder::{Big, Little};
use crate::*;

const CAPTURED: &str = include_str!("../../../tests/fixtures/zpci/captured.txt");
const LAID_OUT: &str = include_str!("../../../tests/fixtures/zpci/laid-out.txt");
/// The offset of the first capability in a reply that was laid out.
const BASE: usize = 24;

fn line(name: &str) -> &'static str {
    let mut lines = CAPTURED.lines().chain(LAID_OUT.lines());
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).unwrap()
}

fn reply(name: &str) -> Vec<u8> {
    let byte = |digits| u8::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap();
    line(name).as_bytes().chunks(2).map(byte).collect()
}

/// What the same kernel said in sysfs.
fn attribute<T: TryFrom<u64>>(name: &str) -> T {
    u64::from_str_radix(&line(name)[2..], 16).unwrap().try_into().ok().unwrap()
}

#[test]
fn a_real_s390x_kernel_agrees_with_its_sysfs() {
    let device = DeviceInfo::decode(&reply("device"), Big).unwrap();
    let [Capability::ZpciBase(base), Capability::ZpciGroup(group), path] = &device.capabilities[..]
    else {
        panic!("{device:?}");
    };
    assert_eq!(
        (base.handle, base.physical_channel, base.group, base.function_type, base.virtual_function),
        (
            Some(attribute("function_handle")),
            attribute("pchid"),
            attribute("pfgid"),
            attribute("pft"),
            attribute("vfn")
        )
    );
    assert_eq!(
        (group.msi_address, group.max_interrupts, group.max_store_block),
        (0xfe << 56, 128, 128)
    );
    assert_eq!(*path, Capability::ZpciFunctionPath { segments: vec![0; 4] });

    let iommu = IommuInfo::decode(&reply("iommu"), Big).unwrap();
    assert_eq!(iommu.page_sizes, 4096);
    let ranges = vec![base.dma_start..=base.dma_end];
    assert_eq!(iommu.capabilities.last(), Some(&Capability::IovaRanges { ranges }));
    let region = RegionInfo::decode(&reply("region"), Big).unwrap();
    assert_eq!((region.index, region.size, region.writable), (4, 16 << 10, true));
}

#[test]
fn each_version_decodes_in_either_order() {
    for (machine, order) in [("s390x", Big), ("x86_64", Little)] {
        for version in [1, 2] {
            let base = ZpciBase {
                dma_start: 1 << 32,
                dma_end: (1 << 42) - 1,
                physical_channel: 0x1c8,
                virtual_function: 0x203,
                measurement_block_bytes: 128,
                function_type: 10,
                group: 11,
                handle: (version == 2).then_some(0x80a0_b0c1),
            };
            let group = ZpciGroup {
                dma_mask: 0x00ff_ffff_ffff_ff00,
                msi_address: 0xfe00_0000_0000_0010,
                refreshes_tlb: true,
                measurement_interval: 4000,
                max_interrupts: 2048,
                max_store_block: 128,
                pci_version: 3,
                max_interpreted_store_block: (version == 2).then_some(256),
            };
            let bytes = b"\xd5\xc5\xe3\x60\xf2\xf6\x40\x81\x4b\xa9\x40\x40\0\0\0\0\0\0\0\0".into();
            let expected = [
                Capability::ZpciBase(base),
                Capability::ZpciGroup(group),
                Capability::ZpciUtilityString { text: "NET-26 a.z".into(), bytes },
                Capability::ZpciFunctionPath { segments: vec![1, 2, 3, 4] },
            ];
            let decoded = DeviceInfo::decode(&reply(&format!("{machine}-v{version}")), order);
            assert_eq!(decoded.unwrap().capabilities, expected);
        }
    }
}

fn with(offset: usize, bytes: &[u8]) -> Result<Vec<Capability>, Malformed> {
    let mut reply = reply("x86_64-v2");
    reply[offset..][..bytes.len()].copy_from_slice(bytes);
    DeviceInfo::decode(&reply, Little).map(|info| info.capabilities)
}

#[test]
fn what_is_new_is_kept_and_the_chain_goes_on() {
    let whole = with(0, &[]).unwrap();
    assert_eq!(with(BASE + 2, &[9]).unwrap(), whole, "a later version begins like this one");
    let unknown = Capability::Unknown {
        id: 99,
        version: 2,
        bytes: reply("x86_64-v2")[BASE + 8..BASE + 40].into(),
    };
    assert_eq!(with(BASE, &[99]).unwrap(), [&[unknown], &whole[1..]].concat());
}

#[test]
fn loops_and_short_replies_are_refused() {
    for next in [1, BASE as u8, BASE as u8 + 7] {
        assert_eq!(with(BASE + 4, &[next]), Err(Malformed::Loop));
    }
    assert_eq!(with(16, &[4]), Err(Malformed::Loop), "it begins within the fixed part");
    assert_eq!(
        with(BASE + 4, &[BASE as u8 + 32]),
        Err(Malformed::Short),
        "there is no room for the handle"
    );
    assert_eq!(with(BASE + 4, &[0xff; 4]), Err(Malformed::Short));
    let whole = reply("x86_64-v2");
    assert_eq!(DeviceInfo::decode(&whole, Big), Err(Malformed::Short));
    for len in 0..whole.len() {
        assert_eq!(DeviceInfo::decode(&whole[..len], Little), Err(Malformed::Short));
        assert_eq!(with(0, &[len as u8]), Err(Malformed::Short));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn damage_yields_no_more_than_the_reply_holds(
        name in proptest::sample::select(vec!["iommu", "device", "region", "s390x-v1"]),
        changes in proptest::collection::vec(any::<(proptest::sample::Index, u8)>(), 1..4),
    ) {
        let mut reply = reply(name);
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut reply) = byte);
        let chains = [
            IommuInfo::decode(&reply, Big).map(|info| info.capabilities),
            DeviceInfo::decode(&reply, Big).map(|info| info.capabilities),
            RegionInfo::decode(&reply, Big).map(|info| info.capabilities),
        ];
        prop_assert!(chains.iter().flatten().all(|chain| chain.len() <= reply.len() / 8));
    }
}
