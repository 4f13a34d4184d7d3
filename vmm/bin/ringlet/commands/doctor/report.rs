//! The lines that `ringlet doctor` prints.

use std::io::{self, Write};

/// The outcome of one check, with the text to show.
pub enum Finding {
    /// It has been seen to work.
    Yes(String),
    /// It fails or is missing. The text has the remedy.
    No(String),
    /// It wasn't tried. The text says why.
    Untested(String),
}

impl Finding {
    pub fn of(result: anyhow::Result<impl Into<String>>) -> Self {
        match result {
            Ok(text) => Self::Yes(text.into()),
            Err(error) => Self::No(format!("{error:#}")),
        }
    }

    pub fn is_no(&self) -> bool {
        matches!(self, Self::No(_))
    }

    pub fn print(&self, subject: &str) -> io::Result<()> {
        let (mark, text) = match self {
            Self::Yes(text) => ("yes", text),
            Self::No(text) => ("no ", text),
            Self::Untested(text) => ("?  ", text),
        };
        print_line(subject, &format!("{mark}  {text}"))
    }
}

/// A report may be published, so it doesn't name the user's home directory.
pub fn print_line(subject: &str, text: &str) -> io::Result<()> {
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    let text = home.map_or(text.into(), |home| text.replace(&format!("{}/", home.display()), "~/"));
    writeln!(io::stdout(), "{subject:<20} {text}")
}
