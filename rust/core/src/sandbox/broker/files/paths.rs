//! From a path as a caller wrote it to an entry in a directory that the broker holds.
//!
//! The links are followed first, to get a real path. The directory is then opened by that path,
//! with no link allowed. So the path that is judged is the path that is used, whatever is swapped
//! meanwhile and whatever `/proc` has said.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A name in a directory. It need not exist.
pub struct Entry {
    pub path: PathBuf,
    pub directory: OwnedFd,
    pub name: OsString,
    /// What had this name a moment ago.
    pub found: Option<Stat>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every one is an entry, and none is stored")]
pub enum Found {
    Entry(Entry),
    /// A file that the caller has open and that has no path, such as a pipe or a deleted file.
    Unnamed(OwnedFd),
}

pub fn kind(found: &Stat) -> FileType {
    FileType::from_raw_mode(found.st_mode)
}

pub fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

/// A path that leads to this very file, even if the file is a link.
pub fn by_descriptor(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub fn open_directory(path: &Path) -> Result<OwnedFd> {
    let flags = HANDLE | OFlags::DIRECTORY;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub fn read_link(path: &Path) -> Result<PathBuf> {
    Ok(OsString::from_vec(rustix::fs::readlink(path, Vec::new())?.into_bytes()).into())
}

impl Entry {
    /// `path` has no `..`. It fails with `ELOOP` if a directory on the way is a link.
    pub fn at(path: PathBuf) -> Result<Self> {
        let directory = open_directory(path.parent().unwrap_or(&path))?;
        let name = path.file_name().unwrap_or(OsStr::new(".")).to_owned();
        let found = match rustix::fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        Ok(Self { path, directory, name, found })
    }

    pub fn is(&self, wanted: FileType) -> bool {
        self.found.as_ref().is_some_and(|found| kind(found) == wanted)
    }

    /// It never follows a link, and never gives the runner a terminal.
    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
        rustix::fs::openat(&self.directory, &self.name, flags, mode)
    }

    pub fn handle(&self) -> Result<OwnedFd> {
        self.open(OFlags::PATH, Mode::empty())
    }
}

fn link_of(thread: i32, descriptor: i32) -> PathBuf {
    match descriptor {
        libc::AT_FDCWD => format!("/proc/{thread}/cwd").into(),
        _ => format!("/proc/{thread}/fd/{descriptor}").into(),
    }
}

fn as_bad_descriptor(cause: Errno) -> Errno {
    if cause == Errno::NOENT { Errno::BADF } else { cause }
}

/// One of a thread's descriptors, with the entry through which it was opened if that remains.
pub fn of_descriptor(thread: i32, descriptor: i32) -> Result<(OwnedFd, Option<Entry>)> {
    let link = link_of(thread, descriptor);
    let file = rustix::fs::open(&link, HANDLE, Mode::empty()).map_err(as_bad_descriptor)?;
    let entry = entry_of(&file)?;
    Ok((file, entry))
}

fn entry_of(file: &OwnedFd) -> Result<Option<Entry>> {
    let (found, mut tried) = (rustix::fs::fstat(file)?, PathBuf::new());
    // The second turn is for a file that was moved during the first.
    for _ in 0..2 {
        let path = read_link(&by_descriptor(file))?;
        if path == tried || path.is_relative() {
            break;
        }
        tried.clone_from(&path);
        let is_it = |entry: &Entry| entry.found.as_ref().is_some_and(|it| is_same(it, &found));
        if let Some(entry) = Entry::at(path).ok().filter(is_it) {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}

/// Resolves `text` as the thread would from its descriptor `base`. `follows` is about the last name.
pub fn find(thread: i32, base: i32, text: &[u8], follows: bool) -> Result<Found> {
    let given = Path::new(OsStr::from_bytes(text));
    let start = match text.first() {
        None => return Err(Errno::NOENT),
        Some(b'/') => PathBuf::new(),
        Some(_) => read_link(&link_of(thread, base)).map_err(as_bad_descriptor)?,
    };
    if given.is_relative() && start.is_relative() {
        return Err(Errno::NOTDIR);
    }

    // Most paths have no link, and the kernel can tell that in one call.
    let whole: PathBuf = start.join(given).components().collect();
    if !whole.components().any(|it| it == Component::ParentDir) {
        match Entry::at(whole.clone()) {
            Ok(entry) if follows && entry.is(FileType::Symlink) => {}
            Err(Errno::LOOP) => {}
            result => return result.map(Found::Entry),
        }
    }
    walk(thread, &whole, follows)
}

fn walk(thread: i32, path: &Path, follows: bool) -> Result<Found> {
    let own = PathBuf::from(format!("/proc/{thread}"));
    let reversed = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let (mut real, mut ahead, mut links) = (PathBuf::new(), reversed(path), 0);

    while let Some(name) = ahead.pop() {
        if name == "." || name == ".." {
            // `file/..` is an error, and not the file's directory.
            open_directory(&real)?;
            if name == ".." {
                real.pop();
            }
            continue;
        }
        real.push(name);
        if real == Path::new("/proc/self") || real == Path::new("/proc/thread-self") {
            real.clone_from(&own);
        }
        if ahead.is_empty() && !follows {
            break;
        }

        let target = match read_link(&real) {
            Ok(target) => target,
            Err(Errno::INVAL) => continue,
            Err(Errno::NOENT) if ahead.is_empty() => break,
            Err(cause) => return Err(cause),
        };
        // Such a link leads to an open file, and its text need not be a path.
        if ahead.is_empty() && real.starts_with(&own) {
            let file = rustix::fs::open(&real, HANDLE, Mode::empty())?;
            return Ok(entry_of(&file)?.map_or(Found::Unnamed(file), Found::Entry));
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(Errno::LOOP);
        }
        real.pop();
        ahead.extend(reversed(&target));
    }
    Entry::at(real).map(Found::Entry)
}

/// Whether no path at all leads to a file. One that has lost the name by which it was opened may
/// still have another.
pub fn is_unreachable(file: &OwnedFd) -> Result<bool> {
    let found = rustix::fs::fstat(file)?;
    let is_channel = matches!(kind(&found), FileType::Fifo | FileType::Socket);
    Ok(found.st_nlink == 0 || is_channel && read_link(&by_descriptor(file))?.is_relative())
}
