//! The operating system, behind safe functions. No other module may use `unsafe`.

#[cfg(target_env = "musl")]
pub mod allocator;
pub mod ancestry;
pub mod aside;
pub mod channel;
pub mod daemon;
pub mod entry;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub mod errands;
pub mod executable;
pub mod exit_watch;
pub mod fence;
pub mod fifo;
pub mod file;
pub mod forking;
pub mod hangups;
pub mod host;
pub mod kill;
pub mod landlock;
#[cfg(not(target_os = "linux"))]
mod libproc;
pub mod limits;
pub mod memory;
pub mod net;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub mod notify;
pub mod poll;
pub mod process_details;
pub mod processes;
pub mod pty;
pub mod random;
pub mod reap;
pub mod removal;
pub mod restrictions;
pub mod search_path;
pub mod seccomp;
pub mod shared;
pub mod sibling;
pub mod signal;
pub mod signal_settings;
#[cfg(target_os = "linux")]
pub mod socket_table;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub mod sockets;
pub mod spawn;
pub mod staging;
pub mod stand_in;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub mod system_v;

/// Converts C's "-1 and errno".
fn check(result: libc::c_int) -> std::io::Result<libc::c_int> {
    if result == -1 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
