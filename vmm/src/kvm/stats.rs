//! KVM's binary statistics of a VM and its vCPUs.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

use kvm_ioctls::{VcpuFd, VmFd};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::IoctlContext;

/// Counts by source, such as `vcpu0`, `_disk0` or `_disk0/queue0`, and then by name.
pub type Counters = BTreeMap<String, BTreeMap<String, u64>>;

const KVM_GET_STATS_FD: libc::Ioctl = libc::_IO(kvm_bindings::KVMIO, 0xce);
const TIMER_ADVANCE: &str = "lapic_timer_advance_ns";

/// `kvm_stats_header`
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    _flags: u32,
    name_len: u32,
    count: u32,
    id_offset: u32,
    desc_offset: u32,
    data_offset: u32,
}

/// `kvm_stats_desc`, without the name that follows it.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct StatsDesc {
    _flags: u32,
    _exponent: i16,
    values: u16,
    offset: u32,
    _bucket_size: u32,
}

struct StatsFile(File);

impl StatsFile {
    /// Returns `None` before Linux 5.14, which answers EINVAL or ENOTTY.
    fn open(object: &impl AsRawFd) -> io::Result<Option<Self>> {
        // SAFETY: the ioctl takes no argument.
        match unsafe { libc::ioctl(object.as_raw_fd(), KVM_GET_STATS_FD, 0) } {
            // SAFETY: the fd is new, and has no other owner.
            fd @ 0.. => Ok(Some(Self(unsafe { File::from_raw_fd(fd) }))),
            _ => match io::Error::last_os_error() {
                error if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTTY)) => {
                    Ok(None)
                }
                error => Err(error).ioctl("KVM_GET_STATS_FD"),
            },
        }
    }

    fn get<T: FromBytes + IntoBytes>(&self, offset: u32) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.0.read_exact_at(value.as_mut_bytes(), offset.into()).map(|()| value)
    }

    fn name(&self, header: &Header, offset: u32) -> io::Result<String> {
        let mut name = vec![0; header.name_len as usize];
        self.0.read_exact_at(&mut name, offset.into())?;
        Ok(CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?.to_string_lossy().into())
    }

    /// Every statistic that is a single value, which leaves out the histograms.
    fn read(&self) -> io::Result<BTreeMap<String, u64>> {
        const DESC_LEN: u32 = size_of::<StatsDesc>() as u32;
        let header: Header = self.get(0)?;
        let mut values = BTreeMap::new();
        for index in 0..header.count {
            let desc = header.desc_offset + index * (DESC_LEN + header.name_len);
            if let StatsDesc { values: 1, offset, .. } = self.get(desc)? {
                values.insert(
                    self.name(&header, desc + DESC_LEN)?,
                    self.get(header.data_offset + offset)?,
                );
            }
        }
        Ok(values)
    }
}

pub struct KvmStats {
    vm_fd: RawFd,
    vm: Option<StatsFile>,
    vcpus: Vec<StatsFile>,
}

impl KvmStats {
    /// Call this before the vCPUs run, since a vCPU's ioctl waits for `KVM_RUN` to return.
    pub fn open<'a>(vm: &VmFd, vcpus: impl Iterator<Item = &'a VcpuFd>) -> io::Result<Self> {
        let vcpus = vcpus.filter_map(|vcpu| StatsFile::open(vcpu).transpose());
        let vcpus = vcpus.collect::<io::Result<_>>()?;
        Ok(Self { vm_fd: vm.as_raw_fd(), vm: StatsFile::open(vm)?, vcpus })
    }

    pub fn read(&self) -> io::Result<Counters> {
        let Some(vm) = &self.vm else { return Ok(Counters::new()) };
        // The id is `kvm-PID`, with the PID that debugfs uses, even inside a PID namespace.
        let header: Header = vm.get(0)?;
        let id = vm.name(&header, header.id_offset)?;
        let debugfs = format!("/sys/kernel/debug/{}-{}", id.replace('-', "/"), self.vm_fd);

        let mut counters = Counters::from([("vm".into(), vm.read()?)]);
        for (index, vcpu) in self.vcpus.iter().enumerate() {
            let name = format!("vcpu{index}");
            let mut values = vcpu.read()?;
            if let Ok(text) = fs::read_to_string(format!("{debugfs}/{name}/{TIMER_ADVANCE}"))
                && let Ok(advance) = text.trim().parse()
            {
                values.insert(TIMER_ADVANCE.into(), advance);
            }
            counters.insert(name, values);
        }
        Ok(counters)
    }
}
