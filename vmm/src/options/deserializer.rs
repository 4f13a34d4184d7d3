//! One serde deserializer for flags and for the API's JSON.
//!
//! It takes a struct's keys from serde, so it can refuse an unknown key by name and list the known
//! ones. A flag has only text, so any scalar may be given as a string, also in JSON. Null is the same
//! as a missing key.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde_json::{Map, Value};

use super::{cloud_hypervisor, key_value};
use crate::config::NOT_A_SCALAR;
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Json,
    /// The `key=value` list of a flag.
    Flag,
    /// The options at the end of `ringlet run --share`.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    Mount,
}

impl Syntax {
    /// The key by which users set a field, or `None` if this syntax lacks the field.
    pub fn key(self, object: &str, field: &'static str) -> Option<&'static str> {
        match (self, field) {
            _ if is_snapshot_only(field) => None,
            (Self::Json, _) => Some(field),
            (Self::Mount, "tag" | "path" | "socket" | "num_queues" | "queue_size" | "id") => None,
            (Self::Mount, "readonly") => Some("ro"),
            (Self::Flag | Self::Mount, _) => cloud_hypervisor::flag_key(object, field),
        }
    }
}

pub(super) fn is_snapshot_only(key: &str) -> bool {
    key.starts_with('_')
}

pub(super) fn from_json<T: DeserializeOwned>(value: Value) -> Result<T, Error> {
    Ok(T::deserialize(Deserializer::new(value, Syntax::Json))?)
}

/// A field that `text` leaves out takes its value from `defaults`, or else from its type.
pub(super) fn from_flag<T: DeserializeOwned>(
    text: &str,
    syntax: Syntax,
    defaults: Map<String, Value>,
) -> Result<T, Error> {
    Ok(T::deserialize(Deserializer { value: text.into(), syntax, defaults })?)
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ParseError {
    message: String,
    /// Whether the message starts with a list index, such as `[1]: `.
    has_index: bool,
}

impl ParseError {
    fn in_field(self, key: &str) -> Self {
        match self.message {
            message if self.has_index => format!("{key}{message}").into(),
            message if message == NOT_A_SCALAR => format!("`{key}` {message}").into(),
            message => format!("{key}: {message}").into(),
        }
    }

    fn in_item(self, index: usize) -> Self {
        Self { message: format!("[{index}]: {}", self.message), has_index: true }
    }
}

impl From<String> for ParseError {
    fn from(message: String) -> Self {
        Self { message, has_index: false }
    }
}

impl From<ParseError> for Error {
    fn from(error: ParseError) -> Self {
        Self::Config(error.message)
    }
}

impl de::Error for ParseError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        message.to_string().into()
    }

    fn missing_field(key: &'static str) -> Self {
        format!("`{key}=` is missing").into()
    }
}

type Result<T, E = ParseError> = std::result::Result<T, E>;

struct Deserializer {
    value: Value,
    syntax: Syntax,
    /// See [`from_flag`].
    defaults: Map<String, Value>,
}

/// A field of a struct that has a value.
struct Entry {
    field: &'static str,
    /// The field's key as the user wrote it.
    key: &'static str,
    value: Value,
}

impl Deserializer {
    fn new(value: Value, syntax: Syntax) -> Self {
        Self { value, syntax, defaults: Map::new() }
    }

    fn into_text(self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text),
            Value::Array(_) | Value::Object(_) => Err(de::Error::custom(NOT_A_SCALAR)),
            scalar => Ok(scalar.to_string()),
        }
    }

    fn into_integer<T: FromStr>(self) -> Result<T> {
        let text = self.into_text()?;
        text.parse().map_err(|_| format!("`{text}` is not a whole number in range").into())
    }

    fn into_entries(mut self, object: &str, fields: &[&'static str]) -> Result<Vec<Entry>> {
        let keys: Vec<_> = fields.iter().flat_map(|field| self.syntax.key(object, field)).collect();
        let mut given = match self.value {
            // A flag has an object only where its keys were folded into one.
            Value::Object(given) => supported_fields(given, object, &keys)?,
            Value::String(text) if self.syntax != Syntax::Json => {
                let keys = cloud_hypervisor::with_flat_keys(&keys);
                cloud_hypervisor::fold(key_value::split(&text, object, &keys)?)
            }
            _ => return Err(de::Error::custom(r#"this must be an object, as in {"name": ...}"#)),
        };
        let mut entries = Vec::new();
        for &field in fields {
            let key = self.syntax.key(object, field);
            let value = key.and_then(|key| given.remove(key));
            if let Some(value) = value.or_else(|| self.defaults.remove(field))
                && !value.is_null()
            {
                entries.push(Entry { field, key: key.unwrap_or(field), value });
            }
        }
        Ok(entries)
    }
}

/// Drops the fields that Cloud Hypervisor's clients send by default, and refuses any other that is
/// not among the `keys`.
fn supported_fields(
    mut given: Map<String, Value>,
    object: &str,
    keys: &[&str],
) -> Result<Map<String, Value>> {
    given.retain(|key, value| !cloud_hypervisor::is_ignorable(object, key, value));
    if let Some(key) = given.keys().find(|key| !keys.contains(&key.as_str())) {
        let refusal = cloud_hypervisor::not_supported(object, key);
        return Err(format!("{refusal}; the fields are {}", keys.join(", ")).into());
    }
    Ok(given)
}

macro_rules! deserialize_integers {
    ($($method:ident $visit:ident,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.into_integer()?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Deserializer {
    type Error = ParseError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.value.deserialize_any(visitor).map_err(de::Error::custom)
    }

    deserialize_integers! {
        deserialize_i8 visit_i8,
        deserialize_i16 visit_i16,
        deserialize_i32 visit_i32,
        deserialize_i64 visit_i64,
        deserialize_u8 visit_u8,
        deserialize_u16 visit_u16,
        deserialize_u32 visit_u32,
        deserialize_u64 visit_u64,
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let text = self.into_text()?;
        match text.to_ascii_lowercase().as_str() {
            "on" | "true" => visitor.visit_bool(true),
            "off" | "false" => visitor.visit_bool(false),
            _ => Err(format!("`{text}` is neither on nor off").into()),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_string(self.into_text()?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// Only unit variants are supported. Their names ignore case.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let text = self.into_text()?;
        let mut choices = Vec::new();
        for &variant in variants {
            let spelling = cloud_hypervisor::flag_value(name, variant);
            if text.eq_ignore_ascii_case(variant) || text.eq_ignore_ascii_case(spelling) {
                return visitor.visit_enum(variant.into_deserializer());
            }
            choices.push(spelling);
        }
        Err(match &choices[..] {
            [one, other] => format!("`{text}` is neither {one} nor {other}").into(),
            [others @ .., last] if !others.is_empty() => {
                format!("`{text}` is not a mode; the modes are {} and {last}", others.join(", "))
                    .into()
            }
            _ => de::Error::unknown_variant(&text, variants),
        })
    }

    /// A flag has either one item, or a list such as `[3,4]`.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let items = match self.value {
            Value::Array(items) => items,
            Value::String(text) if self.syntax != Syntax::Json => {
                let list = text.trim_start_matches('[').trim_end_matches(']');
                list.split(',').map(Value::from).collect()
            }
            _ => return self.deserialize_any(visitor),
        };
        visitor.visit_seq(Items { items: items.into_iter().enumerate(), syntax: self.syntax })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let syntax = self.syntax;
        let entries = self.into_entries(name, fields)?.into_iter();
        visitor.visit_map(Entries { entries, current: None, syntax })
    }

    serde::forward_to_deserialize_any! {
        f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct map
        identifier ignored_any
    }
}

struct Items {
    items: std::iter::Enumerate<std::vec::IntoIter<Value>>,
    syntax: Syntax,
}

impl<'de> de::SeqAccess<'de> for Items {
    type Error = ParseError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((index, value)) = self.items.next() else { return Ok(None) };
        match seed.deserialize(Deserializer::new(value, self.syntax)) {
            Ok(item) => Ok(Some(item)),
            Err(error) => Err(error.in_item(index)),
        }
    }
}

struct Entries {
    entries: std::vec::IntoIter<Entry>,
    /// The entry whose key serde has read, and whose value it reads next.
    current: Option<Entry>,
    syntax: Syntax,
}

impl<'de> de::MapAccess<'de> for Entries {
    type Error = ParseError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.current = self.entries.next();
        match &self.current {
            Some(entry) => seed.deserialize(entry.field.into_deserializer()).map(Some),
            None => Ok(None),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let Entry { key, value, .. } = self.current.take().expect("serde reads a key first");
        seed.deserialize(Deserializer::new(value, self.syntax)).map_err(|error| error.in_field(key))
    }
}
