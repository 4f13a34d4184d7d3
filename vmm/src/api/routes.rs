//! The routes, with their names and methods.

use hyper::Method;

pub(super) const ROOT: &str = "/api/v1/";

macro_rules! routes {
    ($(#[doc = $summary:literal] $route:ident = $method:ident $name:literal,)*) => {
        /// A route of the API.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Route {
            $(#[doc = $summary] $route,)*
        }

        impl Route {
            pub(super) const ALL: &[Self] = &[$(Self::$route),*];

            /// The last part of the route's path, such as `vm.boot`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$route => $name,)* }
            }

            pub(super) fn method(self) -> Method {
                match self { $(Self::$route => Method::$method,)* }
            }

            #[cfg(test)]
            pub(super) fn summary(self) -> &'static str {
                match self { $(Self::$route => $summary.trim(),)* }
            }
        }
    };
}

routes! {
    /// Get the VMM's version and process id.
    Ping = GET "vmm.ping",
    /// Stop the VM at once, and end the process.
    ShutdownVmm = PUT "vmm.shutdown",
    /// Create a VM from a config, without booting it.
    Create = PUT "vm.create",
    /// Boot a VM that was created or shut down.
    Boot = PUT "vm.boot",
    /// Stop the VM at once, and keep its config.
    Shutdown = PUT "vm.shutdown",
    /// Press the reset button.
    Reboot = PUT "vm.reboot",
    /// Stop the VM if it runs, and forget it.
    Delete = PUT "vm.delete",
    /// Press the ACPI power button.
    PowerButton = PUT "vm.power-button",
    /// Get the VM's config and state.
    Info = GET "vm.info",
    /// Get the counters, by source and then by name.
    Counters = GET "vm.counters",
    /// Get the counters in Prometheus's text format.
    Metrics = GET "vm.metrics",
    /// Pause the vCPUs.
    Pause = PUT "vm.pause",
    /// Resume a paused VM.
    Resume = PUT "vm.resume",
    /// Save a snapshot.
    Snapshot = PUT "vm.snapshot",
    /// Restore a snapshot.
    Restore = PUT "vm.restore",
    /// Move the running guest to another process, and end this one.
    SendMigration = PUT "vm.send-migration",
    /// Wait for a guest from another process, and run it.
    ReceiveMigration = PUT "vm.receive-migration",
    /// Get how far the sending of a migration has got.
    MigrationProgress = GET "vm.migration-progress",
    /// Make the migration that this process is sending or receiving fail.
    CancelMigration = PUT "vm.cancel-migration",
    /// Change the number of vCPUs, the size of memory, or that of the balloon.
    Resize = PUT "vm.resize",
    /// Grow a disk.
    ResizeDisk = PUT "vm.resize-disk",
    /// Add a disk.
    AddDisk = PUT "vm.add-disk",
    /// Add a shared directory.
    AddFs = PUT "vm.add-fs",
    /// Add persistent memory.
    AddPmem = PUT "vm.add-pmem",
    /// Add a network card. A tap's file descriptors may come by SCM_RIGHTS.
    AddNet = PUT "vm.add-net",
    /// Add the vsock device.
    AddVsock = PUT "vm.add-vsock",
    /// Pass a PCI device of the host through.
    AddDevice = PUT "vm.add-device",
    /// Remove a device, once the guest has ejected it.
    RemoveDevice = PUT "vm.remove-device",
    /// Protect parts of a page from the guest's writes.
    ProtectPage = PUT "vm.protect-page",
    /// List the protected pages.
    ProtectedPages = GET "vm.protected-pages",
    /// Take the recorded writes to protected memory.
    TakeWrites = PUT "vm.take-writes",
}
