//! Container images, from registries and from files.
//!
//! ```no_run
//! use ringlet::image::Store;
//! use ringlet::{Command, Vm};
//!
//! let image = Store::for_user()?.get(&"alpine".parse()?, |_progress| {})?;
//! let vm = Vm::builder().image(&image).start()?;
//! let output = Command::from_image(image.defaults(), ["cat", "/etc/os-release"])?.output(&vm)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::ffi::OsStr;
use std::path::Path;

pub use ringlet_image::{Defaults, Error, Image, Progress, Reference, Result, Store};

use crate::error::invalid;
use crate::{Command, Root, VmBuilder};

impl VmBuilder {
    /// Runs commands in the image's files. All VMs of an image share one copy of them.
    pub fn image(self, image: &Image) -> Self {
        self.root(Root::Image(image.path().into()))
    }
}

impl Command {
    /// What `docker run` would run: the entry point, followed by the `arguments` or else by the
    /// image's own command. It has the image's variables, user and working directory.
    pub fn from_image(
        defaults: &Defaults,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> crate::Result<Self> {
        let given = Vec::from_iter(arguments);
        let mut words = Vec::from_iter(defaults.entrypoint.iter().map(OsStr::new));
        // Builders write `ENTRYPOINT [""]` to remove the entry point of a base image.
        if words == [""] {
            words.clear();
        }
        if given.is_empty() {
            words.extend(defaults.command.iter().map(OsStr::new));
        }
        words.extend(given.iter().map(AsRef::as_ref));
        let Some((program, arguments)) = words.split_first() else {
            invalid!("the image has no command of its own; give one");
        };
        let mut command = Self::new(program);
        command.args(arguments).create_current_dir(true);
        command.current_dir(Path::new("/").join(&defaults.directory));
        command.envs(defaults.environment.iter().filter_map(|pair| pair.split_once('=')));
        if !defaults.user.is_empty() {
            command.user_name(&defaults.user);
        }
        Ok(command)
    }
}
