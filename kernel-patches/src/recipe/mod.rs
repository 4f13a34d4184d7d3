//! Builds Ringlet's kernels into the cache.

mod digest;
#[cfg(test)]
mod tests;
mod toolchain;

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use self::digest::{digest, hex, lines_for, settings};
use self::toolchain::Toolchain;
use crate::cache::{self, Workspace};
use crate::source::Source;
use crate::tool::{self, Tool};
use crate::{Architecture, Error, Result, WithPath};

const PATCH: Tool = Tool::new("patch", "patch");
const TOOLS: [Tool; 7] = [
    PATCH,
    Tool::new("depmod", "kmod"),
    Tool::new("xz", "xz-utils"),
    Tool::new("gcc", "gcc"),
    Tool::new("flex", "flex"),
    Tool::new("bison", "bison"),
    Tool::new("bc", "bc"),
];

/// A section that only the guest kernels from these recipes have. It holds their release. An arm64
/// image has no sections, and ends with this name instead.
pub const MARKER_SECTION: &str = ".ringlet";
/// [`GUEST`]'s name.
const GUEST_NAME: &str = concat!("guest-", env!("GUEST_DIGEST"));

const UNPATCHED: Recipe =
    Recipe { config: include_str!("../../guest/config"), series: "", target: "vmlinux", ..GUEST };
const BASELINE: Recipe =
    Recipe { config: include_str!("../../guest/baseline.config"), ..UNPATCHED };
const GUEST: Recipe = Recipe {
    side: "guest",
    architecture: Architecture::NATIVE,
    series: include_str!("../../guest/series"),
    config: concat!(
        include_str!("../../guest/config"),
        include_str!("../../guest/patched.config"),
        include_str!("../../guest/modules.config")
    ),
    target: "bundle",
    patches: include!(concat!(env!("OUT_DIR"), "/guest_patches.rs")),
};

const HOST: Recipe = Recipe {
    side: "host",
    architecture: Architecture::NATIVE,
    series: include_str!("../../host/series"),
    config: include_str!("../../host/config"),
    target: "vmlinux",
    patches: include!(concat!(env!("OUT_DIR"), "/host_patches.rs")),
};
const NODE: Recipe = Recipe {
    config: concat!(include_str!("../../host/config"), include_str!("../../host/node.config")),
    ..HOST
};

/// What a build is doing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The build began this step.
    Step(&'a str),
    /// The build is compiling this file.
    Compiling(&'a str),
}

/// The path of Ringlet's guest kernel, if one with this version's config and patches has been built
/// or is installed with the running program.
pub fn built() -> Option<PathBuf> {
    find(GUEST_NAME, Architecture::NATIVE)
}

/// Like [`built`], for any architecture.
pub fn built_for(architecture: Architecture) -> Option<PathBuf> {
    find(&Recipe { architecture, ..GUEST }.name(), architecture)
}

/// Like [`built`], for the kernel of [`build_host`].
pub fn built_host() -> Option<PathBuf> {
    built_host_for(Architecture::NATIVE)
}

/// Like [`built_host`], for any architecture.
pub fn built_host_for(architecture: Architecture) -> Option<PathBuf> {
    find(&Recipe { architecture, ..HOST }.name(), architecture)
}

/// Builds Ringlet's guest kernel and returns its path. If the cache has the kernel, built from the
/// same source, this returns at once, even while another kernel is being built.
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

/// Like [`build`], for any architecture. Another than this machine's takes a cross compiler.
pub fn build_for(
    architecture: Architecture,
    source: Option<&Path>,
    mut progress: impl FnMut(Progress),
) -> Result<PathBuf> {
    Recipe { architecture, ..GUEST }.build_in_cache(source, &mut progress)
}

/// Like [`build_host`], for any architecture.
pub fn build_host_for(
    architecture: Architecture,
    source: Option<&Path>,
    mut progress: impl FnMut(Progress),
) -> Result<PathBuf> {
    Recipe { architecture, ..HOST }.build_in_cache(source, &mut progress)
}

/// Like [`build_host`], for benchmarks whose host runs containers.
pub fn build_node(mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    NODE.build_in_cache(None, &mut progress)
}

/// Like [`build`], without the patches, for benchmarks that need a stock guest.
pub fn build_unpatched(mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    UNPATCHED.build_in_cache(None, &mut progress)
}

/// Like [`build_unpatched`], with a config that isn't tuned either.
pub fn build_baseline(mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    BASELINE.build_in_cache(None, &mut progress)
}

/// The inputs of a kernel build, apart from the source.
struct Recipe {
    /// `guest` or `host`.
    side: &'static str,
    architecture: Architecture,
    config: &'static str,
    /// The make target that results in `vmlinux`.
    target: &'static str,
    /// The names of the patches to apply.
    series: &'static str,
    /// Each patch's name and text.
    patches: &'static [(&'static str, &'static str)],
}

/// Where a package has its kernel: `PREFIX/lib/ringlet`, for a program in `PREFIX/bin`.
fn installed_directory() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib/ringlet"))
}

fn image(cache: &Path, name: &str, architecture: Architecture) -> PathBuf {
    cache.join(name).join(Toolchain(architecture).image_name())
}

/// The kernel with this name, in the cache or in a package.
fn find(name: &str, architecture: Architecture) -> Option<PathBuf> {
    let find_in = |directory: PathBuf| {
        Some(image(&directory, name, architecture)).filter(|image| image.exists())
    };
    cache::directory().ok().and_then(find_in).or_else(|| find_in(installed_directory()?))
}

impl Recipe {
    /// The name of the kernel's directory, which has a hash of the config and patches.
    fn name(&self) -> String {
        let patches = self.applied_patches().map(|(_, text)| *text);
        format!("{}-{}", self.side, digest(self.config, self.architecture.name(), patches))
    }

    fn applied_patches(&self) -> impl Iterator<Item = &(&'static str, &'static str)> {
        let names = lines_for(self.series, self.architecture.name());
        names.filter_map(|name| self.patches.iter().find(|(known, _)| *known == name))
    }

    fn settings(&self) -> impl Iterator<Item = &'static str> {
        settings(self.config, self.architecture.name())
    }

    fn build_in_cache(
        &self,
        source: Option<&Path>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        for tool in TOOLS.into_iter().chain(Toolchain(self.architecture).tools()) {
            tool.find()?;
        }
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
        let image = image(cache, &self.name(), self.architecture);
        let stamp = image.with_file_name("source");
        let is_current =
            || image.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == source_id);
        if is_current() {
            return Ok(image);
        }
        let workspace = Workspace::acquire(cache, "build")?;
        // Another process may have built this kernel while this one waited for the lock.
        if is_current() {
            return Ok(image);
        }

        progress(Progress::Step("unpacking the source"));
        let tree = source.unpack(workspace.path())?;
        self.patch(&tree, progress)?;
        progress(Progress::Step("configuring"));
        self.configure(&tree)?;
        progress(Progress::Step("compiling"));
        let toolchain = Toolchain(self.architecture);
        toolchain.make(&tree, self.target, |line| {
            if let Some(file) = line.trim_start().strip_prefix("CC ") {
                progress(Progress::Compiling(file.trim_start_matches("[M]").trim()));
            }
        })?;
        let built = toolchain.make_image(&tree)?;

        let entry = image.parent().expect("the image is in a directory");
        fs::create_dir_all(entry).with_path(entry)?;
        // Other processes read the stamp without the lock, so it must never describe another image.
        fs::write(&stamp, "").with_path(&stamp)?;
        fs::rename(tree.join(".config"), entry.join("config")).with_path(entry)?;
        fs::rename(built, &image).with_path(&image)?;
        fs::write(&stamp, source_id).with_path(&stamp)?;
        Ok(image)
    }

    fn patch(&self, tree: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        for (name, text) in self.applied_patches() {
            let task = format!("applying {name}");
            let file = tree.with_file_name("patch");
            progress(Progress::Step(&task));
            fs::write(&file, text).with_path(&file)?;
            let mut patch = PATCH.command()?;
            patch.args(["-p1", "--forward", "--batch", "--fuzz=0", "--input"]).arg(file);
            tool::run(&task, patch.current_dir(tree))?;
        }
        Ok(())
    }

    fn configure(&self, tree: &Path) -> Result<()> {
        let toolchain = Toolchain(self.architecture);
        // A tree that has been built in holds objects of another config.
        if tree.join(".config").exists() {
            toolchain.make(tree, "mrproper", |_| {})?;
        }
        toolchain.make(tree, "tinyconfig", |_| {})?;
        // Where a symbol is set twice, Kconfig takes the later line.
        let path = tree.join(".config");
        let tiny = fs::read_to_string(&path).with_path(&path)?;
        // The workarounds for processors' errata get their defaults, since each release adds some.
        let tiny = tiny
            .lines()
            .filter(|line| !line.contains("_ERRATUM") && !line.contains("_WORKAROUND_"));
        let config: String = tiny
            .chain(self.settings().map(|line| -> &str { line }))
            .flat_map(|line| [line, "\n"])
            .collect();
        fs::write(&path, config).with_path(&path)?;
        toolchain.make(tree, "olddefconfig", |_| {})?;

        let result = fs::read_to_string(&path).with_path(&path)?;
        let lines: Vec<_> = self
            .settings()
            .filter(|setting| !has_setting(&result, setting))
            .map(String::from)
            .collect();
        if lines.is_empty() { Ok(()) } else { Err(Error::ConfigDropped { lines }) }
    }
}

/// Whether `config` has `setting`. A `# CONFIG_X is not set` holds if `config` gives X no value.
fn has_setting(config: &str, setting: &str) -> bool {
    match setting.strip_prefix("# ").and_then(|comment| comment.split_once(' ')) {
        Some((symbol, _)) => !config.lines().any(|line| line.split('=').next() == Some(symbol)),
        None => config.lines().any(|line| line == setting),
    }
}
