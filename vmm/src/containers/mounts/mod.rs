//! A container's root file system and mounts, for the guest and for the engine.
//!
//! The monitor collects them in the *staging directory*, a tmpfs in its own mount namespace:
//!
//! - `rw` and `ro` hold the root and the source of each bind mount. They are then mounted in the VM's two
//!   shares, so the number of containers and mounts doesn't change the number of devices. The host keeps
//!   `ro` read-only.
//! - `view` holds the same mounts, arranged as the container sees them. It is the proxies' root.

mod fd;
mod layout;
mod options;
mod plan;
mod procfs;
mod publish;
mod staging;
mod view;
mod volumes;

pub use layout::{add_shares, guest_root};
pub use options::{MountOptions, supported_options};
pub use plan::{PlannedMount, plan, set_root_propagation};
pub use procfs::serve_proc;
pub use publish::{publish, remove_mount_points, withdraw};
pub use staging::stage;
pub use view::enter_view;
