//! Names that don't exist for the guest.
//!
//! Only a name decides, and never its place. So nothing that the guest moves or links reveals a file.

use std::ffi::{CStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use wildmatch::WildMatch;

/// Matches names, in any letter case. `*` stands for any characters, and `?` for one.
#[derive(Clone, Debug)]
pub struct Pattern(WildMatch);

/// The host's file system may ignore case, and then finds `.ssh` under `.SSH` or `.ſſh`.
fn fold_case(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // These two mean the same in a `.gitignore`, where people copy patterns from.
        let name = text.strip_prefix("**/").unwrap_or(text).trim_end_matches('/');
        // A pattern that silently matched nothing would leave a secret in sight.
        if name.is_empty() || name.contains(['/', '[', ']', '{', '}', '\\', ',', '\r', '\n']) {
            return Err(format!(
                "can't hide {text:?}: a pattern matches a file's name at any depth, and its only \
                 wildcards are * and ?"
            ));
        }
        Ok(Self(WildMatch::new(&fold_case(name))))
    }
}

/// The names that a guest can find, list and create.
#[derive(Clone, Default)]
pub enum Filter {
    /// Every name.
    #[default]
    All,
    /// Those that match none of these patterns.
    Except(Vec<Pattern>),
    /// The name of one file. The guest can change the file, but not its directory.
    Only(OsString),
}

impl Filter {
    /// A filter that hides what any of the `patterns` matches.
    pub fn hiding(patterns: Vec<Pattern>) -> Self {
        if patterns.is_empty() { Self::All } else { Self::Except(patterns) }
    }

    /// Whether the guest may know of `name`.
    pub fn shows(&self, name: &CStr) -> bool {
        match self {
            Self::All => true,
            Self::Except(patterns) => {
                let name = fold_case(&name.to_string_lossy());
                !patterns.iter().any(|pattern| pattern.0.matches(&name))
            }
            Self::Only(only) => only.as_bytes() == name.to_bytes(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names_in_any_case() {
        let patterns = [".ssh/", "**/*.pem", "id_???"].map(|text| text.parse().unwrap());
        let filter = Filter::hiding(patterns.into());
        for name in [c".ssh", c".SSH", c".ſſh", c"a.pem", c".pem", c"\xff.PEM", c"id_rsa"] {
            assert!(!filter.shows(name), "{name:?}");
        }
        for name in [c"ssh", c".ssh2", c"a.pem.txt", c"id_ed25519"] {
            assert!(filter.shows(name), "{name:?}");
        }
        for text in ["", "/", "/.env", "config/secret", "*.{pem,key}", "[ab]", ".env\r"] {
            assert!(text.parse::<Pattern>().is_err(), "{text:?}");
        }
    }
}
