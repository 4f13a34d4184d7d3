//! Embeds the patches that `guest/series` lists, so that an installed binary can build the kernel.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=guest");
    let guest = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("guest");
    let series = fs::read_to_string(guest.join("series")).unwrap();
    let patches: String = (series.lines().map(str::trim))
        .filter(|name| !name.is_empty() && !name.starts_with('#'))
        .map(|name| format!("({name:?}, include_str!({:?})),", guest.join(name)))
        .collect();
    let output = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("guest_patches.rs");
    fs::write(output, format!("&[{patches}]")).unwrap();
}
