//! Commands in a guest, in the manner of `std::process`.

mod child;
mod command;
mod container;
mod stdio;

pub use child::{Child, Remote};
pub use command::Command;
pub use container::{Capabilities, Container, Process};
pub use stdio::{Observer, Stdio};
