//! Where Cloud Hypervisor's syntax departs from "one key for each field". Objects go by their serde
//! names, which are also their names in `docs/openapi.json`. A new option needs no entry here.

use serde_json::{Value, json};

/// A field's key in a flag, or `None` if only JSON has the field.
pub(super) fn flag_key(object: &str, json_key: &'static str) -> Option<&'static str> {
    match (object, json_key) {
        ("Cpus", "boot_vcpus") => Some("boot"),
        ("Cpus", "max_vcpus") => None,
        ("Disk" | "Net", "vhost_socket") => Some("socket"),
        ("Net", "fds") => Some("fd"),
        _ => Some(json_key),
    }
}

/// An enum variant's usual spelling in a flag. Flags and JSON both accept either spelling.
pub(super) fn flag_value(enumeration: &str, json_value: &'static str) -> &'static str {
    match (enumeration, json_value) {
        ("Cache", "never") => "none",
        _ => json_value,
    }
}

/// Whether `object` has the JSON field `name` in Cloud Hypervisor, and Ringlet lacks the field or some
/// of its values.
pub(super) fn is_unsupported_field(object: &str, name: &str) -> bool {
    let names = match object {
        "VmConfig" => {
            "debug_console gdb generic_vhost_user iommu ivshmem landlock_enable landlock_rules numa \
             pci_segments platform preserved_fds pvmemcontrol pvpanic rate_limit_groups rtc sgx_epc \
             tdx tpm user_devices vdpa watchdog"
        }
        "Restore" => "iommufd_fd memory_restore_mode net_fds prefault vfio_fds zone_updates",
        "Payload" => "firmware fw_cfg_config host_data igvm",
        "Cpus" => "core_scheduling features kvm_hyperv max_phys_bits nested profile topology",
        "Memory" => {
            "hotplug_method hotplug_size hotplugged_size hugepage_size mergeable prefault reserve zones"
        }
        "Disk" => {
            "backing_files disable_aio disable_io_uring image_type lock_granularity queue_affinity \
             queue_size rate_limit_group rate_limiter_config sparse"
        }
        "Pmem" => "image_type mergeable",
        "Fs" => "queue_size",
        "Net" => "host_mac ip mask queue_size rate_limiter_config vhost_mode",
        "Device" => "fd x_exclude_mmap_bars x_nv_gpudirect_clique",
        "Console" => "socket",
        // Ringlet has no type for these three objects, so they go by their keys.
        "features" => "amx",
        "debug_console" => "file iobase mode",
        "platform" => {
            "chassis_asset_tag iommu_address_width iommu_address_width_bits iommu_segments iommufd \
             iommufd_fd num_pci_segments oem_strings serial_number sev_snp system_family \
             system_manufacturer system_product_name system_serial_number system_sku_number \
             system_uuid system_version tdx uuid vfio_p2p_dma"
        }
        _ => "",
    };
    let is_pci_device = matches!(
        object,
        "Balloon" | "Console" | "Device" | "Disk" | "Fs" | "Net" | "Pmem" | "Rng" | "Vsock"
    );
    names.split_whitespace().any(|known| known == name)
        || (is_pci_device && matches!(name, "id" | "iommu" | "pci_device_id" | "pci_segment"))
}

/// Whether the field is an [unsupported](is_unsupported_field) one whose `value` asks for nothing.
/// Clients also send the fields that they leave at their defaults, so Ringlet skips those.
pub(super) fn is_ignorable(object: &str, name: &str, value: &Value) -> bool {
    if !is_unsupported_field(object, name) {
        return false;
    }
    let harmless = match name {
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
    match value {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, value)| is_ignorable(name, key, value)),
        _ => harmless.as_array().is_some_and(|values| values.contains(value)),
    }
}
