//! Builds Ringlet's kernels into the cache.

#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::cache::{self, Workspace};
use crate::source::Source;
use crate::tool::{self, Tool};
use crate::{At, Error, Result};

const MAKE: Tool = Tool("make", "make");
const PATCH: Tool = Tool("patch", "patch");
const TOOLS: [Tool; 6] = [
    MAKE,
    PATCH,
    Tool("gcc", "gcc"),
    Tool("flex", "flex"),
    Tool("bison", "bison"),
    Tool("bc", "bc"),
];

const UNPATCHED: Recipe =
    Recipe { config: include_str!("../../guest/config"), patches: &[], ..GUEST };
const BASELINE: Recipe =
    Recipe { config: include_str!("../../guest/baseline.config"), ..UNPATCHED };
const GUEST: Recipe = Recipe {
    side: "guest",
    config: concat!(include_str!("../../guest/config"), include_str!("../../guest/patched.config")),
    patches: include!(concat!(env!("OUT_DIR"), "/guest_patches.rs")),
};

const HOST: Recipe = Recipe {
    side: "host",
    config: include_str!("../../host/config"),
    patches: include!(concat!(env!("OUT_DIR"), "/host_patches.rs")),
};

/// What a build is doing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// It began this step.
    Step(&'a str),
    /// It is compiling this file.
    Compiling(&'a str),
}

/// The path of Ringlet's guest kernel, if it has been built with this version's config and patches.
pub fn built() -> Option<PathBuf> {
    GUEST.built()
}

/// The same for the kernel of [`build_host`].
pub fn built_host() -> Option<PathBuf> {
    HOST.built()
}

/// Builds Ringlet's guest kernel and returns its path. If the cache has it, built from the same
/// source, nothing is done.
///
/// `source` is Linux 6.12.y as a tarball, a tree or a Debian source package, and is left unchanged.
/// Without it, Debian's package is downloaded.
pub fn build(source: Option<&Path>, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    GUEST.build_in_cache(source, &mut progress)
}

/// Like [`build`], for the kernel of an emulated host. Its vhost devices have packed rings.
pub fn build_host(source: Option<&Path>, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    HOST.build_in_cache(source, &mut progress)
}

/// Like [`build`], without the patches, for benchmarks that need a stock guest.
pub fn build_unpatched(mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    UNPATCHED.build_in_cache(None, &mut progress)
}

/// Likewise, with a config that isn't tuned either.
pub fn build_baseline(mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    BASELINE.build_in_cache(None, &mut progress)
}

struct Recipe {
    side: &'static str,
    config: &'static str,
    /// Each patch's name and text.
    patches: &'static [(&'static str, &'static str)],
}

fn hex(hash: Sha256) -> String {
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Recipe {
    fn image(&self, cache: &Path) -> PathBuf {
        let mut hash = Sha256::new();
        self.settings().for_each(|line| hash.update(line));
        self.patches.iter().for_each(|(_, text)| hash.update(text));
        cache.join(format!("{}-{}/vmlinux", self.side, hex(hash)))
    }

    fn built(&self) -> Option<PathBuf> {
        Some(self.image(&cache::directory().ok()?)).filter(|image| image.exists())
    }

    /// The config's lines, less its comments.
    fn settings(&self) -> impl Iterator<Item = &str> {
        self.config.lines().filter(|line| line.trim_start_matches("# ").starts_with("CONFIG_"))
    }

    fn build_in_cache(
        &self,
        source: Option<&Path>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        TOOLS.iter().try_for_each(|tool| tool.find().map(drop))?;
        self.build(&Source::new(source)?, &cache::directory()?, progress)
    }

    fn build(
        &self,
        source: &Source,
        cache: &Path,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        let mut hash = Sha256::new();
        source.identify(&mut hash)?;
        let source_id = hex(hash);
        let workspace = Workspace::acquire(cache, "build")?;
        let image = self.image(cache);
        let stamp = image.with_file_name("source");
        if image.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == source_id) {
            return Ok(image);
        }

        progress(Progress::Step("unpacking the source"));
        let tree = source.unpack(workspace.path())?;
        self.patch(&tree, progress)?;
        progress(Progress::Step("configuring"));
        self.configure(&tree)?;
        progress(Progress::Step("compiling"));
        make(&tree, "vmlinux", |line| {
            if let Some(file) = line.trim_start().strip_prefix("CC ") {
                progress(Progress::Compiling(file.trim()));
            }
        })?;

        let entry = image.parent().expect("the image is in a directory");
        fs::create_dir_all(entry).at(entry)?;
        fs::rename(tree.join(".config"), entry.join("config")).at(entry)?;
        fs::rename(tree.join("vmlinux"), &image).at(&image)?;
        fs::write(&stamp, source_id).at(&stamp)?;
        Ok(image)
    }

    fn patch(&self, tree: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        for (name, text) in self.patches {
            let (task, file) = (format!("applying {name}"), tree.with_file_name("patch"));
            progress(Progress::Step(&task));
            fs::write(&file, text).at(&file)?;
            let mut patch = PATCH.command()?;
            patch.args(["-p1", "--forward", "--batch", "--fuzz=0", "--input"]).arg(file);
            tool::run(&task, patch.current_dir(tree))?;
        }
        Ok(())
    }

    fn configure(&self, tree: &Path) -> Result<()> {
        // A tree that has been built in holds objects of another config.
        if tree.join(".config").exists() {
            make(tree, "mrproper", |_| {})?;
        }
        make(tree, "tinyconfig", |_| {})?;
        // Where a symbol is set twice, Kconfig takes the later line.
        let path = tree.join(".config");
        fs::write(&path, fs::read_to_string(&path).at(&path)? + self.config).at(&path)?;
        make(tree, "olddefconfig", |_| {})?;

        let result = fs::read_to_string(&path).at(&path)?;
        let holds = |setting: &str| match setting
            .strip_prefix("# ")
            .and_then(|it| it.split_once(' '))
        {
            Some((symbol, _)) => !result.lines().any(|line| line.split('=').next() == Some(symbol)),
            None => result.lines().any(|line| line == setting),
        };
        let lines: Vec<_> = self.settings().filter(|it| !holds(it)).map(String::from).collect();
        if lines.is_empty() { Ok(()) } else { Err(Error::ConfigDropped { lines }) }
    }
}

fn make(tree: &Path, target: &str, on_line: impl FnMut(&str)) -> Result<()> {
    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let mut make = MAKE.command()?;
    // Kbuild obeys dozens of variables, which would be inputs that the cache's key lacks.
    make.env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TMPDIR"));
    make.envs([("KBUILD_BUILD_USER", "ringlet"), ("KBUILD_BUILD_HOST", "ringlet")]);
    make.args([&format!("-j{jobs}"), target]).current_dir(tree);
    tool::follow(&format!("make {target}"), &mut make, on_line)
}
