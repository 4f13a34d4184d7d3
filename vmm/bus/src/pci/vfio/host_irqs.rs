//! Enables a device's MSI or MSI-X vectors on the host.
//!
//! A host that is short of vectors enables none, and `VFIO_DEVICE_SET_IRQS` then returns how many it
//! could give. `vfio-ioctls` takes that positive number for success.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ringlet_sys::event::EventFd;
use vfio_bindings::bindings::vfio::*;
use vfio_ioctls::VfioDevice;

const SET_IRQS: libc::Ioctl = libc::_IO(VFIO_TYPE as u32, VFIO_BASE + 10);

/// Has as many vectors of the IRQ `index` as the host can give signal `events`, and returns their count.
pub fn enable(device: &VfioDevice, index: u32, events: &[Arc<EventFd>]) -> io::Result<usize> {
    with_most_vectors(events.len(), |count| set_irqs(device, index, &events[..count]))
}

/// `request` returns 0 if it has enabled that many vectors, and otherwise how many are available.
fn with_most_vectors(
    mut count: usize,
    mut request: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match request(count)? {
            0 => return Ok(count),
            available if available < count => count = available,
            _ => return Err(io::Error::other("the host has no free interrupt vectors")),
        }
    }
}

fn set_irqs(device: &VfioDevice, index: u32, events: &[Arc<EventFd>]) -> io::Result<usize> {
    let size = size_of::<vfio_irq_set>() + events.len() * size_of::<u32>();
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    // The fields of `vfio_irq_set`: argsz, flags, index, start and count. The fds follow.
    let mut words = vec![size as u32, flags, index, 0, events.len() as u32];
    words.extend(events.iter().map(|event| event.as_raw_fd() as u32));
    // SAFETY: the kernel only reads, and no more than the first word says.
    match unsafe { libc::ioctl(device.as_raw_fd(), SET_IRQS, words.as_ptr()) } {
        ..0 => Err(io::Error::last_os_error()),
        available => Ok(available as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_short_of_vectors_is_asked_for_fewer() {
        let host_with = |free: usize| move |count| Ok(if count <= free { 0 } else { free });
        assert_eq!(with_most_vectors(64, host_with(64)).unwrap(), 64);
        assert_eq!(with_most_vectors(64, host_with(5)).unwrap(), 5);
        assert!(with_most_vectors(1, |_| Ok(1)).is_err());
    }
}
