//! Reads the fields of an ioctl's reply.

/// The byte order of the kernel that gave a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ByteOrder {
    /// As on x86-64.
    Little,
    /// As on s390x.
    Big,
}

impl ByteOrder {
    /// This machine's byte order.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

/// Why a reply can't be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// A field lies past the end of the reply, or of its capability.
    #[error("the reply from VFIO is cut short, or has another byte order")]
    Short,
    /// A capability's `next` offset doesn't lead forward.
    #[error("the reply from VFIO has a chain of capabilities that leads backwards")]
    Loop,
}

pub(crate) type Result<T> = std::result::Result<T, Malformed>;

#[derive(Clone)]
pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    order: ByteOrder,
}

macro_rules! integers {
    ($($type:ident)*) => {$(
        pub(crate) fn $type(&mut self) -> Result<$type> {
            let bytes = self.take(size_of::<$type>())?.try_into().expect("it has that size");
            Ok(match self.order {
                ByteOrder::Little => $type::from_le_bytes(bytes),
                ByteOrder::Big => $type::from_be_bytes(bytes),
            })
        }
    )*};
}

impl<'a> Reader<'a> {
    integers!(u8 u16 u32 u64);

    /// Every reply begins with its size. A size beyond the buffer means that the kernel left the rest out.
    pub(crate) fn new(reply: &'a [u8], order: ByteOrder) -> Result<Self> {
        let mut reader = Self { bytes: reply, position: 0, order };
        reader.bytes = reply.get(..reader.u32()? as usize).ok_or(Malformed::Short)?;
        Ok(reader)
    }

    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.bytes.get(self.position..).and_then(|rest| rest.get(..len));
        bytes.inspect(|_| self.position += len).ok_or(Malformed::Short)
    }

    /// All the bytes, whatever has been read.
    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Moves forward to `offset`.
    pub(crate) fn skip_to(&mut self, offset: usize) -> Result<()> {
        if offset < self.position {
            return Err(Malformed::Loop);
        }
        self.position = offset;
        Ok(())
    }

    /// Takes the bytes up to the offset `end`, or else all that are left, as a reader of their own.
    pub(crate) fn split_at(&mut self, end: Option<usize>) -> Result<Self> {
        let len = end.unwrap_or(self.bytes.len()).checked_sub(self.position);
        let bytes = self.take(len.ok_or(Malformed::Loop)?)?;
        Ok(Self { bytes, position: 0, order: self.order })
    }
}
