//! Finds the modules that belong to a kernel image.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Error, Result, WithPath};

/// The module files for the `drivers` of the kernel at `image`, in the order to load them. A driver
/// whose name ends in `?` is optional.
///
/// `None` means that the kernel has no modules beside its image or in `/lib/modules`, like a kernel with all of
/// its drivers built in.
pub fn modules(image: &Path, drivers: &[&str]) -> Result<Option<Vec<PathBuf>>> {
    let Some(directory) = module_directory(image) else { return Ok(None) };
    let read = |name| fs::read_to_string(directory.join(name)).with_path(&directory.join(name));
    let files = load_order(&read("modules.dep")?, &read("modules.builtin")?, drivers)
        .map_err(|name| Error::MissingModule { kernel: image.into(), name: name.into() })?;
    Ok(Some(files.iter().map(|file| directory.join(file)).collect()))
}

/// Where the modules of the kernel at `image` are.
pub fn module_directory(image: &Path) -> Option<PathBuf> {
    let release = release_of(image)?;
    let image = image.canonicalize().ok()?;
    // An image in ROOT/boot has its modules in ROOT/lib/modules.
    let roots = image.ancestors().nth(2).into_iter().chain([Path::new("/")]);
    roots
        .map(|root| root.join("lib/modules").join(&release))
        .find(|directory| directory.join("modules.dep").exists())
}

/// The release that a bzImage's setup header points to.
fn release_of(image: &Path) -> Option<String> {
    let mut setup = Vec::new();
    File::open(image).ok()?.take(0x11000).read_to_end(&mut setup).ok()?;
    let pointer = setup.get(0x20e..0x210).filter(|_| setup[0x202..].starts_with(b"HdrS"))?;
    let version = setup.get(0x200 + usize::from(u16::from_le_bytes([pointer[0], pointer[1]]))..)?;
    let release = version.split(|&byte| byte == b' ' || byte == 0).next()?;
    String::from_utf8(release.to_vec()).ok()
}

fn is_module(file: &str, name: &str) -> bool {
    let stem = file.rsplit('/').next().and_then(|file| file.split('.').next());
    stem.is_some_and(|stem| stem.replace('-', "_") == name)
}

/// Fails with the name of a driver that is neither a module nor built in.
fn load_order<'a>(
    dependencies: &str,
    built_in: &str,
    drivers: &[&'a str],
) -> std::result::Result<Vec<String>, &'a str> {
    let mut files: Vec<String> = Vec::new();
    for &driver in drivers {
        let name = driver.trim_end_matches('?');
        let is_optional = driver.ends_with('?');
        let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
        match lines.find(|(file, _)| is_module(file, name)) {
            // A line lists all of a module's dependencies, in the reverse of their load order.
            Some((file, needs)) => {
                for file in needs.split_whitespace().rev().chain([file]) {
                    if !files.iter().any(|known| known == file) {
                        files.push(file.into());
                    }
                }
            }
            None if is_optional || built_in.lines().any(|file| is_module(file, name)) => {}
            None => return Err(driver),
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_dependencies_first_and_once() {
        let dependencies = "k/kvm-amd.ko.xz: k/kvm.ko.xz k/irq.ko.xz\nk/vfio.ko: k/irq.ko.xz\n";
        let order = |drivers| load_order(dependencies, "k/fs/virtiofs.ko\n", drivers);
        assert_eq!(
            order(&["virtiofs", "kvm_amd", "crc?", "vfio?"]).unwrap(),
            ["k/irq.ko.xz", "k/kvm.ko.xz", "k/kvm-amd.ko.xz", "k/vfio.ko"]
        );
        assert_eq!(order(&["vfio", "9p"]), Err("9p"));
    }
}
