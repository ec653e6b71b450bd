//! A copy of this process that is no descendant of it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{check, daemon};

/// Runs `body` in a new child of our parent, which stays in our session and has only the `kept`
/// descriptors open. The calling process must have one thread.
pub fn spawn(kept: &[BorrowedFd], body: impl FnOnce()) -> io::Result<()> {
    // SAFETY: with no new stack this is a fork, and the process has one thread.
    #[cfg(target_os = "linux")]
    let pid = unsafe {
        libc::syscall(libc::SYS_clone, libc::CLONE_PARENT | libc::SIGCHLD, 0, 0, 0, 0) as i32
    };
    // SAFETY: the process has one thread. With no subreapers, a child adopts nothing into a tree.
    #[cfg(not(target_os = "linux"))]
    let pid = unsafe { libc::fork() };
    if check(pid)? != 0 {
        return Ok(());
    }

    // A copy of a lock or of a FIFO would make the original look alive after its death.
    for descriptor in daemon::open_descriptors() {
        if kept.iter().all(|kept| kept.as_raw_fd() != descriptor) {
            // SAFETY: its owner is never used or dropped again, since this function does not return.
            unsafe { libc::close(descriptor) };
        }
    }
    let code = i32::from(catch_unwind(AssertUnwindSafe(body)).is_err());
    // SAFETY: ends the copy without running the original's destructors.
    unsafe { libc::_exit(code) }
}

/// Negative for a process that has gone, and 0 for a session outside our pid namespace.
pub fn session_of(pid: i32) -> i32 {
    // SAFETY: it takes no pointer.
    unsafe { libc::getsid(pid) }
}
