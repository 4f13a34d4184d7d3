//! The contenders.

use std::path::PathBuf;

use ringlet_bench_support::files::on_path;
use ringlet_bench_support::vmm;

#[derive(Clone, Copy, PartialEq)]
pub enum Vmm {
    /// `ringlet vm`, with a Unix socket.
    Ringlet,
    /// The `ringlet` crate, with a tokio stream.
    Library,
    /// `ringlet vm` with TCP over virtio-net and a tap.
    Tcp,
    /// `ringlet vm` and a daemon that has only the first few of the device's optimizations.
    Stripped {
        optimizations: usize,
        ring: &'static str,
    },
    Firecracker,
    CloudHypervisor,
    /// QEMU, with the host kernel's device.
    VhostVsock,
}

impl Vmm {
    pub fn console(self) -> &'static str {
        if self == Self::Firecracker { vmm::Vmm::Firecracker } else { vmm::Vmm::Ringlet }.console()
    }

    /// The path of the VMM's program. The error is the name of the missing program.
    pub fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::Firecracker => on_path("firecracker"),
            Self::CloudHypervisor => on_path("cloud-hypervisor"),
            Self::VhostVsock => on_path("qemu-system-x86_64"),
            _ => Ok(env!("CARGO_BIN_EXE_ringlet").into()),
        }
    }
}

#[derive(PartialEq)]
pub struct Contender {
    pub name: &'static str,
    pub vmm: Vmm,
    /// Whether the guest's kernel has Ringlet's patches.
    pub is_patched: bool,
}

impl Contender {
    pub fn label(&self) -> String {
        format!("{}, {} guest", self.name, if self.is_patched { "patched" } else { "stock" })
    }
}

const fn stock(name: &'static str, vmm: Vmm) -> Contender {
    Contender { name, vmm, is_patched: false }
}

const fn patched(name: &'static str, vmm: Vmm) -> Contender {
    Contender { name, vmm, is_patched: true }
}

const fn stripped(name: &'static str, optimizations: usize, ring: &'static str) -> Contender {
    stock(name, Vmm::Stripped { optimizations, ring })
}

pub const CONTENDERS: &[Contender] = &[
    stock("Ringlet", Vmm::Ringlet),
    patched("Ringlet", Vmm::Ringlet),
    stock("Library stream", Vmm::Library),
    patched("Library stream", Vmm::Library),
    stock("Firecracker", Vmm::Firecracker),
    patched("Firecracker", Vmm::Firecracker),
    stock("Cloud Hypervisor", Vmm::CloudHypervisor),
    patched("Cloud Hypervisor", Vmm::CloudHypervisor),
    stock("vhost-vsock", Vmm::VhostVsock),
    patched("vhost-vsock", Vmm::VhostVsock),
    stock("TCP over virtio-net", Vmm::Tcp),
    stripped("Daemon with no optimization", 0, "split"),
    stripped("Daemon + lazy credit", 1, "split"),
    stripped("Daemon + gathered writes", 2, "split"),
    stripped("Daemon + scattered reads", 3, "split"),
    stripped("Daemon + packed ring", 3, "packed"),
];
