//! Where Cloud Hypervisor's syntax departs from "one key for each field". Objects go by their serde
//! names, which are also their names in `docs/openapi.json`. A new option needs no entry here.

use serde_json::{Map, Value, json};

/// The object in JSON for which a flag has the [`RATE_LIMIT_KEYS`].
const RATE_LIMIT: &str = "rate_limiter_config";

/// Each key of a flag, with its bucket and its field there.
pub(super) const RATE_LIMIT_KEYS: [[&str; 3]; 6] = [
    ["bw_size", "bandwidth", "size"],
    ["bw_refill_time", "bandwidth", "refill_time"],
    ["bw_one_time_burst", "bandwidth", "one_time_burst"],
    ["ops_size", "ops", "size"],
    ["ops_refill_time", "ops", "refill_time"],
    ["ops_one_time_burst", "ops", "one_time_burst"],
];

/// The keys of a flag whose object has these `keys`.
pub(super) fn with_flat_keys(keys: &[&'static str]) -> Vec<&'static str> {
    let flatten = |&key| match key {
        RATE_LIMIT => RATE_LIMIT_KEYS.map(|[key, ..]| key).into(),
        _ => vec![key],
    };
    keys.iter().flat_map(flatten).collect()
}

/// The object that a flag's pairs stand for.
pub(super) fn fold(pairs: Vec<(&str, &str)>) -> Map<String, Value> {
    let mut object = Map::new();
    for (key, value) in pairs {
        match RATE_LIMIT_KEYS.iter().find(|[flat, ..]| *flat == key) {
            Some([_, bucket, field]) => {
                object.entry(RATE_LIMIT).or_insert(Value::Null)[bucket][field] = value.into();
            }
            None => drop(object.insert(key.into(), value.into())),
        }
    }
    object
}

/// A field's key in a flag, or `None` if only JSON has the field.
pub(super) fn flag_key(object: &str, json_key: &'static str) -> Option<&'static str> {
    match (object, json_key) {
        ("Cpus", "boot_vcpus") => Some("boot"),
        ("Cpus", "max_vcpus") => Some("max"),
        ("Disk" | "Net", "vhost_socket") => Some("socket"),
        ("Net", "fds") => Some("fd"),
        _ => Some(json_key),
    }
}

/// An enum variant's usual spelling in a flag. Flags and JSON both accept either spelling.
pub(super) fn flag_value(enumeration: &str, json_value: &'static str) -> &'static str {
    match (enumeration, json_value) {
        ("Cache", "never") => "none",
        ("CoreScheduling", "Off") => "off",
        ("CoreScheduling", "Vm") => "vm",
        ("CoreScheduling", "Vcpu") => "vcpu",
        ("HotplugMethod", "VirtioMem") => "virtio-mem",
        ("HotplugMethod", "Acpi") => "acpi",
        ("TimeoutStrategy", "Cancel") => "cancel",
        ("TimeoutStrategy", "Ignore") => "ignore",
        ("LockGranularity", "Full") => "full",
        ("LockGranularity", "ByteRange") => "byte-range",
        _ => json_value,
    }
}

/// Whether `object` has the JSON field `name` in Cloud Hypervisor, and Ringlet lacks the field or some
/// of its values.
pub(super) fn is_unsupported_field(object: &str, name: &str) -> bool {
    let names = match object {
        "VmConfig" => {
            "debug_console gdb generic_vhost_user iommu ivshmem landlock_enable landlock_rules numa \
             pci_segments preserved_fds pvmemcontrol pvpanic rtc sgx_epc tdx tpm user_devices vdpa"
        }
        "Restore" => "iommufd_fd memory_restore_mode net_fds prefault vfio_fds zone_updates",
        "SendMigration" => "connections memory_mode preserve_source",
        "ReceiveMigration" => "iommufd_fd memory_mode vfio_fds zone_updates",
        "Payload" => "fw_cfg_config host_data igvm",
        "Cpus" => "features kvm_hyperv nested profile",
        "Memory" => "zones",
        "Disk" => "disable_aio disable_io_uring image_type queue_affinity sparse",
        "Pmem" => "image_type mergeable",
        "Net" => "user vhost_mode",
        "Device" => "fd x_exclude_mmap_bars x_nv_gpudirect_clique",
        "Platform" => {
            "iommu_address_width iommu_address_width_bits iommu_segments iommufd iommufd_fd \
             num_pci_segments sev_snp tdx vfio_p2p_dma"
        }
        // Ringlet has no type for these two objects, so they go by their keys.
        "features" => "amx",
        "debug_console" => "file iobase mode",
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
    let harmless = harmless_values(name);
    match value {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, value)| is_ignorable(name, key, value)),
        _ => harmless.contains(value),
    }
}

/// Like [`is_ignorable`], for a flag. People write a flag, so it has only what they want.
pub(super) fn is_ignorable_in_flag(object: &str, name: &str, text: &str) -> bool {
    let is_spelling_of = |value: &Value| match (value, &*text.to_ascii_lowercase()) {
        (Value::Bool(true), "on" | "true") => name != "nested",
        (Value::Bool(false), "off" | "false") => true,
        (Value::String(value), text) => value.eq_ignore_ascii_case(text),
        (value, text) => value.is_number() && text.parse().ok() == value.as_u64(),
    };
    is_unsupported_field(object, name) && harmless_values(name).iter().any(is_spelling_of)
}

fn harmless_values(name: &str) -> Vec<Value> {
    let values = match name {
        "image_type" => json!(["Unknown"]),
        "iobase" => json!([0xe9]),
        "iommu_address_width" | "iommu_address_width_bits" => json!([64]),
        "memory_restore_mode" => json!(["Copy", "OnDemand"]),
        "memory_mode" => json!(["Precopy"]),
        "mode" => json!(["Off"]),
        "nested" | "pvpanic" | "vfio_p2p_dma" => json!([true, false]),
        "connections" | "num_pci_segments" => json!([1]),
        "pci_segment" => json!([0]),
        "profile" => json!(["Host"]),
        "sparse" => json!([true]),
        "vhost_mode" => json!(["Client"]),
        _ => json!([false, []]),
    };
    values.as_array().cloned().unwrap_or_default()
}

/// Starts the error for a key that `object` lacks.
pub(super) fn not_supported(object: &str, key: &str) -> String {
    if !is_unsupported_field(object, key) {
        return format!("`{key}` is not supported");
    }
    let reason = missing_feature(key).map(|reason| format!(", since {reason}"));
    format!("`{key}` is not supported with this value{}", reason.unwrap_or_default())
}

/// Why Ringlet lacks a flag, a key, a route or a verb of Cloud Hypervisor's, given its bare name.
pub fn missing_feature(name: &str) -> Option<&'static str> {
    Some(match &*name.replace('-', "_") {
        "numa" | "zones" | "memory_zone" | "resize_zone" | "zone_updates" => {
            "Ringlet has no NUMA nodes or memory zones"
        }
        "vdpa" | "add_vdpa" => "Ringlet has no vDPA",
        "tpm" => "Ringlet has no TPM",
        "user_device" | "user_devices" | "add_user_device" => "Ringlet has no vfio-user",
        "generic_vhost_user" | "add_generic_vhost_user" => {
            "Ringlet has vhost-user only for disks, networks, shares and vsock"
        }
        "ivshmem" => "Ringlet has no ivshmem device",
        "pvmemcontrol" => "Ringlet has no pvmemcontrol device",
        "rtc" => "Ringlet has no virtio-rtc device",
        "gdb" | "coredump" | "nmi" | "debug_console" => {
            "Ringlet has no debugging aids for guests but the serial port"
        }
        "fw_cfg_config" => "Ringlet has no fw_cfg device",
        "pci_segment" | "pci_segments" | "num_pci_segments" => "Ringlet has one PCI segment",
        "pci_device_id" => "Ringlet chooses the PCI slots itself",
        "iommu" | "iommu_segments" | "iommu_address_width" | "iommu_address_width_bits" => {
            "Ringlet has no virtual IOMMU"
        }
        "iommufd" | "iommufd_fd" | "vfio_fds" | "fd" => "Ringlet opens VFIO groups by their paths",
        "x_exclude_mmap_bars" | "x_nv_gpudirect_clique" => "Ringlet has no quirks for GPUs",
        "dbus_service_name" | "dbus_object_path" | "dbus_system_bus" => "Ringlet has no D-Bus API",
        "kvm_hyperv" => "Ringlet has no Hyper-V interface, which Windows needs",
        "features" | "profile" => "Ringlet has one set of CPU features, without AMX",
        "nested" => "Ringlet has no nested virtualization",
        "tdx" | "sev_snp" | "igvm" | "host_data" | "sgx_epc" => "Ringlet has no confidential VMs",
        "vhost_mode" => "Ringlet is always a vhost-user daemon's client",
        "queue_affinity" => "Ringlet pins no device threads",
        "sparse" => "Ringlet's disks always take discards",
        "disable_aio" | "disable_io_uring" => "Ringlet uses io_uring wherever the host allows it",
        "net_fds" => "a restore takes a tap's descriptors in `--net fd=`",
        "prefault" => "a restore takes that in `--memory prefault=on`",
        "landlock_enable" | "landlock_rules" => {
            "the process is confined at its start, by --landlock and --landlock-rules"
        }
        "user" => "only the command line can start a user network",
        "memory_mode" => "Ringlet has no post-copy, in which a broken link loses the guest",
        "connections" => "Ringlet migrates over one connection",
        "preserve_source" => "a migration leaves one VM; take a snapshot for a copy",
        _ => return None,
    })
}
