//! The processors that there are kernels for.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::str::FromStr;

/// A family of processors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// Intel's and AMD's.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
}

impl Architecture {
    /// The one that this program runs on.
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// As `uname -m` prints it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    /// As Debian's packages and OCI images have it.
    pub const fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    /// That of a distribution's kernel, which on x86-64 is always a bzImage.
    pub(crate) fn of_vmlinuz(image: &Path) -> Option<Self> {
        let mut magic = [0; 4];
        File::open(image).ok()?.read_exact_at(&mut magic, 0x202).ok()?;
        Some(if magic == *b"HdrS" { Self::X86_64 } else { Self::Aarch64 })
    }
}

impl FromStr for Architecture {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |known: &Self| [known.name(), known.debian_name()].contains(&text);
        [Self::X86_64, Self::Aarch64].into_iter().find(is_named).ok_or("give x86_64 or aarch64")
    }
}
