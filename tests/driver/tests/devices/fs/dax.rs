//! Mappings, and requests that point into the window.

use ringlet_devices::fs::WINDOW_REGION;
use ringlet_devices::regions::CHUNK;
use ringlet_test_driver::fuse::REQUESTS;
use ringlet_test_driver::regions::address;
use ringlet_test_driver::ring::Buffer;
use vm_memory::{Bytes, GuestAddress};

use super::*;

const WINDOW: u64 = 8 * CHUNK;

fn with_window(host: &TempDir, access: Access) -> Mount {
    mount(
        &host.path().join("share"),
        Options { access, window: Some(WINDOW), ..Options::default() },
    )
}

pub fn map(guest: &mut Mount, node: u64, [moffset, len]: [u64; 2], flags: u64) -> Result<(), i32> {
    let request = SetupMappingIn { fh: u64::MAX, foffset: 0, len, flags, moffset };
    guest.call(SETUPMAPPING, node, &[request.as_bytes()]).map(drop)
}

#[test]
fn only_files_are_mapped_and_only_within_the_window() {
    let host = host();
    let guest = &mut with_window(&host, Access::ReadOnly);
    let [file, link] = ["file", "to-file"].map(|name| guest.lookup(name).unwrap());
    for range in
        [[WINDOW, CHUNK], [CHUNK.wrapping_neg(), 2 * CHUNK], [0, 0], [4096, CHUNK], [0, 4096]]
    {
        assert_eq!(map(guest, file, range, 0), Err(EINVAL));
    }
    assert_eq!([link, ROOT_ID].map(|node| map(guest, node, [0, CHUNK], 0)), [Err(EINVAL); 2]);
    assert_eq!(map(guest, file, [0, CHUNK], SETUPMAPPING_FLAG_WRITE), Err(EROFS));

    let removal = [1u32.as_bytes(), [CHUNK, CHUNK].as_bytes()].concat();
    for (opcode, argument) in [(REMOVEMAPPING, &removal[..]), (DESTROY, &[])] {
        map(guest, file, [CHUNK, CHUNK], 0).unwrap();
        assert_eq!(guest.driver.regions.read(WINDOW_REGION, CHUNK), Some(*b"contents"));
        guest.call(opcode, file, &[argument]).unwrap();
        assert_eq!(guest.driver.regions.read::<1>(WINDOW_REGION, CHUNK), None);
    }
}

#[test]
fn requests_may_point_into_the_window_even_where_it_has_nothing() {
    let host = host();
    let guest = &mut with_window(&host, Access::ReadWrite);
    let file = guest.lookup("file").unwrap();
    let fh = guest.open(file, O_RDWR).unwrap();
    map(guest, file, [0, CHUNK], 0).unwrap();
    let (memory, base) = guest.driver.reserve();
    let write = IoIn { fh, offset: 8, size: 4, ..Default::default() };
    let request =
        [guest.header(WRITE, file, size_of::<IoIn>() + 4).as_bytes(), write.as_bytes()].concat();
    memory.mapping().write_slice(&request, GuestAddress(base)).unwrap();
    let [mapped, past_the_end, unmapped] =
        [0, 4096, CHUNK].map(|offset| address(WINDOW_REGION) + offset);
    let reply = base + 4096;

    for (addresses, error) in [
        ([base, mapped, reply], Some(0)),
        ([base, past_the_end, reply], Some(libc::EFAULT)),
        ([base, unmapped, reply], Some(libc::EFAULT)),
        ([unmapped, mapped, reply], Some(libc::ENOSYS)),
        ([base, mapped, mapped], None),
        ([past_the_end, unmapped, past_the_end], None),
    ] {
        let shapes = [(request.len() as u32, false), (4, false), (24, true)];
        let buffers = addresses.into_iter().zip(shapes);
        let buffers: Vec<_> =
            buffers.map(|(address, (len, writable))| Buffer { address, len, writable }).collect();
        guest.driver.ring(REQUESTS).add(&buffers, None).unwrap();
        guest.driver.kick(REQUESTS);
        ringlet_test_driver::daemon::eventually("the request is complete", || {
            guest.driver.ring(REQUESTS).take_used().is_some()
        });
        let found: i32 = memory.mapping().read_obj(GuestAddress(reply + 4)).unwrap();
        assert!(error.is_none_or(|error| found == -error), "{addresses:x?} gave {found}");
    }
    assert_eq!(fs::read(host.path().join("share/file")).unwrap(), b"contentscont");
}
