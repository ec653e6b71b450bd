//! FIFOs and pipes that never block.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags};

/// Succeeds if the FIFO exists already.
pub fn make(path: &Path) -> io::Result<()> {
    let name = std::ffi::CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `name` is a terminated string that outlives the call.
    match super::check(unsafe { libc::mkfifo(name.as_ptr(), 0o600) }) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.map(drop),
    }
}

fn open(directory: impl AsFd, path: &Path, access: OFlags) -> io::Result<File> {
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, path, flags, Mode::empty())?.into())
}

pub fn open_reader(path: &Path) -> io::Result<File> {
    open(CWD, path, OFlags::RDONLY)
}

/// Fails with `ENXIO` when nobody reads.
pub fn open_writer(path: &Path) -> io::Result<File> {
    open_writer_in(CWD, path)
}

pub fn open_writer_in(directory: impl AsFd, name: &Path) -> io::Result<File> {
    open(directory, name, OFlags::WRONLY)
}

/// Being its own reader and writer, the result sees no end of file and raises no SIGPIPE.
pub fn open_both(path: &Path) -> io::Result<File> {
    open(CWD, path, OFlags::RDWR)
}

pub fn set_nonblocking(descriptor: impl AsFd) -> io::Result<()> {
    Ok(rustix::fs::fcntl_setfl(descriptor, OFlags::NONBLOCK)?)
}

/// The reading end and the writing end.
pub fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    Ok((reader.into(), writer.into()))
}

/// Asks for a larger pipe, which a user over the kernel's quota simply does not get.
pub fn widen(_pipe: impl AsFd, _bytes: usize) {
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(_pipe, _bytes);
}
