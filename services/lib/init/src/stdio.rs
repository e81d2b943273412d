//! The workload's input and output. They are made inside the sandbox, so that the workload owns
//! them and can reopen `/dev/stdout`, and never holds a descriptor of the caller's.

use std::{io, os::fd::OwnedFd};

use redoubt_init::protocol::Terminal;
use rustix::{
    pty::{self, OpenptFlags},
    termios::{self, InputModes, OptionalActions, Winsize},
};

/// Input, output and error.
pub struct Ends {
    pub workload: [OwnedFd; 3],
    pub runner: [OwnedFd; 3],
}

pub fn open(terminal: Option<Terminal>, merge_errors: bool) -> io::Result<Ends> {
    let (errors_out, errors_in) = io::pipe()?;
    let Some(terminal) = terminal else {
        let ((input_out, input_in), (output_out, output_in)) = (io::pipe()?, io::pipe()?);
        let errors_in = if merge_errors { output_in.try_clone()? } else { errors_in };
        return Ok(Ends {
            workload: [input_out.into(), output_in.into(), errors_in.into()],
            runner: [input_in.into(), output_out.into(), errors_out.into()],
        });
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    termios::tcsetwinsize(
        &master,
        Winsize { ws_row: terminal.rows, ws_col: terminal.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    let errors = if merge_errors { slave.try_clone()? } else { errors_in.into() };
    Ok(Ends {
        workload: [slave.try_clone()?, slave, errors],
        runner: [master.try_clone()?, master, errors_out.into()],
    })
}
