//! Packs the agent, its instructions and the kernel's modules.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use ringlet_agent::protocol::{self, MODULES_PATH, SETUP_PATH, Setup};
use ringlet_kernel::{Modules, read_module};
use ringlet_sys::sigxfsz;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Context, Result};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// A memfd with an initramfs whose agent loads the `drivers`, if the kernel has `modules`, and then
/// carries out `setup`.
pub fn initramfs(setup: &Setup, modules: Option<&Modules>, drivers: &[&str]) -> Result<File> {
    let paths = modules.map(|modules| modules.for_drivers(drivers)).transpose()?;
    let mut files = Vec::new();
    for (index, path) in paths.iter().flatten().enumerate() {
        let name = path.file_prefix().unwrap_or_default().display();
        files.push((format!("{MODULES_PATH}/{index:03}-{name}.ko"), read_module(path)?));
    }
    sigxfsz::blocked_during(|| pack(setup, &files)).context("make the initramfs")
}

fn pack(setup: &Setup, modules: &[(String, Vec<u8>)]) -> io::Result<File> {
    let mut archive = BufWriter::new(File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?));
    let mut add = |path: &str, mode, contents: &[u8]| {
        let header = cpio::NewcBuilder::new(path.trim_start_matches('/')).mode(mode);
        let mut entry = header.write(&mut archive, contents.len() as u32);
        entry.write_all(contents)?;
        entry.finish().map(drop)
    };
    let mut instructions = Vec::new();
    protocol::send(&mut instructions, setup)?;
    add("/init", libc::S_IFREG | 0o755, AGENT)?;
    add(SETUP_PATH, libc::S_IFREG | 0o644, &instructions)?;
    add(MODULES_PATH, libc::S_IFDIR | 0o755, &[])?;
    for (path, module) in modules {
        add(path, libc::S_IFREG | 0o644, module)?;
    }
    Ok(cpio::newc::trailer(archive)?.into_inner()?)
}
