//! A small kernel with arbitrary damage to its headers: a vmlinux with arbitrary relocations, or on Arm an Image.

use std::fs;

use arbitrary::{Result, Unstructured};
use ringlet::{Console, VmBuilder};
use zerocopy::IntoBytes;

const PHYSICAL: u64 = 16 << 20;
const VIRTUAL: u64 = 0xffff_ffff_8000_0000 + PHYSICAL;
const SECTION_NAMES: &[u8; 8] = b"\0.relocs";
const SECTIONS_AT: u64 = 120;
const NAMES_AT: u64 = SECTIONS_AT + 2 * 64;
const RELOCATIONS_AT: u64 = NAMES_AT + 16;

fn section(name: u32, kind: u32, offset: u64, size: u64) -> Vec<u8> {
    [[name, kind].as_bytes(), [0, 0, offset, size, 0, 1, 0].as_bytes()].concat()
}

fn vmlinux(relocations: &[u32]) -> Vec<u8> {
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        // An executable for x86-64, with one segment and two sections.
        [2_u16, 62, 1, 0].as_bytes(),
        [PHYSICAL, 64, SECTIONS_AT].as_bytes(),
        [0_u16, 0, 64, 56, 1, 64, 2, 1].as_bytes(),
        [1, 0, VIRTUAL, PHYSICAL, 64, 4096, 4096].as_bytes(),
        &section(1, 1, RELOCATIONS_AT, size_of_val(relocations) as u64),
        &section(0, 3, NAMES_AT, 16),
        SECTION_NAMES,
        &[0; 8],
        relocations.as_bytes(),
    ]
    .concat()
}

/// With a PE header, whose one section ends with the file.
fn arm_image() -> Vec<u8> {
    [
        [0_u64, 0, 4096, 0, 0, 0, 0].as_bytes(),
        b"ARM\x64\x40\0\0\0PE\0\0",
        [0xaa64_u16, 1, 0, 0, 0, 0, 0, 0, 0, 0].as_bytes(),
        [0_u32, 0, 0, 0, 64, 64, 0, 0, 0, 0].as_bytes(),
    ]
    .concat()
}

pub fn headers(input: &mut Unstructured) -> Result<()> {
    let mut relocations = Vec::new();
    for _ in 0..3 {
        relocations.push(0);
        // Most of these lie in the segment, and some past its end.
        let places: Vec<u16> = input.arbitrary()?;
        relocations.extend(places.iter().map(|place| VIRTUAL as u32 + u32::from(place % 4100)));
    }
    let mut image = if cfg!(target_arch = "aarch64") { arm_image() } else { vmlinux(&relocations) };
    let damage: Vec<(u16, u8)> = input.arbitrary()?;
    for &(at, byte) in &damage {
        let len = image.len();
        image[usize::from(at) % len] = byte;
    }

    let directory = crate::scratch();
    let path = directory.path().join("vmlinux");
    fs::write(&path, image).unwrap();
    let builder = VmBuilder::default().kernel(path).own_init(None).serial(Console::Null);
    let result = builder.memory(64 << 20).prepare();
    let fits = relocations.iter().all(|&place| place <= VIRTUAL as u32 + 4088);
    assert!(result.is_ok() || !fits || !damage.is_empty(), "{:?}", result.err());
    Ok(())
}
