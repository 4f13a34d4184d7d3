//! Linux plumbing that the devices, the daemons and the VMM share. It knows nothing of virtio or KVM.

mod data_directory;
pub mod event;
mod exhaustion;
mod inherited;
pub mod inotify;
mod log_throttle;
mod page;
mod retry;
pub mod signal;
pub mod sigxfsz;
pub mod socket_file;
pub mod threads;
pub mod units;

pub use data_directory::data_directory;
pub use exhaustion::resource_exhaustion;
pub use inherited::{inherited_fd, keep_fds_from_children};
pub use log_throttle::LogThrottle;
pub use page::{HUGE_PAGE_SIZE, MIN_PAGE_SIZE, page_size};
pub use retry::retry_while_busy;
