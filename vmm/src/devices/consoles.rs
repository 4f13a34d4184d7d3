//! The host's ends of the serial port and the console.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use ringlet_devices::console;

use super::Devices;
use crate::config::VmConfig;
use crate::error::Doing;
use crate::machine::Ends;
use crate::{Console, Error, Result};

impl Devices {
    /// Returns the ends of the serial port.
    pub fn add_consoles(&mut self, config: &VmConfig) -> Result<Ends> {
        let mut serial = self.open_ends(&config.serial)?;
        // One file opened twice would have each overwrite the other.
        let same = config.console == config.serial;
        let mut console = if same { serial.clone() } else { self.open_ends(&config.console)? };
        if same {
            let mut consoles =
                config.command_line.split(' ').filter(|it| it.starts_with("console="));
            let to_console = consoles.next_back().is_some_and(|it| it.starts_with("console=hvc"));
            if to_console { &mut serial } else { &mut console }.input = None;
        }
        if config.console != Console::Off {
            self.add("__console", console::Console::new(console.input, console.output))?;
        }
        Ok(serial)
    }

    fn open_ends(&mut self, console: &Console) -> Result<Ends> {
        let share = |stream: &dyn AsFd| {
            let copy =
                stream.as_fd().try_clone_to_owned().doing("share standard input and output")?;
            Ok::<_, Error>(Some(Arc::new(File::from(copy))))
        };
        Ok(match console {
            Console::Off | Console::Null => Ends::default(),
            Console::Stdio => Ends { input: share(&io::stdin())?, output: share(&io::stdout())? },
            Console::File(path) => Ends { input: None, output: Some(self.open_log(path)?) },
        })
    }

    fn open_log(&mut self, path: &Path) -> Result<Arc<File>> {
        let file = File::options().create(true).append(true).open(path);
        let file = Arc::new(file.map_err(Error::unusable("a console's output", path))?);
        self.logs.push(file.clone());
        Ok(file)
    }
}
