//! Values with a syntax of their own, for `#[serde(with = "...")]`.
//!
//! Each type here reads a value from a flag's text, from JSON and from a snapshot, and writes it in
//! a form that it reads again.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringlet_sys::units;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, Serialize, Serializer};

/// The error for a list or an object in place of a string, a number or a boolean.
pub(crate) const NOT_A_SCALAR: &str = "takes a single value";

/// Gives a format its JSON Schema, and the placeholder that stands for it in `--help`.
macro_rules! describe_format {
    ($format:ty, $placeholder:literal, { $($schema:tt)* }) => {
        #[cfg(test)]
        impl schemars::JsonSchema for $format {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($format).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "x-flag-value": $placeholder, $($schema)* })
            }
        }
    };
}
pub(super) use describe_format;

/// Reads any scalar as the bytes of its text, and null as `None`.
struct Scalar;

impl<'de> Visitor<'de> for Scalar {
    type Value = Option<Vec<u8>>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a single value")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(Some(bytes.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Some(text.into()))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        Ok(Some(value.to_string().into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Some(value.to_string().into()))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Some(value.to_string().into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        Ok(Some(format!("{value:?}").into()))
    }

    fn visit_none<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, _: A) -> Result<Self::Value, A::Error> {
        Err(de::Error::custom(NOT_A_SCALAR))
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Self::Value, A::Error> {
        Err(de::Error::custom(NOT_A_SCALAR))
    }
}

/// Reads a scalar, and hands its text to `parse`. Null gives `T`'s default.
pub(super) fn parse_scalar<'de, D: Deserializer<'de>, T: Default>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    match input.deserialize_any(Scalar)? {
        Some(bytes) => parse(&String::from_utf8_lossy(&bytes)).map_err(de::Error::custom),
        None => Ok(T::default()),
    }
}

/// A path. A snapshot keeps a path that isn't UTF-8 as bytes; JSON can only approximate it.
pub(super) struct AnyPath;

impl AnyPath {
    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        if path.to_str().is_some() || out.is_human_readable() {
            out.serialize_str(&path.to_string_lossy())
        } else {
            out.serialize_bytes(path.as_os_str().as_bytes())
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        let bytes = input.deserialize_any(Scalar)?.unwrap_or_default();
        Ok(OsString::from_vec(bytes).into())
    }
}

/// A number of bytes, which may have a unit, as in `512M`. For `u64` and `Option<u64>`.
pub(super) struct Size;
describe_format!(Size, "SIZE", { "type": "integer" });

impl Size {
    pub fn serialize<S: Serializer>(bytes: &impl Serialize, out: S) -> Result<S::Ok, S::Error> {
        bytes.serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<u64> + Default>(
        input: D,
    ) -> Result<T, D::Error> {
        parse_scalar(input, |text| units::size(text).map(T::from))
    }
}

/// An optional time in seconds, which may have a fraction.
pub(super) struct Seconds;
describe_format!(Seconds, "SECONDS", { "type": "number" });

impl Seconds {
    /// `Duration::MAX` rounds up to a float that is no valid `Duration`.
    const MAX: f64 = 1e19;

    pub fn serialize<S: Serializer>(time: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
        time.map(|time| time.as_secs_f64().min(Self::MAX)).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
        parse_scalar(input, |text| units::seconds(text).map(Some))
    }
}

/// An optional time in whole nanoseconds.
pub(super) struct Nanoseconds;
describe_format!(Nanoseconds, "N", { "type": "integer" });

impl Nanoseconds {
    pub fn serialize<S: Serializer>(time: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
        time.map(|time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
        let nanoseconds: Option<u64> = de::Deserialize::deserialize(input)?;
        Ok(nanoseconds.map(Duration::from_nanos))
    }
}

/// Cloud Hypervisor's `image_type`, as a boolean that says whether `raw` was given.
pub(super) struct ImageType;
describe_format!(ImageType, "raw", { "type": "string", "enum": ["Raw"] });

impl ImageType {
    pub fn serialize<S: Serializer>(raw: &bool, out: S) -> Result<S::Ok, S::Error> {
        raw.then_some("Raw").serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
        parse_scalar(input, |text| {
            if text.eq_ignore_ascii_case("raw") {
                Ok(true)
            } else {
                Err("only raw is supported; `qemu-img convert -O raw` makes such an image".into())
            }
        })
    }
}
