//! Embeds the patches that each `series` lists, so that an installed binary can build the kernels.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    for side in ["guest", "host"] {
        println!("cargo::rerun-if-changed={side}");
        let directory = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join(side);
        let series = fs::read_to_string(directory.join("series")).unwrap();
        let patches: String = series
            .lines()
            .map(str::trim)
            .filter(|name| !name.is_empty() && !name.starts_with('#'))
            .map(|name| format!("({name:?}, include_str!({:?})),", directory.join(name)))
            .collect();
        let output = PathBuf::from(env::var_os("OUT_DIR").unwrap());
        fs::write(output.join(format!("{side}_patches.rs")), format!("&[{patches}]")).unwrap();
    }
}
