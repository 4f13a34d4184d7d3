//! `ringlet cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ringlet::machines::Store;

use super::with_files;

#[derive(clap::Args)]
pub struct Arguments {
    /// A path of the host, or NAME:PATH; DIR/. stands for a directory's contents
    source: PathBuf,
    /// NAME:PATH, or a path of the host; write ./a:b for one with a colon
    destination: PathBuf,
}

/// The machine's name and the path in it, unless a slash comes before the first colon.
fn in_machine(text: &Path) -> Option<(&str, &Path)> {
    let bytes = text.as_os_str().as_bytes();
    let colon =
        bytes.iter().position(|byte| b":/".contains(byte)).filter(|&at| bytes[at] == b':')?;
    Some((str::from_utf8(&bytes[..colon]).ok()?, OsStr::from_bytes(&bytes[colon + 1..]).as_ref()))
}

pub fn run(store: &Store, Arguments { source, destination }: Arguments) -> Result<u8> {
    if source == Path::new("-") || destination == Path::new("-") {
        bail!("for a stream, run tar or cat with `ringlet exec`; for a file named -, write ./-");
    }
    match (in_machine(&source), in_machine(&destination)) {
        (None, Some((name, path))) => {
            with_files(&store.open(name)?, |machine| Ok(machine.copy_in(&source, path)?))
        }
        (Some((name, path)), None) => {
            with_files(&store.open(name)?, |machine| Ok(machine.copy_out(path, &destination)?))
        }
        _ => bail!("exactly one of the two paths must be in a machine, as in NAME:/etc/hosts"),
    }
}
