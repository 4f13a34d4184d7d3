//! Runs a kernel's build for one architecture, natively or across.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::MARKER_SECTION;
use crate::tool::{self, Tool};
use crate::{Architecture, Result, WithPath};

const MAKE: Tool = Tool::new("make", "make");
/// The build writes this for an x86 kernel with `CONFIG_RANDOMIZE_BASE`.
const RELOCATIONS: &str = "arch/x86/boot/compressed/vmlinux.relocs";

#[derive(Clone, Copy)]
pub(super) struct Toolchain(pub(super) Architecture);

impl Toolchain {
    /// `gcc` and `objcopy`.
    fn programs(self) -> [Tool; 2] {
        let (programs, package) = match self.0 {
            own if own == Architecture::NATIVE => (["gcc", "objcopy"], "gcc"),
            Architecture::X86_64 => {
                (["x86_64-linux-gnu-gcc", "x86_64-linux-gnu-objcopy"], "gcc-x86-64-linux-gnu")
            }
            Architecture::Aarch64 => {
                (["aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objcopy"], "gcc-aarch64-linux-gnu")
            }
        };
        programs.map(|program| Tool::new(program, package))
    }

    pub(super) fn tools(self) -> impl Iterator<Item = Tool> {
        self.programs().into_iter().chain([MAKE])
    }

    pub(super) fn image_name(self) -> &'static str {
        match self.0 {
            Architecture::X86_64 => "vmlinux",
            Architecture::Aarch64 => "Image",
        }
    }

    pub(super) fn make(self, tree: &Path, target: &str, on_line: impl FnMut(&str)) -> Result<()> {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let [gcc, _] = self.programs();
        let mut make = MAKE.command()?;
        // Kbuild obeys dozens of variables, which would be inputs that the cache's key lacks.
        make.env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TMPDIR"));
        make.envs([("KBUILD_BUILD_USER", "ringlet"), ("KBUILD_BUILD_HOST", "ringlet")]);
        make.env("CROSS_COMPILE", gcc.program.trim_end_matches("gcc"));
        make.env("ARCH", if self.0 == Architecture::Aarch64 { "arm64" } else { "x86" });
        make.args([&format!("-j{jobs}"), target]).current_dir(tree);
        tool::follow(&format!("make {target}"), &mut make, on_line)
    }

    /// Turns the tree's `vmlinux` into what a VMM boots, and returns its path.
    pub(super) fn make_image(self, tree: &Path) -> Result<PathBuf> {
        let [_, objcopy] = self.programs();
        let mut objcopy = objcopy.command()?;
        objcopy.current_dir(tree);
        let image = tree.join(self.image_name());
        match self.0 {
            Architecture::X86_64 if tree.join(RELOCATIONS).exists() => {
                // With these, the VMM can give the kernel a random address.
                objcopy.args(["--add-section", &format!(".relocs={RELOCATIONS}")]);
                let marker = format!("{MARKER_SECTION}=include/config/kernel.release");
                tool::run(
                    "adding the relocations",
                    objcopy.args(["--add-section", &marker, "vmlinux"]),
                )?;
            }
            Architecture::X86_64 => {}
            Architecture::Aarch64 => {
                // `make Image` would link vmlinux once more.
                objcopy.args([
                    "-O",
                    "binary",
                    "-S",
                    "-R",
                    ".note",
                    "-R",
                    ".note.gnu.build-id",
                    "-R",
                    ".comment",
                    "vmlinux",
                ]);
                tool::run("making the image", objcopy.arg(&image))?;
                let file = fs::File::options().append(true).open(&image);
                file.and_then(|mut file| file.write_all(MARKER_SECTION.as_bytes()))
                    .with_path(&image)?;
            }
        }
        Ok(image)
    }
}
