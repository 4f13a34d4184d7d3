//! The sending end of the stream.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rangemap::RangeSet;
use ringlet_devices::GuestDevice;
use ringlet_devices::image::{Image, data_ranges};
use ringlet_devices::pmem::MappedImage;
use ringlet_state::migration::{Acceptance, FinalState};
use ringlet_state::{decode, encode};
use ringlet_sys::MIN_PAGE_SIZE;
use ringlet_sys::socket_file::{self, await_listener};
use ringlet_virtqueue::{DirtyLog, Memory};

use super::address::Address;
use super::link::Link;
use super::socket::{Canceller, Socket, TIMEOUT};
use super::stream::{Header, MAX_DATA_LEN, explain, is_refusal, kind};
use super::{Migration, MigrationProgress, MigrationTls, Offer, Round};
use crate::arch;
use crate::device_manager::{OpenDevices, pmem_ranges};
use crate::error::{Error, Result, invalid};
use crate::memory::PmemRange;
use crate::snapshot::{Area, areas, overlap};

const MAX_ACCEPTANCE_LEN: u64 = 64 << 10;

/// What other threads see of a migration, and how they end it.
pub struct Status {
    pub canceller: Arc<Canceller>,
    pub started: Instant,
    pub progress: Mutex<MigrationProgress>,
}

impl Status {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            canceller: Canceller::new()?,
            started: Instant::now(),
            progress: Mutex::default(),
        })
    }

    pub fn progress(&self) -> MigrationProgress {
        let progress = *self.progress.lock();
        let elapsed =
            if progress.downtime.is_some() { progress.elapsed } else { self.started.elapsed() };
        MigrationProgress { elapsed, ..progress }
    }
}

/// An image that ends with this process, so that the receiver can't open it.
enum TemporaryImage {
    Disk(Arc<dyn GuestDevice>),
    Pmem(Arc<MappedImage>),
}

impl TemporaryImage {
    fn image(&self) -> &Image {
        match self {
            Self::Disk(device) => device.image().expect("it was chosen for its image"),
            Self::Pmem(mapped) => mapped.image(),
        }
    }
}

/// All that the stream must copy.
pub struct Contents {
    memory: Memory,
    pmem: Vec<PmemRange>,
    images: Vec<(String, TemporaryImage)>,
    is_local: bool,
}

impl Contents {
    pub fn new(memory: &Memory, devices: &OpenDevices, is_local: bool) -> Self {
        let mut images = Vec::new();
        for device in devices.values().filter(|_| !is_local) {
            let image = match (&device.pmem, device.virtio()) {
                _ if !device.image().is_some_and(Image::is_temporary) => continue,
                (Some(pmem), _) => TemporaryImage::Pmem(pmem.image.clone()),
                (None, Some(disk)) => TemporaryImage::Disk(disk.clone()),
                (None, None) => continue,
            };
            images.push((device.id.clone(), image));
        }
        Self { memory: memory.clone(), pmem: pmem_ranges(devices), images, is_local }
    }

    fn areas(&self) -> Vec<Area<'_>> {
        let mut areas = areas(&self.memory, &self.pmem);
        areas.retain(|area| !(self.is_local && area.is_shared()));
        areas
    }

    /// The end of the guest physical addresses that need a dirty log, if any do.
    pub fn end(&self) -> Option<u64> {
        self.areas().last().map(|area| area.addresses.end)
    }

    /// The id and the length of each image.
    pub fn images(&self) -> Vec<(String, u64)> {
        self.images.iter().map(|(id, image)| (id.clone(), image.image().size())).collect()
    }
}

/// What the receiver has yet to get.
#[derive(Default)]
struct Backlog {
    memory: RangeSet<u64>,
    /// For each of the images.
    images: Vec<RangeSet<u64>>,
}

/// Why a handover has failed.
pub enum HandoverError {
    /// The receiver will never run the guest.
    Refused(io::Error),
    /// It may be running the guest.
    Unconfirmed(io::Error),
}

pub struct Sender {
    output: Output,
    contents: Contents,
    backlog: Backlog,
    is_unix: bool,
    /// The receiver's wall clock minus this host's, in nanoseconds.
    clock_offset: i64,
}

/// Turns ranges into messages.
struct Output {
    link: Link,
    status: Arc<Status>,
    /// The memory that has been sent. The receiver's other RAM has zeroes.
    filled: RangeSet<u64>,
    /// Direct I/O needs a part of this that is aligned.
    buffer: Vec<u8>,
}

fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    result.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
}

impl Sender {
    pub fn connect(migration: &Migration, contents: Contents, status: Arc<Status>) -> Result<Self> {
        let failed = |source: io::Error| {
            let source = match socket_file::is_not_listening(&source) {
                true => {
                    io::Error::new(source.kind(), "nothing listens there; start the receiver first")
                }
                false => source,
            };
            Error::SendMigration { destination: migration.destination.clone(), source }
        };
        let socket = |fd: OwnedFd| Socket::new(fd, status.canceller.clone());
        let address = Address::parse(&migration.destination, migration.tls.as_ref())?;
        let is_unix = matches!(address, Address::Unix(_));
        let link = match address {
            Address::Unix(path) => {
                await_listener(|| socket(socket_file::connect(path)?.into())).map(Link::new)
            }
            Address::Tcp { .. } if migration.is_local => {
                invalid!("a local migration passes file descriptors, and so needs a unix: address")
            }
            Address::Tcp { host, port, tls } => {
                let connect = || await_listener(|| socket(connect_tcp(host, port)?.into()));
                match tls {
                    MigrationTls::Off => connect().map(Link::new),
                    #[cfg(feature = "migration-tls")]
                    MigrationTls::Directory(directory) => {
                        let client = super::tls::Client::new(directory)?;
                        connect().and_then(|socket| client.connect(host, socket))
                    }
                }
            }
        };
        let output = Output {
            link: link.map_err(failed)?,
            status,
            filled: RangeSet::new(),
            buffer: Vec::new(),
        };
        Ok(Self { output, contents, backlog: Backlog::default(), is_unix, clock_offset: 0 })
    }

    /// Whether the link can carry file descriptors.
    pub fn is_unix(&self) -> bool {
        self.is_unix
    }

    /// The receiver's reason, if it has closed the connection after giving one.
    pub fn explain(&mut self, error: io::Error) -> io::Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        if matches!(error.kind(), BrokenPipe | ConnectionReset)
            && let Err(reason) = self.output.link.receive_header()
            && (is_refusal(&reason) || reason.kind() == io::ErrorKind::InvalidData)
        {
            return reason;
        }
        explain(error)
    }

    /// Returns once the receiver has accepted the VM.
    pub fn offer(&mut self, offer: &Offer, fds: Vec<OwnedFd>) -> io::Result<()> {
        let link = &mut self.output.link;
        link.send_greeting()?;
        link.send(kind::OFFER, &encode(offer))?;
        fds.iter().try_for_each(|fd| link.send_fd(fd.as_fd()))?;
        link.flush()?;
        let Acceptance { wall_time } = decode(&link.expect(kind::ACCEPT, MAX_ACCEPTANCE_LEN)?)?;
        self.clock_offset = wall_time.wrapping_sub(arch::wall_time()) as i64;
        Ok(())
    }

    /// Notes everything that is in use. The dirty log must be on already.
    pub fn note_used(&mut self) -> io::Result<()> {
        for area in self.contents.areas() {
            self.backlog.memory.extend(area.used()?);
        }
        for (_, image) in &self.contents.images {
            let mut ranges = RangeSet::new();
            if let TemporaryImage::Disk(_) = image {
                let image = image.image();
                image.take_written();
                ranges.extend(data_ranges(image.file(), image.size())?);
            }
            self.backlog.images.push(ranges);
        }
        Ok(())
    }

    /// Notes what has been written since the last call, and returns the size of the whole backlog.
    pub fn note_dirty(&mut self, log: Option<&DirtyLog>) -> u64 {
        if let Some(log) = log {
            for area in self.contents.areas() {
                self.backlog.memory.extend(log.take(area.addresses));
            }
        }
        for ((_, image), ranges) in self.contents.images.iter().zip(&mut self.backlog.images) {
            if let TemporaryImage::Disk(_) = image {
                let written = image.image().take_written().into_iter();
                ranges.extend(written.filter(|range| !range.is_empty()));
            }
        }
        self.backlog_size()
    }

    fn backlog_size(&self) -> u64 {
        let ranges = self.backlog.images.iter().chain([&self.backlog.memory]);
        ranges.flat_map(RangeSet::iter).map(|range| range.end - range.start).sum()
    }

    /// Sends the backlog, or as much of it as there is time for.
    fn send_backlog(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let remaining_bytes = self.backlog_size();
        let mut progress = self.output.status.progress.lock();
        *progress = MigrationProgress { round: progress.round + 1, remaining_bytes, ..*progress };
        drop(progress);
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        for (index, (_, image)) in (0..).zip(&self.contents.images) {
            let ranges = &mut self.backlog.images[index as usize];
            while !is_late()
                && let Some(range) = take_first(ranges, &(0..u64::MAX))
            {
                self.output.send_image(index, image.image(), range)?;
            }
        }
        for area in self.contents.areas() {
            while !is_late()
                && let Some(range) = take_first(&mut self.backlog.memory, &area.addresses)
            {
                self.output.send_memory(&area, range)?;
            }
        }
        Ok(())
    }

    /// Sends the backlog while the guest runs, and waits until the receiver has it.
    pub fn send_round(&mut self, deadline: Option<Instant>) -> io::Result<Round> {
        let started = Instant::now();
        let dirty_bytes = self.backlog_size();
        let sent_before = self.output.status.progress().sent_bytes;
        self.send_backlog(deadline)?;
        self.output.link.send(kind::SYNC, &[])?;
        self.output.link.expect(kind::SYNC, 0)?;
        let sent_bytes = self.output.status.progress().sent_bytes - sent_before;
        Ok(Round { dirty_bytes, sent_bytes, time: started.elapsed() })
    }

    /// Sends the rest of a guest that has stopped, and returns once the receiver is ready to run it.
    pub fn send_rest(
        &mut self,
        mut state: FinalState,
        lock_fds: &[Arc<OwnedFd>],
    ) -> io::Result<()> {
        // Nothing tracks the stores to such an image.
        for ((_, image), ranges) in self.contents.images.iter().zip(&mut self.backlog.images) {
            if let TemporaryImage::Pmem(mapped) = image {
                ranges.extend(data_ranges(mapped.image().file(), mapped.image().size())?);
            }
        }
        self.send_backlog(None)?;
        // The guest's clocks then advance by the downtime, however the hosts' clocks differ.
        let saved_at = &mut state.machine.clock.saved_at;
        *saved_at = saved_at.saturating_add_signed(self.clock_offset);
        self.output.link.send(kind::STATE, &encode(&state))?;
        lock_fds.iter().try_for_each(|fd| self.output.link.send_fd(fd.as_fd()))?;
        self.output.link.flush()?;
        self.output.link.expect(kind::READY, 0)?;
        self.output.status.canceller.check()
    }

    /// Gives the guest to the receiver.
    pub fn commit(&mut self) -> Result<(), HandoverError> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        let link = &mut self.output.link;
        match link.send(kind::COMMIT, &[]).and_then(|()| link.expect(kind::DONE, 0)) {
            Ok(_) => Ok(()),
            Err(error) if is_refusal(&error) => Err(HandoverError::Refused(error)),
            // A Unix socket gives these errors only if its peer has closed it without reading the message.
            Err(error) if self.is_unix && matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                Err(HandoverError::Refused(error))
            }
            Err(error) => Err(HandoverError::Unconfirmed(explain(error))),
        }
    }

    pub fn record_downtime(&self, downtime: Duration) {
        let status = &self.output.status;
        let mut progress = status.progress.lock();
        progress.downtime = Some(downtime);
        progress.elapsed = status.started.elapsed();
    }
}

/// Removes and returns as much from the start of the ranges `within` as one message holds.
fn take_first(ranges: &mut RangeSet<u64>, within: &Range<u64>) -> Option<Range<u64>> {
    let first = overlap(ranges.overlapping(within).next()?, within);
    let part = first.start..first.end.min(first.start + MAX_DATA_LEN);
    ranges.remove(part.clone());
    Some(part)
}

/// Makes `buffer` large enough, and returns `len` bytes of it that start at a page boundary.
fn aligned(buffer: &mut Vec<u8>, len: u64) -> &mut [u8] {
    buffer.resize(buffer.len().max((len + MIN_PAGE_SIZE) as usize), 0);
    let start = buffer.as_ptr().align_offset(MIN_PAGE_SIZE as usize);
    &mut buffer[start..][..len as usize]
}

impl Output {
    fn count(&self, looked_at: u64, sent: u64) -> io::Result<()> {
        let mut progress = self.status.progress.lock();
        progress.remaining_bytes = progress.remaining_bytes.saturating_sub(looked_at);
        progress.sent_bytes += sent;
        self.status.canceller.check()
    }

    fn send_image(&mut self, index: u32, image: &Image, range: Range<u64>) -> io::Result<()> {
        let len = range.end - range.start;
        let bytes = aligned(&mut self.buffer, len);
        image.file().read_exact_at(bytes, range.start)?;
        self.link.send_header(Header {
            kind: kind::IMAGE,
            image: index,
            offset: range.start,
            len,
        })?;
        self.link.write(bytes)?;
        self.count(len, len)
    }

    /// Leaves out the pages of zeroes for which the receiver has zeroes too.
    fn send_memory(&mut self, area: &Area, range: Range<u64>) -> io::Result<()> {
        let mut sent = 0;
        let mut start = range.start;
        for page in range.clone().step_by(MIN_PAGE_SIZE as usize) {
            if area.is_empty_at(page) && !self.filled.contains(&page) {
                sent += self.send_run(area, start..page)?;
                start = page + MIN_PAGE_SIZE;
            }
        }
        sent += self.send_run(area, start..range.end)?;
        self.count(range.end - range.start, sent)
    }

    /// Returns the run's length.
    fn send_run(&mut self, area: &Area, run: Range<u64>) -> io::Result<u64> {
        let len = run.end - run.start;
        if len == 0 {
            return Ok(0);
        }
        self.link.send_header(Header { kind: kind::MEMORY, image: 0, offset: run.start, len })?;
        match area.slice(&run) {
            Some(memory) => self.link.write_memory(memory)?,
            None => {
                let bytes = aligned(&mut self.buffer, len);
                area.read(run.start, bytes)?;
                self.link.write(bytes)?;
            }
        }
        self.filled.insert(run);
        Ok(len)
    }
}
