//! Facts about this machine and the calling process.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use std::sync::OnceLock;

use super::limits;
use crate::ids::checksum;

/// Eight hex digits for the machine, then eight for this boot of it.
pub fn tag() -> &'static str {
    static TAG: OnceLock<String> = OnceLock::new();
    TAG.get_or_init(|| {
        // The name counts too, because cloned machines share a machine id.
        let mut machine = std::fs::read("/etc/machine-id").unwrap_or_default();
        machine.extend(rustix::system::uname().nodename().to_bytes());
        format!("{:08x}{:08x}", checksum(&machine) as u32, checksum(&boot_id()) as u32)
    })
}

#[cfg(target_os = "linux")]
fn boot_id() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

#[cfg(not(target_os = "linux"))]
fn boot_id() -> Vec<u8> {
    let mut uuid = vec![0_u8; 64];
    let mut len = uuid.len();
    // SAFETY: the buffer has room for `len` bytes.
    unsafe {
        let (name, buffer) = (c"kern.bootsessionuuid".as_ptr(), uuid.as_mut_ptr().cast());
        libc::sysctlbyname(name, buffer, &raw mut len, std::ptr::null_mut(), 0);
    }
    uuid
}

/// Whether pidfds, subreapers and a `/proc` of our own pid namespace are all at hand.
pub fn can_track_trees() -> bool {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;
        let can_signal = |pidfd: OwnedFd| {
            // SAFETY: signal 0 only checks; no pointer is passed.
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), 0, 0, 0) == 0 }
        };
        let own_pid = std::process::id().to_string();
        own_pidfd().is_ok_and(can_signal)
            && rustix::process::child_subreaper().is_ok()
            && std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*own_pid)
    }
    #[cfg(not(target_os = "linux"))]
    false
}

pub fn own_pidfd() -> io::Result<OwnedFd> {
    super::signal::open_pidfd(std::process::id() as i32)
}

/// The environment as `NAME=value` entries, each ending in NUL.
pub fn environment() -> Vec<u8> {
    #[cfg(target_os = "linux")]
    unsafe extern "C" {
        static environ: *const *const libc::c_char;
    }
    let mut block = Vec::with_capacity(4096);
    // SAFETY: the array and its strings are terminated. As with getenv, no other thread may be
    // changing them; the binding holds the GIL here, as Python's `putenv` does.
    unsafe {
        #[cfg(target_os = "linux")]
        let mut entry = environ;
        #[cfg(not(target_os = "linux"))]
        let mut entry = *libc::_NSGetEnviron();
        while !entry.is_null() && !(*entry).is_null() {
            block.extend_from_slice(CStr::from_ptr(*entry).to_bytes_with_nul());
            entry = entry.add(1);
        }
    }
    block
}

/// Everything we can cheaply see that a child inherits and that a job does not carry. When it
/// changes, a keeper started earlier no longer stands for the caller.
pub fn inheritance() -> Vec<u8> {
    const INHERITED: [&[u8]; 9] = [
        b"Umask",
        b"Uid",
        b"Gid",
        b"Groups",
        b"Cap",
        b"NoNewPrivs",
        b"Seccomp",
        b"Cpus_allowed:",
        b"Mems_allowed_",
    ];
    let mut traits = Vec::with_capacity(1024);
    let mut buffer = [0; 4096];
    match super::processes::read_small("/proc/thread-self/status", &mut buffer) {
        Some(status) => status
            .split(|&byte| byte == b'\n')
            .filter(|line| INHERITED.iter().any(|name| line.starts_with(name)))
            .for_each(|line| traits.extend_from_slice(line)),
        None => {
            use rustix::process::{getegid, geteuid, getgid, getgroups, getuid};
            let ids = (getuid(), geteuid(), getgid(), getegid(), getgroups());
            traits.extend(format!("{ids:?}").bytes());
        }
    }
    for namespace in ["/proc/thread-self/ns/net", "/proc/thread-self/ns/mnt"] {
        // The link's text names the namespace, and following it would cost twice as much.
        traits.extend(rustix::fs::readlink(namespace, Vec::new()).unwrap_or_default().into_bytes());
    }
    traits.extend(rustix::process::getpriority_process(None).unwrap_or(0).to_le_bytes());
    limits::describe(&mut traits);
    traits
}

/// A clock that all processes of one boot share.
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
