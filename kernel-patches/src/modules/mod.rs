//! The loadable modules that belong to a kernel image.

pub mod index;

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use index::DeviceNode;

use crate::{Architecture, Error, Result, WithPath};

/// The module files for the `drivers` of the kernel at `image`. See [`Modules::for_drivers`].
///
/// `None` means that the kernel has no modules, like one with all of its drivers built in.
pub fn modules(image: &Path, drivers: &[&str]) -> Result<Option<Vec<PathBuf>>> {
    Modules::of(image).map(|modules| modules.for_drivers(drivers)).transpose()
}

/// A kernel's directory of modules.
#[derive(Clone)]
pub struct Modules {
    image: PathBuf,
    directory: PathBuf,
}

impl Modules {
    /// Looks beside the image, in the tree that the image is a part of, and in `/lib/modules`.
    pub fn of(image: &Path) -> Option<Self> {
        let release = release_of(image)?;
        let real = image.canonicalize().ok()?;
        let beside = real.parent().filter(|parent| parent.ends_with(&release)).map(PathBuf::from);
        // An image in ROOT/boot has its modules in ROOT/lib/modules.
        let roots = real.ancestors().nth(2).into_iter().chain([Path::new("/")]);
        let mut directories =
            beside.into_iter().chain(roots.map(|root| root.join("lib/modules").join(&release)));
        let directory = directories.find(|directory| directory.join("modules.dep").exists())?;
        Some(Self { image: image.into(), directory })
    }

    /// The directory that has all of the modules.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    fn index(&self, name: &str) -> Result<String> {
        let path = self.directory.join(name);
        fs::read_to_string(&path).with_path(&path)
    }

    fn paths(&self, files: Vec<&str>) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for path in files.into_iter().map(|file| self.directory.join(file)) {
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        paths
    }

    /// The files to load for the `drivers`, in order. A driver whose name ends in `?` is optional.
    pub fn for_drivers(&self, drivers: &[&str]) -> Result<Vec<PathBuf>> {
        let dependencies = self.index("modules.dep")?;
        let built_in = self.index("modules.builtin")?;
        let mut files = Vec::new();
        for driver in drivers {
            let name = driver.trim_end_matches('?');
            let order = index::load_order(&dependencies, name);
            let is_built_in = || built_in.lines().any(|file| index::is_module(file, name));
            if order.is_empty() && !driver.ends_with('?') && !is_built_in() {
                return Err(Error::MissingModule { kernel: self.image.clone(), name: name.into() });
            }
            files.extend(order);
        }
        Ok(self.paths(files))
    }

    /// The files to load, in order, when the kernel asks for a module by this name or alias. The
    /// `loaded` modules are left out. `None` means that no module has the name.
    pub fn for_request(&self, name: &str, loaded: &[String]) -> Result<Option<Vec<PathBuf>>> {
        let dependencies = self.index("modules.dep")?;
        let mut files = index::load_order(&dependencies, name);
        if files.is_empty() {
            for module in index::modules_with_alias(&self.index("modules.alias")?, name) {
                files.extend(index::load_order(&dependencies, module));
            }
        }
        let is_known = !files.is_empty();
        files.retain(|file| !loaded.iter().any(|module| index::is_module(file, module)));
        Ok(is_known.then(|| self.paths(files)))
    }

    /// The device nodes that must exist before their modules are loaded.
    pub fn device_nodes(&self) -> Vec<DeviceNode> {
        index::device_nodes(&self.index("modules.devname").unwrap_or_default())
    }
}

/// Reads a module's file, and decompresses it, which not every kernel can do by itself.
pub fn read_module(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = BufReader::new(File::open(path)?);
        let mut reader: Box<dyn Read> = match path.extension().and_then(|text| text.to_str()) {
            Some("gz") => Box::new(flate2::bufread::GzDecoder::new(file)),
            Some("xz") => Box::new(lzma_rust2::XzReader::new(file, false)),
            Some("zst") => {
                Box::new(ruzstd::decoding::StreamingDecoder::new(file).map_err(io::Error::other)?)
            }
            _ => Box::new(file),
        };
        let mut module = Vec::new();
        reader.read_to_end(&mut module).map(|_| module)
    };
    read().with_path(path)
}

fn release_of(image: &Path) -> Option<String> {
    match Architecture::of_vmlinuz(image)? {
        Architecture::X86_64 => release_in_header(image),
        Architecture::Aarch64 => release_in_name(&image.canonicalize().ok()?),
    }
}

/// An arm64 image has its release only somewhere in its megabytes, which may be compressed. But
/// distributions call it `vmlinuz-RELEASE` or `RELEASE/vmlinuz`.
fn release_in_name(image: &Path) -> Option<String> {
    let release = match image.file_name()?.to_str()? {
        "vmlinuz" => image.parent()?.file_name()?.to_str()?,
        name => name.strip_prefix("vmlinuz-")?,
    };
    Some(release.into())
}

/// The release that a bzImage's setup header points to.
fn release_in_header(image: &Path) -> Option<String> {
    let image = File::open(image).ok()?;
    let mut pointer = [0; 2];
    image.read_exact_at(&mut pointer, 0x20e).ok()?;
    let offset = 0x200 + u64::from(u16::from_le_bytes(pointer));
    let mut version = [0; 128];
    let len = image.read_at(&mut version, offset).ok()?;
    let release = version[..len].split(|&byte| byte == b' ' || byte == 0).next()?;
    String::from_utf8(release.to_vec()).ok()
}
