//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex, Winsize};

/// Our side, which does not block, and the program's.
pub fn open(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC)?;
    rustix::pty::grantpt(&ours)?;
    rustix::pty::unlockpt(&ours)?;
    let name = rustix::pty::ptsname(&ours, Vec::new())?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(name, flags, Mode::empty())?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    resize(&ours, size)?;
    super::fifo::set_nonblocking(&ours)?;
    Ok((ours, theirs))
}

pub fn resize(terminal: impl AsFd, (ws_row, ws_col): (u16, u16)) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// The keys that make the program read end of file.
pub fn end_of_file(terminal: impl AsFd, mid_line: bool) -> Vec<u8> {
    let Ok(modes) = termios::tcgetattr(terminal) else { return vec![4] };
    // In the middle of a line, the first one only delivers that line.
    let twice = mid_line && modes.local_modes.contains(termios::LocalModes::ICANON);
    vec![modes.special_codes[SpecialCodeIndex::VEOF]; 1 + usize::from(twice)]
}

/// The end-of-file key, if the terminal is gathering input into lines.
pub fn canonical_end_of_file(terminal: impl AsFd) -> Option<u8> {
    let modes = termios::tcgetattr(terminal).ok()?;
    let key = modes.special_codes[SpecialCodeIndex::VEOF];
    let is_canonical = modes.local_modes.contains(termios::LocalModes::ICANON);
    (is_canonical && key != libc::_POSIX_VDISABLE).then_some(key)
}
