//! Words of memory that several processes share.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

/// Zeroed memory, as a descriptor that can be passed on.
pub fn create(_words: usize) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    {
        let memory = rustix::fs::memfd_create("runward", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&memory, (_words * size_of::<u64>()) as u64)?;
        Ok(memory)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

/// Maps all of it, for the rest of this process's life.
pub fn map(memory: &OwnedFd) -> io::Result<&'static [AtomicU64]> {
    let len = rustix::fs::fstat(memory)?.st_size as usize;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping is aligned and overlaps nothing. It is never unmapped or shrunk, and
    // every process touches it through atomics alone.
    unsafe {
        let start =
            libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, memory.as_raw_fd(), 0);
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(std::slice::from_raw_parts(start.cast(), len / size_of::<u64>()))
    }
}
