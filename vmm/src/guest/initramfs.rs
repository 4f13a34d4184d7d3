//! Packs the agent, its instructions and the kernel's modules.

use std::io::{self, Write};

use ringlet_agent::protocol::{self, MODULES_PATH, SETUP_PATH, Setup};
use ringlet_kernel::{Modules, read_module};

use crate::error::{Context, Result};

/// A cpio archive that has only the agent, as `/init`.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent.cpio"));

/// Two archives that Linux unpacks in turn. The first is a part of this program, and so is copied only
/// into the guest.
pub type Archives = (&'static [u8], Vec<u8>);

/// An initramfs whose agent loads the `drivers`, if the kernel has `modules`, and then carries out
/// `setup`.
pub fn initramfs(setup: &Setup, modules: Option<&Modules>, drivers: &[&str]) -> Result<Archives> {
    let paths = modules.map(|modules| modules.for_drivers(drivers)).transpose()?;
    let mut files = Vec::new();
    for (index, path) in paths.iter().flatten().enumerate() {
        let name = path.file_prefix().unwrap_or_default().display();
        files.push((format!("{MODULES_PATH}/{index:03}-{name}.ko"), read_module(path)?));
    }
    Ok((AGENT, pack(setup, &files).context("make the initramfs")?))
}

fn pack(setup: &Setup, modules: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |path: &str, mode, contents: &[u8]| {
        let header = cpio::NewcBuilder::new(path.trim_start_matches('/')).mode(mode);
        let mut entry = header.write(&mut archive, contents.len() as u32);
        entry.write_all(contents)?;
        entry.finish().map(drop)
    };
    let mut instructions = Vec::new();
    protocol::send(&mut instructions, setup)?;
    add(SETUP_PATH, libc::S_IFREG | 0o644, &instructions)?;
    add(MODULES_PATH, libc::S_IFDIR | 0o755, &[])?;
    for (path, module) in modules {
        add(path, libc::S_IFREG | 0o644, module)?;
    }
    cpio::newc::trailer(archive)
}
