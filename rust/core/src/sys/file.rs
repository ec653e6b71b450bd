//! Private files, locks and reserved space.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::check;

/// Options that read and write, and that create with mode 0600 if asked to create.
pub fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn is_deleted(file: &File) -> bool {
    !file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

/// Reads up to `len` bytes, and fewer only at the end of the file.
pub fn read_range(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut bytes[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(read) => filled += read,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

/// Sets space aside without changing the file's size, where the filesystem can.
pub fn reserve(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let Err(cause @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) =
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(_file, rustix::fs::FallocateFlags::KEEP_SIZE, _offset, _len)
        })
    {
        return Err(cause.into());
    }
    Ok(())
}

/// Makes these bytes read as zeros, and frees the blocks that lie wholly among them.
#[cfg(target_os = "linux")]
pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    use rustix::fs::FallocateFlags;
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let punch = || rustix::fs::fallocate(file, flags, range.start, range.end - range.start);
    Ok(rustix::io::retry_on_intr(punch)?)
}

#[cfg(not(target_os = "linux"))]
pub fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Open-file-description locks belong to the descriptor and not to the process, so a reader in
/// the same process neither drops nor overlooks one.
fn lock_call(file: &File, command: i32, kind: i32, start: u64, len: u32) -> io::Result<i32> {
    // SAFETY: all zeroes is a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    lock.l_start = start as _;
    lock.l_len = len as _;
    loop {
        // SAFETY: the descriptor is open and `lock` outlives the call.
        match check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(|_| lock.l_type.into()),
        }
    }
}

/// Takes a lock that nobody else should have, until the file is closed.
pub fn lock_byte(file: &File, byte: u32) -> io::Result<()> {
    lock_call(file, libc::F_OFD_SETLK, libc::F_WRLCK as _, byte.into(), 1).map(drop)
}

/// Takes a lock that others may have too, until the file is closed.
pub fn share_byte(file: &File, byte: impl Into<u64>) -> io::Result<()> {
    lock_call(file, libc::F_OFD_SETLK, libc::F_RDLCK as _, byte.into(), 1).map(drop)
}

/// Whether anyone holds that byte, or with None, any byte.
pub fn is_locked(file: &File, byte: Option<u32>) -> io::Result<bool> {
    let (start, len) = byte.map_or((0, 0), |byte| (byte.into(), 1));
    is_range_locked(file, start, len)
}

/// A `len` of 0 reaches to the end.
pub fn is_range_locked(file: &File, start: u64, len: u32) -> io::Result<bool> {
    let unlocked: i32 = libc::F_UNLCK as _;
    Ok(lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK as _, start, len)? != unlocked)
}

/// A file that one holder at a time has to itself.
pub struct Exclusive(pub File);

impl Exclusive {
    pub fn wait_for(file: File) -> io::Result<Self> {
        lock_call(&file, libc::F_OFD_SETLKW, libc::F_WRLCK as _, 0, 0)?;
        Ok(Self(file))
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        // Closing is not enough: a child that the host forked meanwhile shares the description.
        let _ = lock_call(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK as _, 0, 0);
    }
}

/// Whether only this kernel writes to the filesystem. One that we do not know counts as shared.
#[cfg(target_os = "linux")]
pub fn is_on_local_filesystem(path: &Path) -> bool {
    const LOCAL: [u32; 9] = [
        0xef53,      // ext2, ext3 and ext4
        0x5846_5342, // XFS
        0x9123_683e, // Btrfs
        0x2fc1_2fc1, // ZFS
        0xf2f5_2010, // F2FS
        0xca45_1a4e, // bcachefs
        0x0102_1994, // tmpfs
        0x8584_58f6, // ramfs
        0x794c_7630, // overlayfs
    ];
    rustix::fs::statfs(path).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
pub fn is_on_local_filesystem(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_flags & libc::MNT_LOCAL as u32 != 0)
}
