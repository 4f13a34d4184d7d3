//! The fields of Cloud Hypervisor's JSON that Ringlet lacks. Clients send those that they leave at
//! their defaults too, so such a field is taken as long as it asks for nothing.

use serde_json::{Value, json};

const OF_PCI_DEVICES: &str = "id iommu pci_device_id pci_segment";

/// The fields of an object, which is named as in a VM's description.
fn fields_of(object: &str) -> [&'static str; 2] {
    let own = match object {
        "vm" => {
            "debug_console gdb generic_vhost_user iommu ivshmem landlock_enable landlock_rules numa \
             pci_segments platform preserved_fds pvmemcontrol pvpanic rate_limit_groups rtc sgx_epc \
             tdx tpm user_devices vdpa watchdog"
        }
        "restore" => "iommufd_fd memory_restore_mode net_fds prefault vfio_fds zone_updates",
        "payload" => "firmware fw_cfg_config host_data igvm",
        "cpus" => "core_scheduling features kvm_hyperv max_phys_bits nested profile topology",
        "features" => "amx",
        "memory" => {
            "hotplug_method hotplug_size hotplugged_size hugepage_size mergeable prefault reserve zones"
        }
        "platform" => {
            "chassis_asset_tag iommu_address_width iommu_address_width_bits iommu_segments iommufd \
             iommufd_fd num_pci_segments oem_strings serial_number sev_snp system_family \
             system_manufacturer system_product_name system_serial_number system_sku_number \
             system_uuid system_version tdx uuid vfio_p2p_dma"
        }
        "debug_console" => "file iobase mode",
        "disks" => {
            "backing_files disable_aio disable_io_uring image_type lock_granularity queue_affinity \
             queue_size rate_limit_group rate_limiter_config sparse"
        }
        "pmem" => "image_type mergeable",
        "fs" => "queue_size",
        "net" => "host_mac ip mask queue_size rate_limiter_config vhost_mode",
        "devices" => "fd x_exclude_mmap_bars x_nv_gpudirect_clique",
        "console" => "socket",
        _ => "",
    };
    let on_pci = ["balloon", "console", "devices", "disks", "fs", "net", "pmem", "rng", "vsock"];
    [own, if on_pci.contains(&object) { OF_PCI_DEVICES } else { "" }]
}

/// Whether Cloud Hypervisor has the field `name` in `object`.
pub fn exists(object: &str, name: &str) -> bool {
    fields_of(object).iter().flat_map(|names| names.split_whitespace()).any(|known| known == name)
}

/// Whether it has that field, and `value` asks for nothing.
pub fn is_idle(object: &str, name: &str, value: &Value) -> bool {
    let defaults = match name {
        "core_scheduling" => json!(["Vm", "Off"]),
        "hotplug_method" => json!(["Acpi"]),
        "image_type" => json!(["Unknown"]),
        "iobase" => json!([0xe9]),
        "iommu_address_width" | "iommu_address_width_bits" => json!([64]),
        "lock_granularity" => json!(["ByteRange", "Full"]),
        "max_phys_bits" => json!([46]),
        "memory_restore_mode" => json!(["Copy", "OnDemand"]),
        "mode" => json!(["Off"]),
        "nested" | "vfio_p2p_dma" => json!([true, false]),
        "num_pci_segments" => json!([1]),
        "pci_segment" => json!([0]),
        "profile" => json!(["Host"]),
        "queue_size" => json!([128, 256, 1024]),
        "sparse" => json!([true]),
        "vhost_mode" => json!(["Client"]),
        _ => json!([false, []]),
    };
    exists(object, name)
        && match value {
            Value::Null => true,
            Value::Object(fields) => {
                fields.iter().all(|(inner, value)| is_idle(name, inner, value))
            }
            _ => defaults.as_array().is_some_and(|defaults| defaults.contains(value)),
        }
}
