//! A snapshot file with arbitrary state and valid checksums.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use ciborium::Value;
use ringlet::VmBuilder;
use ringlet_state::{decode, encode};
use zerocopy::IntoBytes;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/snapshots-1.tar.xz");
static PAGES: [u8; 8 << 12] = [1; _];

/// The saved states of a guest without devices, and of a guest with one device of each kind.
static STATES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    ["*full/vm.snapshot", "*devices/vm.snapshot"].map(|name| {
        let file = Command::new("tar").args(["-xOf", ARCHIVE, "--wildcards", name]).output();
        let file = file.unwrap().stdout;
        file[u64::from_le_bytes(file[24..32].try_into().unwrap()) as usize..].into()
    })
});

fn open(directory: &Path, state: &[u8]) -> ringlet::Result<VmBuilder> {
    let place = [4096 + PAGES.len() as u64, state.len() as u64];
    let checksums = [&PAGES[..], state].map(crc32fast::hash);
    let mut file = [
        &b"ringlet snapshot\x01\0\0\0"[..],
        checksums[0].as_bytes(),
        place.as_bytes(),
        checksums[1].as_bytes(),
    ]
    .concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file.resize(4096, 0);
    fs::write(directory.join("vm.snapshot"), [&file[..], &PAGES, state].concat()).unwrap();
    VmBuilder::from_snapshot(directory)
}

pub fn state(input: &mut Unstructured) -> Result<()> {
    let directory = crate::scratch();
    if input.arbitrary()? {
        // The mutated config may name any of the host's files, so it is only validated, and never
        // started.
        let mut state = STATES[1].clone();
        for change in input.arbitrary_iter::<(u16, u8)>()? {
            let (at, byte) = change?;
            let len = state.len();
            state[usize::from(at) % len] = byte;
        }
        drop(
            open(directory.path(), &state)
                .map(|builder| builder.checked().map(|checked| checked.to_json())),
        );
        return Ok(());
    }
    // Rotating a 16-bit number makes most page numbers small, and some huge.
    let mut runs = || {
        let numbers: Vec<(u16, u8)> = input.arbitrary()?;
        let numbers = numbers
            .iter()
            .flat_map(|&(number, bits)| u64::from(number).rotate_right(bits.into()).to_le_bytes());
        Ok(Value::Bytes(numbers.collect()))
    };
    let pages = Value::Map(vec![("stored".into(), runs()?), ("cleared".into(), runs()?)]);
    let mut state: Vec<(Value, Value)> = decode::<Value>(&STATES[0]).unwrap().into_map().unwrap();
    state.iter_mut().find(|entry| entry.0.as_text() == Some("pages")).unwrap().1 = pages;
    let builder = open(directory.path(), &encode(&Value::Map(state)));
    let shared = input.arbitrary()?;
    drop(
        builder
            .map(|builder| builder.shared_memory(shared).serial(ringlet::Console::Null).prepare()),
    );
    Ok(())
}
