//! Commands in a guest, in the manner of `std::process`.

mod child;
mod command;
mod stdio;

pub use child::{Child, Remote};
pub use command::Command;
pub use stdio::Stdio;
