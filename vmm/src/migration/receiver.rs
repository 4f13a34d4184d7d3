//! The receiving end of the stream, which trusts nothing in it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, mem};

use parking_lot::Mutex;
use ringlet_devices::pmem::Writes;
use ringlet_state::migration::{Acceptance, FdRole, FinalState};
use ringlet_state::snapshot::ArchTag;
use ringlet_state::{decode, encode};
use ringlet_sys::socket_file::SocketFile;
use ringlet_sys::{MIN_PAGE_SIZE, sigxfsz};
use ringlet_virtqueue::Memory;
use rustix::fs::{FallocateFlags, fallocate};

use super::link::Link;
use super::socket::TIMEOUT;
use super::stream::{Header, MAX_DATA_LEN, explain, kind, malformed};
use super::{MigrationListener, Offer};
use crate::config::{Connection, Root, ScratchDisk, VmConfig};
use crate::device_manager::{DeviceOpener, Inheritance, pmem_ranges, temporary_file};
use crate::error::{Error, Result, chain};
use crate::snapshot::{Area, areas, check_arch};
use crate::{arch, kvm, memory};

const MAX_OFFER_LEN: u64 = 4 << 20;
/// Most of the state is the files that the guest knows in its shares.
const MAX_STATE_LEN: u64 = 1 << 30;
const MAX_FDS: usize = 2048;
const MAX_IMAGES: usize = 256;
/// While the guest runs, its sender may be busy flushing disks, and the receiver holds no lock.
const PRECOPY_TIMEOUT: Duration = Duration::from_secs(600);

/// A VM that has been offered. Dropping this before the handover leaves it with its sender.
pub struct Incoming {
    pub offer: Offer,
    /// `None` once the sender has been told the outcome.
    link: Mutex<Option<Link>>,
    inheritance: Mutex<Inheritance>,
    listeners: Vec<Arc<SocketFile>>,
}

impl fmt::Debug for Incoming {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Incoming")
    }
}

fn failed(error: io::Error) -> Error {
    Error::receiving(explain(error))
}

fn read_offer(link: &mut Link) -> io::Result<(Offer, Inheritance)> {
    link.expect_greeting()?;
    let bytes = link.expect(kind::OFFER, MAX_OFFER_LEN)?;
    // Another architecture has other keys, so the architecture is the cause to report.
    check_arch(&decode::<ArchTag>(&bytes)?.arch)?;
    let mut offer: Offer = decode(&bytes)?;
    if offer.fds.len() > MAX_FDS || offer.images.len() > MAX_IMAGES {
        return Err(malformed("it lists too many files"));
    }
    let mut inheritance = Inheritance::default();
    for role in mem::take(&mut offer.fds) {
        let fd = link.expect_fd()?;
        if let FdRole::Image(id) | FdRole::Tap(id) = &role {
            offer.config.replace_lost_fd(id, &fd)?;
        }
        inheritance.add(role, fd);
    }
    Ok((offer, inheritance))
}

impl Incoming {
    pub fn accept(listener: &MigrationListener) -> Result<Self> {
        let mut link = listener.accept().map_err(failed)?;
        let (offer, inheritance) = read_offer(&mut link).map_err(|error| {
            let error = failed(error);
            let _ = link.send_failure(&chain(&error));
            error
        })?;
        let listeners = inheritance.listeners.0.clone();
        Ok(Self { offer, link: Mutex::new(Some(link)), inheritance: inheritance.into(), listeners })
    }

    /// Tells the sender why it must keep the VM, unless it has given that away already.
    pub fn refuse(&self, error: &Error) {
        if let Some(mut link) = self.link.lock().take() {
            let _ = link.send_failure(&chain(error));
        }
    }

    fn with_link<T>(&self, task: impl FnOnce(&mut Link) -> io::Result<T>) -> Result<T> {
        let mut link = self.link.lock();
        let ended = || io::Error::other("this migration has ended already");
        link.as_mut().ok_or_else(ended).and_then(task).map_err(failed)
    }

    /// Receives the guest's memory and temporary images, and at last its state. From then on the guest is
    /// stopped, and its other devices can be opened.
    pub fn receive(
        &self,
        config: &VmConfig,
        opener: &mut DeviceOpener,
    ) -> Result<(Memory, FinalState)> {
        if let Some(processor) = &self.offer.processor {
            arch::check_processor(&kvm::open()?, processor).map_err(failed)?;
        }
        opener.inheritance = mem::take(&mut *self.inheritance.lock());
        let images = self.make_temporary_images(config, opener)?;
        check_paths(config, opener)?;
        // The guest's writes to these arrive with its memory.
        for pmem in config.pmem.iter().filter(|pmem| pmem.writes() == Writes::Discarded) {
            opener.add_pmem(&pmem.clone().force_raw(true))?;
        }
        let memory = match opener.inheritance.ram.take() {
            Some(memfd) => memory::adopt(&config.memory, memfd).map_err(failed)?,
            None => memory::allocate(&config.memory, &[])?,
        };
        let pmem = pmem_ranges(&opener.devices);
        let areas = areas(&memory, &pmem);
        let state = self.with_link(|link| {
            link.send(kind::ACCEPT, &encode(&Acceptance { wall_time: arch::wall_time() }))?;
            link.set_timeout(PRECOPY_TIMEOUT);
            let state = sigxfsz::blocked_during(|| receive_until_state(link, &areas, &images));
            link.set_timeout(TIMEOUT);
            let state = state?;
            for (id, role) in &state.lock_fds {
                let fd = link.expect_fd()?.into();
                opener.inheritance.locks.entry(id.clone()).or_default().insert(*role, fd);
            }
            Ok(state)
        })?;
        Ok((memory, state))
    }

    /// Gives the opener its temporary images, and returns those that the stream fills.
    fn make_temporary_images(
        &self,
        config: &VmConfig,
        opener: &mut DeviceOpener,
    ) -> Result<Vec<(File, u64)>> {
        let is_temporary = |id: &String| match id.as_str() {
            ScratchDisk::ID => config.scratch_disk().is_some_and(|disk| disk.path.is_none()),
            _ => config.has_temporary_image(id),
        };
        let inherited = opener.inheritance.images.extract_if(.., |id, _| is_temporary(id));
        opener.restored_images.extend(inherited);
        let mut images = Vec::new();
        for (id, len) in &self.offer.images {
            let file = temporary_file(|file| file.set_len(*len))?;
            images.push((file.try_clone().map_err(failed)?, *len));
            opener.restored_images.insert(id.clone(), file);
        }
        // The original of such an image must not be opened in its place.
        let ids =
            config.disks.iter().map(|disk| &disk.id).chain(config.pmem.iter().map(|pmem| &pmem.id));
        if ids.filter(|id| is_temporary(id)).any(|id| !opener.restored_images.contains_key(id)) {
            return Err(failed(malformed("a temporary image is missing")));
        }
        Ok(images)
    }

    /// Tells the sender that the guest can run here, and waits until it may. After that, no failure
    /// here tells the sender to go on.
    pub fn await_commit(&self) -> Result<Committed> {
        self.with_link(|link| {
            link.send(kind::READY, &[])?;
            link.expect(kind::COMMIT, 0)
        })?;
        self.listeners.iter().for_each(|listener| listener.set_owns_file(true));
        Ok(Committed(self.link.lock().take()))
    }
}

/// The link to a sender that has given its guest away.
pub struct Committed(Option<Link>);

impl Committed {
    /// Tells the sender that the guest is running, which is true whether or not it gets to know.
    pub fn finish(self) {
        if let Some(Err(error)) = self.0.map(|mut link| link.send(kind::DONE, &[])) {
            tracing::warn!(
                "the VM has arrived, but its sender can't be told, and must be stopped: {error}"
            );
        }
    }
}

/// Refuses a missing file now, and not once all memory has been sent and the guest is stopped.
fn check_paths(config: &VmConfig, opener: &DeviceOpener) -> Result<()> {
    const SOCKET: &str = "a vhost-user socket";
    let mut paths: Vec<(&str, &'static str, Option<&Path>)> = Vec::new();
    for disk in &config.disks {
        paths.push((&disk.id, "a disk", disk.path.as_deref()));
        paths.push((&disk.id, SOCKET, disk.socket.as_deref()));
    }
    for share in &config.shares {
        paths.push((&share.id, "a shared directory", share.path.as_deref()));
        paths.push((&share.id, SOCKET, share.socket.as_deref()));
    }
    paths.extend(config.pmem.iter().map(|pmem| (&*pmem.id, "pmem", Some(&*pmem.path))));
    for network in &config.networks {
        if let Connection::VhostUser(socket) = network.connection() {
            paths.push((&network.id, SOCKET, Some(socket)));
        }
    }
    paths.extend(
        config
            .vsock
            .iter()
            .map(|vsock| (&*vsock.id, SOCKET, vsock.daemon_socket().map(|path| -> &Path { path }))),
    );
    if let Some(Root::Directory(path)) = &config.root {
        paths.push(("", "the root", Some(path)));
    }
    let Inheritance { images, daemons, .. } = &opener.inheritance;
    for (id, role, path) in paths {
        let is_open = images.contains_key(id)
            || daemons.contains_key(id)
            || opener.restored_images.contains_key(id);
        if let Some(path) = path.filter(|_| !is_open) {
            path.metadata().map_err(Error::unusable(role, path))?;
        }
    }
    Ok(())
}

fn receive_until_state(
    link: &mut Link,
    areas: &[Area],
    images: &[(File, u64)],
) -> io::Result<FinalState> {
    loop {
        let header = link.receive_header()?;
        match header.kind {
            kind::MEMORY => receive_memory(link, header, areas)?,
            kind::IMAGE => receive_image(link, header, images)?,
            kind::SYNC if header.len == 0 => link.send(kind::SYNC, &[])?,
            kind::STATE => return decode(&link.receive_body(header, MAX_STATE_LEN)?),
            _ => return Err(malformed("a message is out of place")),
        }
    }
}

fn receive_memory(link: &mut Link, header: Header, areas: &[Area]) -> io::Result<()> {
    let range = header.offset..header.offset.saturating_add(header.len);
    let has_range =
        |area: &&Area| area.addresses.start <= range.start && range.end <= area.addresses.end;
    let area = areas.iter().find(has_range).ok_or_else(|| {
        io::Error::other(
            "it has memory that this VM lacks; a pmem image may need discard_writes=on",
        )
    })?;
    match area.slice(&range) {
        Some(memory) => link.read_memory(memory),
        None => area.write(range.start, &link.receive_body(header, MAX_DATA_LEN)?),
    }
}

fn receive_image(link: &mut Link, header: Header, images: &[(File, u64)]) -> io::Result<()> {
    let image = images.get(header.image as usize);
    let (file, _) = image
        .filter(|(_, len)| header.offset.saturating_add(header.len) <= *len)
        .ok_or_else(|| malformed("data lie outside their image"))?;
    let bytes = link.receive_body(header, MAX_DATA_LEN)?;
    let is_zeroes = |page: &[u8]| page == [0; MIN_PAGE_SIZE as usize];
    let mut rest = &bytes[..];
    // The image stays as sparse as it was.
    while let Some(first) = rest.chunks(MIN_PAGE_SIZE as usize).next() {
        let is_hole = is_zeroes(first);
        let pages =
            rest.chunks(MIN_PAGE_SIZE as usize).take_while(|page| is_zeroes(page) == is_hole);
        let offset = header.offset + (bytes.len() - rest.len()) as u64;
        let run = rest.split_off(..pages.map(<[u8]>::len).sum()).expect("the run is a part of it");
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !is_hole || fallocate(file, hole, offset, run.len() as u64).is_err() {
            file.write_all_at(run, offset)?;
        }
    }
    Ok(())
}
