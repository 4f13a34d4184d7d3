//! One entry of a system call table.

use libc::{SYS_ioctl, c_long};

/// A system call that a [`Group`](super::Group) allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    /// With any arguments.
    Any(c_long),
    /// Only if `arguments[index] & mask == value`, in the order number, index, mask and value. The
    /// argument's upper 32 bits are ignored.
    If(c_long, u8, u32, u32),
    /// Only if the first argument is this process's PID.
    OnSelf(c_long),
}

/// One ioctl, by its type and number. Its size and direction are ignored.
pub(super) const fn ioctl(request: u16) -> Call {
    Call::If(SYS_ioctl, 1, 0xffff, request as u32)
}

/// Every ioctl of one type.
pub(super) const fn ioctls_of_type(ioctl_type: u8) -> Call {
    Call::If(SYS_ioctl, 1, 0xff00, (ioctl_type as u32) << 8)
}

/// A table: the calls that may have any arguments, then a semicolon and the conditional ones.
macro_rules! calls {
    ($($name:ident)* $(; $($conditional:expr),* $(,)?)?) => {
        &[$(Call::Any($name),)* $($($conditional),*)?]
    };
}
pub(super) use calls;
