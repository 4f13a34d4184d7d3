//! Other distributions' hosts, as an ordinary user sees them: trees laid out like theirs, and a bare
//! root with nothing but Ringlet's package.

use crate::support::*;

crate::scenarios! {
    rhel_has_no_pmem_and_a_root_image_becomes_a_disk {
        kernels: [Distribution], rings: [Packed], host: Emulated, seconds: 12,
    }
    kernels_are_found_on_debian_ubuntu_fedora_and_arch {
        kernels: [Distribution], rings: [Packed], host: Emulated, quick: [], rest: Hosts, seconds: 50,
    }
    the_default_root_follows_links_and_shows_no_secret {
        kernels: [Ringlet], rings: [Packed], host: Emulated, seconds: 10,
    }
    the_packages_run_in_a_bare_root {
        kernels: [Ringlet], rings: [Packed], host: Emulated, quick: [], rest: Hosts, seconds: 30,
    }
}

const SH: Script = Script::new(include_str!("distributions.sh"));
/// Where `make dist` puts the packages.
const DIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../dist");

/// What the trees' kernels have. Like RHEL's, they lack pmem.
const DRIVERS: &[&str] = &[
    "crc32c_generic",
    "ext4",
    "overlay",
    "virtio_balloon",
    "virtio_blk",
    "virtio_pci",
    "virtiofs",
    "vmw_vsock_virtio_transport",
];

/// Runs a function of the script, which has the guest's kernel and its modules to lay out.
fn with_kernel_files(guest: &Guest, function: &str) -> Values {
    let modules = ringlet_kernel::Modules::of(&guest.kernel).unwrap();
    in_memory(guest.program.to_str().unwrap());
    let mut shell = piped("sh");
    shell.args(["-ec", &SH.call(&format!(r#"collect_kernel "$@"; {function}"#)), "sh"]);
    shell.arg(&guest.kernel).arg(modules.directory()).args(modules.for_drivers(DRIVERS).unwrap());
    shell.values()
}

fn rhel_has_no_pmem_and_a_root_image_becomes_a_disk(guest: &Guest) {
    let values = with_kernel_files(guest, "become_rhel; run_on_image");
    values.assert(&[("kernel", "/lib/modules/RELEASE/vmlinuz"), ("root_device", "vda\nvdb")]);
}

fn kernels_are_found_on_debian_ubuntu_fedora_and_arch(guest: &Guest) {
    let values = with_kernel_files(guest, "try_each debian fedora arch ubuntu");
    values.assert(&[
        ("debian", "/boot/vmlinuz-RELEASE Linux"),
        ("fedora", "/lib/modules/RELEASE/vmlinuz Linux"),
        ("arch", "/lib/modules/RELEASE/vmlinuz Linux"),
        ("ubuntu", "CACHE/distribution/boot/vmlinuz-RELEASE Linux"),
        ("ubuntu_doctor", "?    linux-image-RELEASE has yet to be downloaded"),
    ]);
}

fn the_default_root_follows_links_and_shows_no_secret(guest: &Guest) {
    host(&SH.call("install_linked_files"));
    let mut run = guest.shell("", &SH.call("inspect_linked_files"));
    run.env("RINGLET_CACHE_DIR", "cache").values().assert(&[
        ("launcher_config", "main is tool"),
        ("logging_config", "level=info"),
        ("ca_bundle", "as on Arch"),
        ("visible_secrets", ""),
        ("trusts_a_public_ca", "yes"),
        ("su", "nobody"),
    ]);
}

fn the_packages_run_in_a_bare_root(_: &Guest) {
    let mut shell = piped("sh");
    let values = shell.args(["-ec", &SH.call(r#"try_packages "$0""#), DIST]).values();
    for package in ["tarball", "deb"] {
        values.assert(&[(&format!("{package}_has_config_and_licence"), "yes")]);
        assert!(values[&format!("{package}_release")].ends_with("-ringlet"), "{values:?}");
    }
    values.assert(&[("dynamic_programs", ""), ("has_kernel_source", "yes")]);
}
