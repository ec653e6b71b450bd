//! The kernel's reports about the entries of single directories. Only Linux's are used.

use std::ffi::OsString;

pub const IS_AVAILABLE: bool = cfg!(target_os = "linux");

/// The kernel's number for a watched directory.
pub type WatchId = i32;

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Happened {
    Created,
    /// It was already in a new directory when that was listed.
    Found,
    Written,
    /// By someone who had it open for writing, and may have written nothing.
    Closed,
    /// Its times, mode or owner were set.
    Touched,
    MovedIn,
    /// It was deleted or moved away.
    Removed,
}

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Report {
    Entry {
        within: WatchId,
        name: OsString,
        is_directory: bool,
        happened: Happened,
    },
    /// The directory is gone, and so is its watch.
    Dropped(WatchId),
    /// The kernel's queue was full, and reports have been lost.
    Overflow,
}

#[cfg(target_os = "linux")]
pub use self::linux::{add, open, read, remove};
#[cfg(not(target_os = "linux"))]
pub use self::other::{add, open, read, remove};

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::OsStr;
    use std::io;
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    use super::{Happened, Report, WatchId};

    /// A writer that never pauses must not keep the runner from its other work.
    const MAX_REPORTS_AT_ONCE: usize = 20_000;
    const MEANINGS: [(ReadFlags, Happened); 7] = [
        (ReadFlags::CREATE, Happened::Created),
        (ReadFlags::MODIFY, Happened::Written),
        (ReadFlags::CLOSE_WRITE, Happened::Closed),
        (ReadFlags::ATTRIB, Happened::Touched),
        (ReadFlags::MOVED_TO, Happened::MovedIn),
        (ReadFlags::MOVED_FROM, Happened::Removed),
        (ReadFlags::DELETE, Happened::Removed),
    ];

    pub fn open() -> io::Result<OwnedFd> {
        Ok(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)
    }

    /// A directory that is watched already keeps its number.
    pub fn add(queue: &OwnedFd, directory: &Path) -> io::Result<WatchId> {
        let events = MEANINGS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits()));
        let manner = WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW | WatchFlags::EXCL_UNLINK;
        Ok(inotify::add_watch(queue, directory, events.collect::<WatchFlags>() | manner)?)
    }

    pub fn remove(queue: &OwnedFd, id: WatchId) {
        // It fails only if the kernel has dropped the watch already.
        let _ = inotify::remove_watch(queue, id);
    }

    pub fn read(queue: &OwnedFd) -> Vec<Report> {
        let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        let mut reports = Vec::new();
        while reports.len() < MAX_REPORTS_AT_ONCE || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            reports.extend(report_of(&event));
        }
        reports
    }

    fn report_of(event: &inotify::Event) -> Option<Report> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Some(Report::Overflow);
        }
        if flags.contains(ReadFlags::IGNORED) {
            return Some(Report::Dropped(event.wd()));
        }
        // Setting a length can report a write and new times at once. The later meaning counts.
        let (_, happened) = MEANINGS.into_iter().rfind(|(flag, _)| flags.contains(*flag))?;
        Some(Report::Entry {
            within: event.wd(),
            name: OsStr::from_bytes(event.file_name()?.to_bytes()).to_owned(),
            is_directory: flags.contains(ReadFlags::ISDIR),
            happened,
        })
    }
}

/// A request to watch is refused before it gets this far.
#[cfg(not(target_os = "linux"))]
mod other {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::path::Path;

    use super::{Report, WatchId};

    pub fn open() -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn add(_: &OwnedFd, _: &Path) -> io::Result<WatchId> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn remove(_: &OwnedFd, _: WatchId) {}

    pub fn read(_: &OwnedFd) -> Vec<Report> {
        Vec::new()
    }
}
