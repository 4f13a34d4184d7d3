//! The syntax of `key=value,...` lists.

use std::str::FromStr;

use clap::ValueEnum;
pub use ringlet_sys::units::size;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Ring {
    #[default]
    Packed,
    Split,
}

impl From<Ring> for ringlet::Ring {
    fn from(ring: Ring) -> Self {
        match ring {
            Ring::Packed => Self::Packed,
            Ring::Split => Self::Split,
        }
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => Err(format!("`{text}` is neither on nor off")),
    }
}

pub fn parsed<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("`{text}` is not a whole number in range"))
}

/// A list such as `path=a.img,readonly=on`. Double quotes keep commas in a value, as do the
/// brackets of `fd=[3,4]`.
pub struct List(pub Vec<(String, String)>);

/// The text of a flag, or the same options in JSON.
pub trait Options {
    /// Refuses by name any key that is not among the `known`.
    fn list(&self, known: &[&str]) -> Result<List, String>;
}

impl Options for str {
    fn list(&self, known: &[&str]) -> Result<List, String> {
        List::parse(self, known)
    }
}

impl List {
    pub fn parse(text: &str, known: &[&str]) -> Result<Self, String> {
        let (mut quoted, mut depth) = (false, 0);
        let has_brackets = (["fd", "affinity"].iter())
            .any(|key| known.contains(key) && text.contains(&format!("{key}=[")));
        let mut pairs: Vec<(String, String)> = Vec::new();
        let items = text.split(|it| {
            quoted ^= it == '"';
            depth += i32::from(it == '[') - i32::from(it == ']');
            it == ',' && !quoted && !(has_brackets && depth > 0)
        });
        for item in items.filter(|item| !item.is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            let value =
                value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value);
            if !known.contains(&key) {
                return Err(format!(
                    "`{key}` is not supported; the options are {}",
                    known.join(", ")
                ));
            } else if value.is_empty() {
                return Err(format!("`{key}` needs a value, as in {key}=..."));
            } else if pairs.iter().any(|(earlier, _)| earlier == key) {
                return Err(format!("`{key}` is given twice"));
            }
            pairs.push((key.into(), value.into()));
        }
        if quoted { Err("a double quote is not closed".into()) } else { Ok(Self(pairs)) }
    }

    pub fn get<T>(
        &self,
        key: &str,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let value = self.0.iter().find(|(name, _)| name == key);
        value.map(|(_, value)| parse(value).map_err(|why| format!("{key}: {why}"))).transpose()
    }

    /// Applies the value of `key` to `target` through `set`, if the key is given.
    pub fn apply<B, T>(
        &self,
        target: B,
        key: &str,
        parse: fn(&str) -> Result<T, String>,
        set: fn(B, T) -> B,
    ) -> Result<B, String> {
        Ok(self.get(key, parse)?.into_iter().fold(target, set))
    }

    /// The one of `keys` that is given.
    pub fn one_of<'a>(&self, keys: &[&'a str]) -> Result<&'a str, String> {
        let mut given = keys.iter().filter(|key| self.0.iter().any(|(name, _)| name == *key));
        match (given.next(), given.next()) {
            (Some(key), None) => Ok(key),
            (Some(one), Some(other)) => Err(format!("`{one}=` and `{other}=` exclude each other")),
            (None, _) => Err(format!("`{}=` is missing", keys.join("=` or `"))),
        }
    }

    pub fn require<T>(&self, key: &str, parse: fn(&str) -> Result<T, String>) -> Result<T, String> {
        self.get(key, parse)?.ok_or_else(|| format!("`{key}=` is missing"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists() {
        let path =
            |text| List::parse(text, &["path", "readonly"])?.require("path", parsed::<String>);
        assert_eq!(path("readonly=on,path=a=b.img,").unwrap(), "a=b.img");
        assert_eq!(path(r#"path="a,b.img",readonly=on"#).unwrap(), "a,b.img");
        assert_eq!(path("readonly=on").unwrap_err(), "`path=` is missing");
        assert_eq!(path("path=a,path=b").unwrap_err(), "`path` is given twice");
        assert_eq!(path(r#"path="a"#).unwrap_err(), "a double quote is not closed");
        assert!(path("path=a,iommu=on").unwrap_err().starts_with("`iommu` is not supported"));
    }
}
