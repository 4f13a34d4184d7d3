//! What the guest reads about its machine in SMBIOS.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::arch::SystemInfo;
use crate::error::{Result, invalid};

/// SMBIOS numbers a structure's strings with a byte.
const MAX_OEM_STRINGS: usize = 255;
/// The tables must fit in the BIOS area.
const MAX_TOTAL_LEN: usize = 16 << 10;

/// What the guest reads about its machine in SMBIOS, as Linux shows it in /sys/class/dmi/id.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Platform", default)]
#[non_exhaustive]
pub struct Platform {
    /// The serial number.
    #[serde(rename = "system_serial_number")]
    pub serial_number: Option<String>,
    /// Short for system_serial_number.
    #[serde(rename = "serial_number")]
    short_serial_number: Option<String>,
    /// The UUID.
    #[serde(rename = "system_uuid")]
    pub uuid: Option<String>,
    /// Short for system_uuid.
    #[serde(rename = "uuid")]
    short_uuid: Option<String>,
    /// The manufacturer, by default Ringlet.
    #[serde(rename = "system_manufacturer")]
    pub manufacturer: Option<String>,
    /// The product's name, by default microVM.
    #[serde(rename = "system_product_name")]
    pub product_name: Option<String>,
    /// The product's version.
    #[serde(rename = "system_version")]
    pub version: Option<String>,
    /// The product's family.
    #[serde(rename = "system_family")]
    pub family: Option<String>,
    /// The product's SKU.
    #[serde(rename = "system_sku_number")]
    pub sku_number: Option<String>,
    /// The asset tag of the chassis.
    #[serde(rename = "chassis_asset_tag")]
    pub asset_tag: Option<String>,
    /// Free text, such as systemd's credentials.
    #[serde(rename = "oem_strings")]
    pub oem_strings: Vec<String>,
}

impl Platform {
    pub(crate) fn system_info(&self) -> Result<SystemInfo> {
        let uuid = match self.uuid.as_ref().or(self.short_uuid.as_ref()) {
            Some(text) => match Uuid::try_parse(text) {
                Ok(uuid) => uuid,
                Err(_) => invalid!("{text:?} is no UUID like 1e8aa28a-435d-4027-87f4-40dceff1fa0a"),
            },
            None => Uuid::nil(),
        };
        let text = |value: &Option<String>| value.clone().unwrap_or_default();
        let info = SystemInfo {
            manufacturer: self.manufacturer.clone().unwrap_or("Ringlet".into()),
            product_name: self.product_name.clone().unwrap_or("microVM".into()),
            version: text(&self.version),
            serial_number: text(&self.serial_number.clone().or(self.short_serial_number.clone())),
            sku_number: text(&self.sku_number),
            family: text(&self.family),
            asset_tag: text(&self.asset_tag),
            uuid,
            oem_strings: self.oem_strings.clone(),
        };
        if info.strings().any(|text| text.contains('\0')) {
            invalid!("the platform's strings can't have a NUL byte");
        }
        if info.oem_strings.len() > MAX_OEM_STRINGS
            || info.strings().map(String::len).sum::<usize>() > MAX_TOTAL_LEN
        {
            invalid!("a platform has at most {MAX_OEM_STRINGS} OEM strings, and 16 KiB of text");
        }
        Ok(info)
    }
}
