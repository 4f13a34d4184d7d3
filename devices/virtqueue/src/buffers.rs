//! Byte-stream views of a request's buffers. Small headers are copied, and the rest is passed to
//! vectored system calls.
//!
//! The guest may change these bytes at any time, so no Rust reference to them is ever formed.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device_memory::{try_read, try_write};

/// The most buffers that one vectored system call takes.
const IOV_MAX: usize = libc::UIO_MAXIOV as usize;

/// A buffer in guest memory, by host address.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) host: usize,
    pub(crate) len: usize,
}

/// `len` bytes of `segments`, from `skip` bytes in. The borrow of the chain keeps them mapped.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    segments: &'a [Segment],
    skip: usize,
    len: usize,
    /// Whether some bytes may be in device memory, which only system calls can access safely.
    has_device_memory: bool,
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn new(segments: &'a [Segment], len: usize, has_device_memory: bool) -> Self {
        Self { segments, skip: 0, len, has_device_memory }
    }

    #[inline]
    fn split_at(self, middle: usize) -> Option<(Self, Self)> {
        (middle <= self.len).then(|| (self.limit(middle), self.skip(middle)))
    }

    #[inline]
    fn skip(self, len: usize) -> Self {
        let len = self.len.min(len);
        let (mut segments, mut skip) = (self.segments, self.skip + len);
        while let [first, rest @ ..] = segments
            && first.len <= skip
        {
            (segments, skip) = (rest, skip - first.len);
        }
        Self { segments, skip, len: self.len - len, ..self }
    }

    #[inline]
    fn limit(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// The start and length of each contiguous piece.
    #[inline]
    fn pieces(self) -> impl Iterator<Item = (*mut u8, usize)> {
        let (mut skip, mut left) = (self.skip, self.len);
        self.segments.iter().map_while(move |segment| {
            (left > 0).then(|| {
                let start = ptr::with_exposed_provenance_mut(segment.host + skip);
                let len = (segment.len - skip).min(left);
                (skip, left) = (0, left - len);
                (start, len)
            })
        })
    }

    #[inline]
    fn vectors(self) -> impl Iterator<Item = libc::iovec> {
        let pieces = self.pieces().filter(|&(_, len)| len > 0);
        pieces.map(|(start, len)| libc::iovec { iov_base: start.cast(), iov_len: len })
    }

    /// Bytes that are no longer mapped read as zeroes.
    #[cold]
    fn read_via_kernel(self, target: &mut [u8]) -> usize {
        let mut done = 0;
        for (start, len) in self.limit(target.len()).pieces() {
            target[done..][..len].fill(0);
            try_read(start.addr(), &mut target[done..][..len]);
            done += len;
        }
        done
    }

    #[cold]
    fn write_via_kernel(self, source: &[u8]) -> usize {
        let mut done = 0;
        for (start, len) in self.limit(source.len()).pieces() {
            // SAFETY: the piece is either guest memory or an invalid address, so nothing refers to
            // it.
            unsafe { try_write(&source[done..][..len], start) };
            done += len;
        }
        done
    }

    fn call(self, call: impl Fn(*mut libc::iovec, libc::c_int) -> isize) -> io::Result<usize> {
        call_with(self.vectors(), call)
    }

    /// Repeats a `preadv` or `pwritev` until the span is done or `step` moves no bytes. As with
    /// `write(2)`, an error after some progress gives a short count, and the next request gets the
    /// error.
    fn transfer(
        self,
        offset: u64,
        step: impl Fn(Self, libc::off_t) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut done = 0;
        while done < self.len {
            let position = offset.checked_add(done as u64).and_then(|sum| sum.try_into().ok());
            let position = position.ok_or(io::Error::from_raw_os_error(libc::EINVAL))?;
            match step(self.skip(done), position) {
                Ok(0) => break,
                Ok(moved) => done += moved,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(done)
    }
}

/// Runs a vectored system call on the first [`IOV_MAX`] of `all`.
fn call_with(
    all: impl Iterator<Item = libc::iovec>,
    call: impl Fn(*mut libc::iovec, libc::c_int) -> isize,
) -> io::Result<usize> {
    let mut vectors = [const { MaybeUninit::<libc::iovec>::uninit() }; IOV_MAX];
    let mut count = 0;
    for (element, iovec) in vectors.iter_mut().zip(all) {
        element.write(iovec);
        count += 1;
    }
    loop {
        match usize::try_from(call(vectors.as_mut_ptr().cast(), count)) {
            Ok(moved) => return Ok(moved),
            Err(_) => match io::Error::last_os_error() {
                error if error.kind() == io::ErrorKind::Interrupted => {}
                error => return Err(error),
            },
        }
    }
}

fn iovec(bytes: *const [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.cast_mut().cast(), iov_len: bytes.len() }
}

/// One `readv` into `head`, then the `buffers`, then `tail`.
pub fn read_scattered<'a>(
    file: impl AsFd,
    head: &mut [u8],
    buffers: impl Iterator<Item = Writable<'a>>,
    tail: &mut [u8],
) -> io::Result<usize> {
    let fd = file.as_fd().as_raw_fd();
    let buffers = buffers.flat_map(|buffer| buffer.0.vectors());
    let all = [iovec(ptr::from_mut(head))].into_iter().chain(buffers);
    // SAFETY: the iovecs describe two mutably borrowed slices, and mapped guest memory.
    let read = |vectors: *mut libc::iovec, count| unsafe { libc::readv(fd, vectors, count) };
    call_with(all.chain([iovec(ptr::from_mut(tail))]), read)
}

/// One `sendmsg` of all `parts`, which neither blocks nor raises SIGPIPE.
pub fn send_gathered<'a>(
    socket: impl AsFd,
    parts: impl Iterator<Item = Readable<'a>>,
) -> io::Result<usize> {
    let fd = socket.as_fd().as_raw_fd();
    call_with(parts.flat_map(|part| part.0.vectors()), |vectors, count| {
        // SAFETY: zero is a valid `msghdr`, and there are `count` vectors of mapped memory.
        unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (vectors, count as _);
            libc::sendmsg(fd, &message, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
        }
    })
}

macro_rules! view {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name<'a>(pub(crate) Span<'a>);

        impl $name<'_> {
            /// The number of bytes.
            #[inline]
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether there are no bytes.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// The bytes before and from `middle`, if there are that many.
            #[inline]
            pub fn split_at(self, middle: usize) -> Option<(Self, Self)> {
                self.0.split_at(middle).map(|(head, tail)| (Self(head), Self(tail)))
            }

            /// At most the first `len` bytes.
            #[inline]
            pub fn limit(self, len: usize) -> Self {
                Self(self.0.limit(len))
            }

            /// The contiguous pieces as iovecs. They stay valid until the chain is reused or
            /// dropped.
            #[inline]
            pub fn vectors(self) -> impl Iterator<Item = libc::iovec> {
                self.0.vectors()
            }

            /// What remains after `len` bytes, which may be nothing.
            #[inline]
            pub fn skip(self, len: usize) -> Self {
                Self(self.0.skip(len))
            }
        }
    };
}

view! {
    /// A request's device-readable bytes, however the driver spread them over descriptors.
    Readable
}
view! {
    /// A request's device-writable bytes, however the driver spread them over descriptors.
    Writable
}

impl Readable<'_> {
    /// Copies as many bytes as fit, and returns that number.
    #[inline]
    pub fn copy_to(self, target: &mut [u8]) -> usize {
        if self.0.has_device_memory {
            return self.0.read_via_kernel(target);
        }
        let mut done = 0;
        for (start, len) in self.0.limit(target.len()).pieces() {
            // SAFETY: the piece is mapped, and `target` is checked to have room. Any bytes are
            // valid, so a guest that writes meanwhile only garbles its own request.
            unsafe { ptr::copy_nonoverlapping(start, target[done..][..len].as_mut_ptr(), len) };
            done += len;
        }
        done
    }

    /// Copies all bytes to the end of `target`.
    #[inline]
    pub fn append(self, target: &mut Vec<u8>) {
        if self.0.has_device_memory {
            let before = target.len();
            target.resize(before + self.len(), 0);
            self.0.read_via_kernel(&mut target[before..]);
            return;
        }
        for (start, len) in self.0.pieces() {
            target.reserve(len);
            // SAFETY: the piece is mapped, and `target` has room for it, which is then filled.
            unsafe {
                ptr::copy_nonoverlapping(start, target.as_mut_ptr().add(target.len()), len);
                target.set_len(target.len() + len);
            }
        }
    }

    /// Reads a value from the start and advances past it, if there are enough bytes.
    #[inline]
    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let (head, tail) = self.split_at(size_of::<T>())?;
        let mut value = T::new_zeroed();
        head.copy_to(value.as_mut_bytes());
        *self = tail;
        Some(value)
    }

    /// Prefetches the first bytes, which are probably in the cache of the driver's CPU.
    #[inline]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        for (start, len) in self.0.limit(128).pieces() {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            for line in [start, start.wrapping_add(len.saturating_sub(1))] {
                // SAFETY: a prefetch is a hint, and x86-64 always has SSE.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
            }
        }
    }

    /// One `writev`.
    pub fn write_to(self, file: impl AsFd) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `call` passes `count` vectors of mapped memory.
        self.0.call(|vectors, count| unsafe { libc::writev(fd, vectors, count) })
    }

    /// Writes everything at `offset`. The count is short only if an error stopped it part-way.
    pub fn write_at(self, file: impl AsFd, offset: u64) -> io::Result<usize> {
        self.write_with_flags(file, offset, 0)
    }

    /// Like [`write_at`](Self::write_at), at the end of the file.
    pub fn append_to(self, file: impl AsFd) -> io::Result<usize> {
        self.write_with_flags(file, 0, libc::RWF_APPEND)
    }

    fn write_with_flags(self, file: impl AsFd, offset: u64, flags: i32) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        self.0.transfer(offset, |rest, at| {
            // SAFETY: `call` passes `count` vectors of mapped memory.
            rest.call(|vectors, count| unsafe { libc::pwritev2(fd, vectors, count, at, flags) })
        })
    }
}

impl Writable<'_> {
    /// Copies as many bytes as fit, and returns that number.
    #[inline]
    pub fn copy_from(self, source: &[u8]) -> usize {
        if self.0.has_device_memory {
            return self.0.write_via_kernel(source);
        }
        let mut done = 0;
        for (start, len) in self.0.limit(source.len()).pieces() {
            // SAFETY: the piece is mapped, and `source` is checked to hold that much.
            unsafe { ptr::copy_nonoverlapping(source[done..][..len].as_ptr(), start, len) };
            done += len;
        }
        done
    }

    /// Writes a value at the start and advances past it, if it fits.
    #[inline]
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Option<()> {
        let (head, tail) = self.split_at(size_of_val(value))?;
        head.copy_from(value.as_bytes());
        *self = tail;
        Some(())
    }

    /// One `readv`.
    pub fn read_from(self, file: impl AsFd) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: `call` passes `count` vectors of mapped memory that no reference points to.
        self.0.call(|vectors, count| unsafe { libc::readv(fd, vectors, count) })
    }

    /// Fills the buffers from `offset`. The count is short at the end of the file, or if an error
    /// stopped it part-way.
    pub fn read_at(self, file: impl AsFd, offset: u64) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        self.0.transfer(offset, |rest, at| {
            // SAFETY: `call` passes `count` vectors of mapped memory that no reference points to.
            rest.call(|vectors, count| unsafe { libc::preadv(fd, vectors, count, at) })
        })
    }

    /// One `preadv2` that takes only what is in the page cache. It fails with `Unsupported` on a
    /// file system that can't tell.
    #[inline]
    pub fn read_cached_at(self, file: impl AsFd, offset: u64) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        let at = offset.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
        // SAFETY: `call` passes `count` vectors of mapped memory that no reference points to.
        self.0.call(|vectors, count| unsafe {
            libc::preadv2(fd, vectors, count, at, libc::RWF_NOWAIT)
        })
    }
}
