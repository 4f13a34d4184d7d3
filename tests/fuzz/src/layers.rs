//! Container images: their references, their archives and their layers.

use std::fs;

use arbitrary::{Result, Unstructured};
use ringlet_image::{Reference, RootfsBuilder, Store};
use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, SparseEntry};

use crate::{rest, scratch};

/// Few names, so that entries meet.
const NAMES: [&str; 9] = ["a", "b", "c", ".", "..", "", ".wh.a", ".wh.b", ".wh..wh..opq"];

pub fn reference(input: &mut Unstructured) -> Result<()> {
    if let Ok(reference) = input.arbitrary::<&str>()?.parse::<Reference>() {
        reference.to_string();
    }
    Ok(())
}

fn path(input: &mut Unstructured) -> Result<String> {
    let names = (0..input.int_in_range(1..=4)?).map(|_| input.choose(&NAMES).copied());
    Ok(names.collect::<Result<Vec<_>>>()?.join("/"))
}

fn append(archive: &mut Vec<u8>, entry: &mut EntryBuilder, contents: &[u8]) {
    archive.extend(entry.mode(0o644).unwrap().size(contents.len() as u64).unwrap().finish_bytes());
    archive.extend(contents);
    archive.resize(archive.len().next_multiple_of(512), 0);
}

/// Headers with valid checksums, which random bytes never have, and then any bytes.
fn layer(input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    for _ in 0..input.int_in_range(0..=12)? {
        let mut entry = EntryBuilder::new_ustar();
        entry.path(path(input)?).link_name(path(input)?);
        entry.entry_type(EntryType::from_byte(*input.choose(b"0001225553467SxgLK")?));
        match input.int_in_range(0..=7)? {
            0 => _ = entry.add_pax("SCHILY.xattr.user.a", input.arbitrary::<&[u8]>()?),
            1 => {
                let key = input.choose(&["mtime", "uid", "size", "path", "GNU.sparse.map"])?;
                entry.add_pax(key, input.arbitrary::<&[u8]>()?);
            }
            2 => {
                let (offset, length, size): (u16, u8, u32) = input.arbitrary()?;
                entry.sparse(
                    &[SparseEntry { offset: offset.into(), length: length.into() }],
                    size.into(),
                );
            }
            _ => {}
        }
        let len = input.int_in_range(0..=1)? * input.int_in_range(0..=20)?;
        append(&mut archive, &mut entry, input.bytes(len)?);
    }
    if input.ratio(1, 8)? {
        archive.extend(input.arbitrary::<&[u8]>()?);
    }
    Ok(archive)
}

pub fn layers(input: &mut Unstructured) -> Result<()> {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    let mut builder = RootfsBuilder::new(&file).unwrap();
    for _ in 0..input.int_in_range(1..=3)? {
        if builder.add_layer(&mut &layer(input)?[..]).is_err() {
            return Ok(());
        }
    }
    builder.finish().unwrap();
    Ok(())
}

/// An archive whose index, manifest and config are any bytes.
pub fn archive(input: &mut Unstructured) -> Result<()> {
    let format = input.choose(&["oci-archive", "docker-archive"])?;
    let mut archive = Vec::new();
    for name in ["index.json", "manifest.json", "a"] {
        append(&mut archive, EntryBuilder::new_ustar().path(name), input.arbitrary()?);
    }
    archive.extend(rest(input)?);
    let directory = scratch();
    let path = directory.path().join("archive");
    fs::write(&path, archive).unwrap();
    let reference = format!("{format}:{}", path.display()).parse().unwrap();
    drop(Store::new(directory.path()).pull(&reference, drop));
    Ok(())
}
