//! The host files behind the serial port and the virtio console.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use ringlet_devices::console;

use super::DeviceOpener;
use crate::config::{Console, VmConfig};
use crate::error::{Context, Error, Result};
use crate::platform::ConsoleFiles;

impl DeviceOpener {
    /// Adds the virtio console, and returns the files for the serial port.
    pub fn add_consoles(&mut self, config: &VmConfig) -> Result<ConsoleFiles> {
        let mut serial = self.open_console(&config.serial)?;
        // If both have the same output, they share one open file. Input goes to only one of them.
        let same = config.console == config.serial;
        let mut console = if same { serial.clone() } else { self.open_console(&config.console)? };
        if same {
            let mut consoles = config
                .payload
                .command_line
                .split(' ')
                .filter(|parameter| parameter.starts_with("console="));
            let to_console =
                consoles.next_back().is_some_and(|parameter| parameter.starts_with("console=hvc"));
            if to_console {
                serial.input = None;
            } else {
                console.input = None;
            }
        }
        if config.console != Console::Off {
            self.add("__console", console::Console::new(console.input, console.output))?;
        }
        Ok(serial)
    }

    fn open_console(&mut self, console: &Console) -> Result<ConsoleFiles> {
        let share = |stream: &dyn AsFd| {
            let copy =
                stream.as_fd().try_clone_to_owned().context("share standard input and output")?;
            Ok::<_, Error>(Some(Arc::new(File::from(copy))))
        };
        Ok(match console {
            Console::Off | Console::Null => ConsoleFiles::default(),
            Console::Stdio => {
                ConsoleFiles { input: share(&io::stdin())?, output: share(&io::stdout())? }
            }
            Console::File(path) => {
                ConsoleFiles { input: None, output: Some(self.open_output(path)?) }
            }
        })
    }

    fn open_output(&mut self, path: &Path) -> Result<Arc<File>> {
        let file = File::options().create(true).append(true).open(path);
        let file = Arc::new(file.map_err(Error::unusable("a console's output", path))?);
        self.console_files.push(file.clone());
        Ok(file)
    }
}
