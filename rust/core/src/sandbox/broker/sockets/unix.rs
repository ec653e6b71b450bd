//! The files of Unix sockets: making one, and finding who listens on one.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrUnix;

use crate::sys::landlock;
use crate::sys::socket_table::UnixListener;

/// The C library tries these at each look-up of a user or a host, and does without them.
const OPTIONAL_SERVICES: [&str; 5] =
    ["/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/run/samba", "/var/lib/sss"];

/// A socket's file, held so that the one that is judged is the one that is dialled.
pub struct SocketFile {
    handle: OwnedFd,
    /// As the kernel's table of sockets gives them: the lower half of the inode, and the device.
    inode: u32,
    device: (u32, u32),
    mount: u64,
}

impl SocketFile {
    /// Follows the path as `thread` would.
    pub fn open(thread: i32, path: &[u8]) -> Result<Self> {
        let path = Path::new(OsStr::from_bytes(path));
        let of_caller = PathBuf::from(format!("/proc/{thread}"));
        let path = match path.strip_prefix("/proc/self") {
            Ok(rest) => of_caller.join(rest),
            Err(_) => of_caller.join("cwd").join(path),
        };

        let handle = rustix::fs::openat(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
        let found = rustix::fs::statx(&handle, c"", AtFlags::EMPTY_PATH, wanted)?;
        if FileType::from_raw_mode(found.stx_mode.into()) != FileType::Socket {
            return Err(Errno::CONNREFUSED);
        }
        let device = (found.stx_dev_major, found.stx_dev_minor);
        Ok(Self { handle, inode: found.stx_ino as u32, device, mount: found.stx_mnt_id })
    }

    /// A path that leads to this very file for as long as it is held.
    pub fn pinned_path(&self) -> String {
        by_descriptor(&self.handle)
    }

    pub fn real_path(&self) -> PathBuf {
        std::fs::read_link(self.pinned_path()).unwrap_or_default()
    }

    pub fn is_served_by(&self, listener: &UnixListener) -> bool {
        listener.file.is_some_and(|(inode, device)| {
            inode == self.inode && (device == self.device || Some(device) == self.mount_device())
        })
    }

    /// On btrfs and overlayfs, a file's own device is not that of its filesystem.
    fn mount_device(&self) -> Option<(u32, u32)> {
        let (table, id) = (std::fs::read("/proc/self/mountinfo").ok()?, format!("{} ", self.mount));
        let table = String::from_utf8_lossy(&table);
        let line = table.lines().find(|line| line.starts_with(&id))?;
        let (major, minor) = line.split(' ').nth(2)?.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    }
}

/// A program may pass on the name that `getsockname` gives it, so that must lead to the file.
/// `is_bare` says that the caller gave a name with no directory.
pub fn bind(socket: &OwnedFd, directory: &OwnedFd, name: &OsStr, is_bare: bool) -> Result<()> {
    let real = std::fs::read_link(by_descriptor(directory)).map_err(|_| Errno::NOENT)?;
    if let Some(whole) = SocketAddrUnix::new(real.join(name)).ok().filter(|_| !is_bare) {
        return bind_beneath(directory, socket, &whole);
    }

    // The runner's other thread shares the working directory, but uses only absolute paths.
    let bare = SocketAddrUnix::new(name)?;
    rustix::process::fchdir(directory)?;
    let bound = rustix::net::bind(socket, &bare);
    rustix::process::chdir("/").and(bound)
}

/// The kernel follows the path anew, and another run may have put a link on it since it was judged.
/// So the call is made by a thread of its own, which Landlock keeps beneath `directory`. A directory
/// that a run can replace holds nothing protected.
fn bind_beneath(directory: &OwnedFd, socket: &OwnedFd, address: &SocketAddrUnix) -> Result<()> {
    let bind = || {
        landlock::make_sockets_only_beneath(directory.as_fd()).map_err(|_| Errno::ACCESS)?;
        rustix::net::bind(socket, address)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, bind);
        thread.map_err(|_| Errno::NOMEM)?.join().unwrap_or(Err(Errno::IO))
    })
}

fn by_descriptor(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Whether a refusal would only be noise in the run's status.
pub fn is_optional(path: &Path) -> bool {
    OPTIONAL_SERVICES.iter().any(|service| path.starts_with(service))
}
