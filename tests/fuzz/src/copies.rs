//! The archive of `ringlet cp`, from a guest that wants to write outside the destination.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;

use arbitrary::{Result, Unstructured};
use ringlet_agent::archive::{Entry, Kind, unpack};
use ringlet_agent::protocol::send;

pub fn archive(input: &mut Unstructured) -> Result<()> {
    let directory = crate::scratch();
    let outside = directory.path().join("outside");
    let destination = directory.path().join("destination");
    fs::create_dir(&outside).and_then(|()| fs::create_dir(&destination)).unwrap();
    let names = ["a", "b", "..", "../outside", "../../outside", "a/b", outside.to_str().unwrap()];

    // An archive's part is its variant's index and that variant's value.
    let mut bytes = Vec::new();
    let entry = |name, kind, mode| (0u8, Entry { name, kind, mode, modified: (0, 0) });
    send(&mut bytes, &entry("top".into(), Kind::Directory, 0o700)).unwrap();
    while input.len() > 8 {
        let name = match input.ratio(1, 8)? {
            true => OsString::from_vec(input.arbitrary()?),
            false => input.choose(&names)?.into(),
        };
        let mode = input.arbitrary()?;
        let target = input.choose(&names)?.into();
        match input.int_in_range(0..=5)? {
            0 => send(&mut bytes, &entry(name, Kind::File, mode)).and(send(&mut bytes, &2u8)),
            1 => send(&mut bytes, &entry(name, Kind::Directory, mode)),
            2 => send(&mut bytes, &entry(name, Kind::Symlink(target), mode)),
            3 => send(&mut bytes, &2u8),
            4 => send(&mut bytes, &entry(name, Kind::File, mode)),
            _ => send(&mut bytes, &(1u8, input.arbitrary::<Vec<u8>>()?)),
        }
        .unwrap();
    }
    bytes.extend(crate::rest(input)?);
    let _ = unpack(&bytes[..], "source".as_ref(), &destination);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
    Ok(())
}
