//! KVM's own statistics of a VM and its vCPUs.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

use kvm_ioctls::{VcpuFd, VmFd};
use zerocopy::{FromBytes, IntoBytes};

use super::ioctl::Named;
use crate::Counters;

const KVM_GET_STATS_FD: libc::Ioctl = libc::_IO(kvm_bindings::KVMIO, 0xce);
const TIMER_ADVANCE: &str = "lapic_timer_advance_ns";

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    _flags: u32,
    name_len: u32,
    count: u32,
    id_at: u32,
    descriptors_at: u32,
    values_at: u32,
}

/// The name follows.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    _flags: u32,
    _exponent: i16,
    values: u16,
    offset: u32,
    _bucket_size: u32,
}

struct StatsFile(File);

impl StatsFile {
    /// Linux before 5.14 has none, and says EINVAL or ENOTTY.
    fn of(object: &impl AsRawFd) -> io::Result<Option<Self>> {
        // SAFETY: the ioctl takes no argument.
        match unsafe { libc::ioctl(object.as_raw_fd(), KVM_GET_STATS_FD, 0) } {
            // SAFETY: the descriptor is new, and has no other owner.
            fd @ 0.. => Ok(Some(Self(unsafe { File::from_raw_fd(fd) }))),
            _ => match io::Error::last_os_error() {
                error if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTTY)) => {
                    Ok(None)
                }
                error => Err(error).named("KVM_GET_STATS_FD"),
            },
        }
    }

    fn get<T: FromBytes + IntoBytes>(&self, at: u32) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.0.read_exact_at(value.as_mut_bytes(), at.into()).map(|()| value)
    }

    fn name(&self, header: &Header, at: u32) -> io::Result<String> {
        let mut name = vec![0; header.name_len as usize];
        self.0.read_exact_at(&mut name, at.into())?;
        Ok(CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?.to_string_lossy().into())
    }

    /// Everything but the histograms.
    fn read(&self) -> io::Result<BTreeMap<String, u64>> {
        const FIXED: u32 = size_of::<Descriptor>() as u32;
        let (header, mut values) = (self.get::<Header>(0)?, BTreeMap::new());
        for index in 0..header.count {
            let at = header.descriptors_at + index * (FIXED + header.name_len);
            if let Descriptor { values: 1, offset, .. } = self.get(at)? {
                values
                    .insert(self.name(&header, at + FIXED)?, self.get(header.values_at + offset)?);
            }
        }
        Ok(values)
    }
}

pub struct KvmCounters {
    vm_fd: RawFd,
    vm: Option<StatsFile>,
    vcpus: Vec<StatsFile>,
}

impl KvmCounters {
    /// This comes before the vCPUs run, since it would then wait for each to leave the guest.
    pub fn open<'a>(vm: &VmFd, vcpus: impl Iterator<Item = &'a VcpuFd>) -> io::Result<Self> {
        let vcpus = vcpus.filter_map(|it| StatsFile::of(it).transpose());
        let vcpus = vcpus.collect::<io::Result<_>>()?;
        Ok(Self { vm_fd: vm.as_raw_fd(), vm: StatsFile::of(vm)?, vcpus })
    }

    pub fn read(&self) -> io::Result<Counters> {
        let Some(vm) = &self.vm else { return Ok(Counters::new()) };
        // The id has the VM's creator as the host knows it, also from inside a PID namespace.
        let header: Header = vm.get(0)?;
        let id = vm.name(&header, header.id_at)?;
        let debug = format!("/sys/kernel/debug/{}-{}", id.replace('-', "/"), self.vm_fd);

        let mut counters = Counters::from([("vm".into(), vm.read()?)]);
        for (index, vcpu) in self.vcpus.iter().enumerate() {
            let (name, mut values) = (format!("vcpu{index}"), vcpu.read()?);
            let advance = fs::read_to_string(format!("{debug}/{name}/{TIMER_ADVANCE}")).ok();
            values.extend(
                advance.and_then(|it| Some((TIMER_ADVANCE.into(), it.trim().parse().ok()?))),
            );
            counters.insert(name, values);
        }
        Ok(counters)
    }
}
