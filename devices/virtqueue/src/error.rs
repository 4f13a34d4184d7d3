//! The ways in which a driver can break a virtqueue.

/// The driver broke a rule of the virtqueue, so the device needs a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("a ring can't have {0} descriptors")]
    Size(u16),
    #[error("the ring area at {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("the {len} bytes at {address:#x} are not guest memory")]
    Unmapped { address: u64, len: u64 },
    #[error("the saved position does not fit the ring")]
    Position,
    #[error("the driver has more requests outstanding than the ring holds")]
    Overrun,
    #[error("a descriptor chain loops, breaks off or is too long")]
    Chain,
    #[error("an indirect table is malformed, or the feature was not negotiated")]
    Indirect,
    #[error("a device-readable buffer follows a device-writable one")]
    Order,
    #[error("the journal has no sound record of the requests in flight")]
    Journal,
}
