//! Debian packages, downloaded and unpacked but never installed.

use std::path::{Path, PathBuf};

use crate::tool::{self, Tool};
use crate::{Error, Result};

pub(crate) const APT_CACHE: Tool = Tool::new("apt-cache", "apt");
const APT_GET: Tool = Tool::new("apt-get", "apt");

/// Runs `tool`, and returns what `pick` finds in its lines of output.
fn query(
    tool: Tool,
    arguments: &[&str],
    pick: impl Fn(&str) -> Option<&str>,
) -> Result<Vec<String>> {
    let task = format!("{} {}", tool.program, arguments.join(" "));
    let mut found = Vec::new();
    tool::follow(&task, tool.command()?.args(arguments), |line| {
        found.extend(pick(line).map(String::from));
    })?;
    if found.is_empty() {
        return Err(Error::Tool { task, output: "apt knows no such package".into() });
    }
    Ok(found)
}

/// The packages that `package` currently depends on.
pub(crate) fn dependencies(package: &str) -> Result<Vec<String>> {
    query(APT_CACHE, &["depends", package], |line| line.trim().strip_prefix("Depends: "))
}

/// The name of the file that [`download`] would fetch. It includes the package's version.
pub(crate) fn file_name(package: &str) -> Result<String> {
    let mut names = query(APT_GET, &["download", "--print-uris", package], |line| {
        line.split(' ').nth(1).filter(|name| name.ends_with(".deb"))
    })?;
    Ok(names.swap_remove(0))
}

pub(crate) fn download(package: &str, directory: &Path) -> Result<PathBuf> {
    let mut apt = APT_GET.command()?;
    tool::run("the download", apt.args(["download", package]).current_dir(directory))?;
    Ok(directory.join(file_name(package)?))
}

pub(crate) fn unpack(package: &Path, directory: &Path) -> Result<()> {
    let mut dpkg = Tool::new("dpkg-deb", "dpkg").command()?;
    tool::run("unpacking the package", dpkg.arg("--extract").arg(package).arg(directory))
}

/// Adds to a failure to get `package` the `alternative` that the user has.
pub(crate) fn unavailable(package: &str, alternative: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::Package { package: package.into(), alternative, source: error.into() }
}
