//! Finds and opens a device, and says what to do if that fails.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use vfio_ioctls::{VfioContainer, VfioDevice, VfioDeviceFd, VfioError};

/// The file that gives a VFIO container.
pub const CONTAINER: &str = "/dev/vfio/vfio";
/// The sysfs directory that is read to explain a failure.
pub const GROUPS: &str = "/sys/kernel/iommu_groups";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// Drivers that do no DMA of their own, and so may share a group with a guest's device.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];

/// A device that is behind an IOMMU.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// The device's directory in sysfs.
    pub path: PathBuf,
    /// The number of the device's IOMMU group.
    pub group: u32,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn linked_name(link: PathBuf) -> Option<String> {
    Some(name_of(&link.read_link().ok()?))
}

fn how_to_bind(name: &str) -> String {
    format!("`driverctl set-override {name} vfio-pci`")
}

/// The sysfs path for a PCI address, with or without its domain.
fn in_sysfs(device: &Path) -> PathBuf {
    match device.to_str().filter(|text| !text.contains('/')).map(str::to_ascii_lowercase) {
        Some(address) if address.matches(':').count() == 1 => {
            format!("{PCI_DEVICES}/0000:{address}").into()
        }
        Some(address) if address.contains(':') => Path::new(PCI_DEVICES).join(address),
        _ => device.into(),
    }
}

impl Location {
    /// Takes a PCI address or a path in sysfs, and opens nothing.
    pub fn find(device: &Path) -> io::Result<Self> {
        let path = in_sysfs(device).canonicalize().ok().filter(|path| path.join("uevent").exists());
        let path = path.ok_or_else(|| {
            let advice = "there is no such device; `lspci -D` lists addresses like 0000:01:00.0";
            io::Error::new(ErrorKind::NotFound, advice)
        })?;
        let group = linked_name(path.join("iommu_group")).and_then(|name| name.parse().ok());
        let group = group.ok_or_else(|| {
            io::Error::other(
                "it is behind no IOMMU; turn on VT-d or AMD-Vi in the firmware, and on Intel boot \
                 with intel_iommu=on",
            )
        })?;
        Ok(Self { path, group })
    }

    /// For a PCI device, this is its address.
    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    /// The file that gives access to the device.
    pub fn group_file(&self) -> PathBuf {
        Path::new(CONTAINER).with_file_name(self.group.to_string())
    }

    /// A container, which is an address space for DMA that other devices can join. Each group that
    /// joins is also added to the `hypervisor`'s VFIO device.
    pub fn open_container(
        &self,
        hypervisor: Option<Arc<VfioDeviceFd>>,
    ) -> io::Result<Arc<VfioContainer>> {
        VfioContainer::new(hypervisor).map(Arc::new).map_err(|error| self.explain(error))
    }

    /// Puts the device in `container`, and resets it.
    pub fn open(&self, container: Arc<VfioContainer>) -> io::Result<VfioDevice> {
        VfioDevice::new(&self.path, container, true).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: VfioError) -> io::Error {
        let file = match error {
            VfioError::OpenContainer(_) => CONTAINER.into(),
            _ => self.group_file(),
        };
        let file = file.display();
        let (kind, message) = match &error {
            VfioError::OpenContainer(cause) | VfioError::OpenGroup(cause, _) => {
                match cause.kind() {
                    ErrorKind::NotFound => (cause.kind(), self.wrong_driver()),
                    ErrorKind::PermissionDenied => (
                        cause.kind(),
                        Some(format!(
                            "this process may not open {file}; root can allow it with `chown $USER {file}`"
                        )),
                    ),
                    ErrorKind::ResourceBusy => (
                        cause.kind(),
                        Some(format!("its IOMMU group is in use; stop what has {file} open")),
                    ),
                    kind => (kind, None),
                }
            }
            VfioError::GroupGetDeviceFD(_) => (ErrorKind::Other, self.wrong_driver()),
            VfioError::GroupViable => {
                (ErrorKind::Other, self.wrong_driver().or_else(|| self.shared_group()))
            }
            VfioError::ContainerSetIOMMU(cause) if cause.errno() == libc::EPERM => {
                let advice = "the host doesn't remap interrupts; turn that on in its firmware";
                (ErrorKind::PermissionDenied, Some(advice.into()))
            }
            _ => (ErrorKind::Other, None),
        };
        io::Error::new(kind, message.unwrap_or_else(|| error.to_string()))
    }

    fn wrong_driver(&self) -> Option<String> {
        let state = match linked_name(self.path.join("driver")) {
            Some(driver) if driver.contains("vfio") => return None,
            Some(driver) => format!("its driver is {driver}"),
            None => "it has no driver".into(),
        };
        Some(format!("{state}; root can give it to vfio-pci with {}", how_to_bind(&self.name())))
    }

    fn shared_group(&self) -> Option<String> {
        let members = self.path.join("iommu_group/devices").read_dir().ok()?.flatten();
        let mut others: Vec<_> = members
            .filter_map(|entry| {
                Some((name_of(&entry.path()), linked_name(entry.path().join("driver"))?))
            })
            .filter(|(_, driver)| {
                !driver.contains("vfio") && !HARMLESS_DRIVERS.contains(&&**driver)
            })
            .collect();
        others.sort();
        let list: Vec<_> =
            others.iter().map(|(name, driver)| format!("{name} ({driver})")).collect();
        Some(format!(
            "it shares the IOMMU group {} with {}, which the host uses; give all of the group to \
             vfio-pci, as with {}, or move the card to another slot",
            self.group,
            list.join(", "),
            how_to_bind(&others.first()?.0),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_be_written_as_lspci_does() {
        for device in ["0000:0a:1f.0", "0A:1F.0", "/sys/bus/pci/devices/0000:0a:1f.0/"] {
            assert_eq!(in_sysfs(device.as_ref()), Path::new("/sys/bus/pci/devices/0000:0a:1f.0"));
        }
    }
}
