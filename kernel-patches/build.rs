//! Embeds the patches that each `series` lists, so that an installed binary can build the kernels.
//! Also names the guest kernel, whose patches would take each start a millisecond or more to hash.

use std::path::{Path, PathBuf};
use std::{env, fs};

include!("src/recipe/digest.rs");

fn main() {
    let output = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    for side in ["guest", "host"] {
        println!("cargo::rerun-if-changed={side}");
        let directory = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join(side);
        let read = |name: &str| fs::read_to_string(directory.join(name)).unwrap();
        let series = read("series");
        let is_name = |line: &&str| line.ends_with(".patch");
        let patches: String = (series.lines().filter(is_name))
            .map(|name| format!("({name:?}, include_str!({:?})),", directory.join(name)))
            .collect();
        fs::write(output.join(format!("{side}_patches.rs")), format!("&[{patches}]")).unwrap();
        if side == "guest" {
            let architecture = env::var("CARGO_CFG_TARGET_ARCH").unwrap();
            let config = ["config", "patched.config", "modules.config"].map(read).concat();
            let patches: String =
                lines_for(&series, &architecture).filter(is_name).map(read).collect();
            let digest = digest(&config, &architecture, [&*patches].into_iter());
            println!("cargo::rustc-env=GUEST_DIGEST={digest}");
        }
    }
}
