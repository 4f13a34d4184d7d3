//! The host files behind the serial port and the virtio console.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ringlet_devices::console::{self, TerminalSize};
use ringlet_sandbox::Rule;
use ringlet_sys::socket_file::SocketFile;

use super::DeviceOpener;
use crate::config::{Console, VmConfig};
use crate::error::{Context, Error, Result};
use crate::platform::{ConsoleFiles, Relay, Relayed};

impl DeviceOpener {
    /// Adds the virtio console, and returns the files for the serial port. The paths of
    /// pseudo-terminals are written to the config.
    pub fn add_consoles(&mut self, config: &mut VmConfig) -> Result<ConsoleFiles> {
        let [serial_pty, console_pty] = &mut config.pty_paths;
        (*serial_pty, *console_pty) = (None, None);
        let mut serial = self.open_console(&config.serial, false, serial_pty)?;
        // If both have the same output, they share one open file. Input goes to only one of them.
        let same = config.console == config.serial && config.serial != Console::Pty;
        let mut console = match same {
            true => serial.clone(),
            false => self.open_console(&config.console, config.has_console_size, console_pty)?,
        };
        for (name, path) in ["serial port", "console"].into_iter().zip(&config.pty_paths) {
            if let Some(path) = path {
                tracing::info!("the {name} is at {}", path.display());
            }
        }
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
            // Every console offers a size, so that a restore can move it to a terminal.
            let size = console.size.unwrap_or_else(|| TerminalSize::new(console.output.clone()));
            self.console_size = config.has_console_size.then_some(size);
            let device = console::Console::new(console.input, console.output);
            self.add("__console", device.with_size(self.console_size.clone()))?;
        }
        Ok(serial)
    }

    fn open_console(
        &mut self,
        console: &Console,
        has_size: bool,
        pty_path: &mut Option<PathBuf>,
    ) -> Result<ConsoleFiles> {
        let share = |stream: &dyn AsFd| {
            let copy =
                stream.as_fd().try_clone_to_owned().context("share standard input and output")?;
            Ok::<_, Error>(Some(Arc::new(File::from(copy))))
        };
        Ok(match console {
            Console::Off | Console::Null => ConsoleFiles::default(),
            Console::Stdio => ConsoleFiles {
                input: share(&io::stdin())?,
                output: share(&io::stdout())?,
                size: None,
            },
            Console::File(path) => {
                ConsoleFiles { output: Some(self.open_output(path)?), ..Default::default() }
            }
            Console::Pty => {
                let mut relayed = Relay::to_pty(has_size).context("open a pseudo-terminal")?;
                *pty_path = relayed.pty_path.take();
                self.keep(relayed)
            }
            Console::Socket(path) => {
                self.rules.push(Rule::to_remove(path));
                let socket = self.inheritance.listeners.or_bind(path, SocketFile::bind_private);
                let relayed = socket.and_then(Relay::to_socket);
                self.keep(relayed.map_err(Error::unusable("a console's socket", path))?)
            }
        })
    }

    fn keep(&mut self, Relayed { relay, files, .. }: Relayed) -> ConsoleFiles {
        self.relays.push(relay);
        files
    }

    fn open_output(&mut self, path: &Path) -> Result<Arc<File>> {
        let file = File::options().create(true).append(true).open(path);
        let file = Arc::new(file.map_err(Error::unusable("a console's output", path))?);
        self.console_files.push(file.clone());
        Ok(file)
    }
}
