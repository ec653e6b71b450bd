//! Facts about this machine and the calling process.

mod free_memory;

use std::ffi::{CStr, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

pub use self::free_memory::Memory;
use super::limits;
use super::signal::{self, Delivery, Recipient};
use crate::ids::checksum;

pub const MACHINE_VARIABLE: &str = "RUNWARD_MACHINE";
pub const MACHINE_DIGITS: usize = 8;

/// What the user calls this machine, if its host name does not last. It is read once, so that a
/// host and all its keepers agree.
pub fn given_name() -> Option<&'static OsStr> {
    static NAME: OnceLock<Option<OsString>> = OnceLock::new();
    let name = NAME.get_or_init(|| std::env::var_os(MACHINE_VARIABLE));
    name.as_deref().filter(|name| !name.is_empty())
}

pub fn machine_id(name: &[u8]) -> String {
    format!("{:08x}", checksum(name) as u32)
}

/// Eight hex digits for the machine, then eight for this boot of it.
pub fn tag() -> &'static str {
    static TAG: OnceLock<String> = OnceLock::new();
    TAG.get_or_init(|| {
        let name = given_name().map_or_else(own_name, |name| name.as_bytes().to_vec());
        format!("{}{:08x}", machine_id(&name), checksum(&boot_id()) as u32)
    })
}

#[cfg(target_os = "linux")]
fn own_name() -> Vec<u8> {
    // The host name counts too, because cloned machines share a machine id.
    let mut name = std::fs::read("/etc/machine-id").unwrap_or_default();
    name.extend(rustix::system::uname().nodename().to_bytes());
    name
}

/// A Mac has no machine id, and its host name changes with the network that it joins.
#[cfg(not(target_os = "linux"))]
fn own_name() -> Vec<u8> {
    let mut uuid = [0; 16];
    let patience = libc::timespec { tv_sec: 5, tv_nsec: 0 };
    // SAFETY: a UUID has 16 bytes, and both pointers outlive the call.
    match unsafe { libc::gethostuuid(uuid.as_mut_ptr(), &raw const patience) } {
        0 => uuid.to_vec(),
        _ => rustix::system::uname().nodename().to_bytes().to_vec(),
    }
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

/// Whether we can adopt a run's orphans and find its processes. Pidfds are not needed for that.
pub fn can_track_trees() -> bool {
    #[cfg(target_os = "linux")]
    return rustix::process::child_subreaper().is_ok() && has_own_proc();
    #[cfg(not(target_os = "linux"))]
    false
}

/// Whether `/proc` numbers processes as our own pid namespace does.
pub fn has_own_proc() -> bool {
    let own_pid = std::process::id().to_string();
    std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*own_pid)
}

/// Whether a pidfd can be opened and signalled through.
pub fn has_pidfds() -> bool {
    let can_signal = |pidfd: OwnedFd| {
        // Signal 0 only checks.
        signal::send(&Recipient::Pidfd(pidfd.as_fd()), 0) == Delivery::Sent
    };
    own_pidfd().is_ok_and(can_signal)
}

/// Names our pid namespace among those of this boot. It is 0 where there are none to tell apart.
pub fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

pub fn has_deleted_executable(pid: i32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|path| path.as_os_str().as_bytes().ends_with(b" (deleted)"))
}

pub fn own_pidfd() -> io::Result<OwnedFd> {
    signal::open_pidfd(std::process::id() as i32)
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
