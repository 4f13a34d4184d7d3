//! Reads the fields of a reply, and follows its chain of capabilities.

use crate::Capability;

/// The order of a reply's bytes, which is that of the kernel that gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ByteOrder {
    /// As on x86-64.
    Little,
    /// As on s390x.
    Big,
}

impl ByteOrder {
    /// That of this machine.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

/// Why a reply can't be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// A field lies past the end of the reply, or of its capability.
    #[error("the reply from VFIO is cut short, or has another byte order")]
    Short,
    /// A capability's link doesn't lead forward.
    #[error("the reply from VFIO has a chain of capabilities that leads backwards")]
    Loop,
}

pub(crate) type Result<T> = std::result::Result<T, Malformed>;

/// Decodes a capability by its id and version, unless it doesn't know those.
pub(crate) type Decoder = fn(u16, u16, &mut Reader) -> Result<Option<Capability>>;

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

    /// Every reply begins with its size. Where that is too large, the kernel has left the rest out.
    pub(crate) fn new(reply: &'a [u8], order: ByteOrder) -> Result<Self> {
        let mut reader = Self { bytes: reply, position: 0, order };
        reader.bytes = reply.get(..reader.u32()? as usize).ok_or(Malformed::Short)?;
        Ok(reader)
    }

    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.bytes.get(self.position..).and_then(|rest| rest.get(..len));
        bytes.inspect(|_| self.position += len).ok_or(Malformed::Short)
    }

    /// Follows the chain from the offset `next`. The kernel only ever appends to a chain, and
    /// insisting on that bounds the work by the size of the reply.
    pub(crate) fn chain(mut self, mut next: u32, decode: Decoder) -> Result<Vec<Capability>> {
        let mut capabilities = Vec::new();
        while next != 0 {
            self.position =
                Some(next as usize).filter(|&it| it >= self.position).ok_or(Malformed::Loop)?;
            let (id, version) = (self.u16()?, self.u16()?);
            next = self.u32()?;
            let end = if next == 0 { self.bytes.len() } else { next as usize };
            let bytes = self.take(end.checked_sub(self.position).ok_or(Malformed::Loop)?)?;
            let known = decode(id, version, &mut Self { bytes, position: 0, ..self })?;
            let unknown = || Capability::Unknown { id, version, bytes: bytes.into() };
            capabilities.push(known.unwrap_or_else(unknown));
        }
        Ok(capabilities)
    }
}
