//! Removing a directory that a program has had to itself, whatever modes and links it left there.
//!
//! `remove_dir_all` stops at a read-only directory, enters a mount, and recurses as deep as the
//! program chose to nest. This goes one level down, and moves what is deeper up for the next pass.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::path::Arg;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Opens a directory, and no link to one. It changes the mode only if that keeps us out.
pub fn open_directory(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<File> {
    match rustix::fs::openat(&parent, name, DIRECTORY, Mode::empty()) {
        Err(Errno::ACCESS) => open_shut_directory(parent, name),
        opened => Ok(opened?.into()),
    }
}

#[cfg(target_os = "linux")]
fn open_shut_directory(parent: impl AsFd, name: impl Arg) -> io::Result<File> {
    use std::os::fd::AsRawFd;

    let handle = rustix::fs::openat(parent, name, DIRECTORY | OFlags::PATH, Mode::empty())?;
    rustix::fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
    Ok(rustix::fs::openat(&handle, ".", DIRECTORY, Mode::empty())?.into())
}

#[cfg(not(target_os = "linux"))]
fn open_shut_directory(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<File> {
    rustix::fs::chmodat(&parent, name, Mode::RWXU, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(rustix::fs::openat(&parent, name, DIRECTORY, Mode::empty())?.into())
}

/// Like [`open_directory`], and makes it writable.
pub fn enter(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<File> {
    let directory = open_directory(parent, name)?;
    // If this fails and mattered, so does what follows.
    let _ = rustix::fs::fchmod(&directory, Mode::RWXU);
    Ok(directory)
}

/// It is no error if there is nothing of that name.
pub fn remove_directory(parent: impl AsFd, name: &OsStr) -> io::Result<()> {
    if remove_if_empty(&parent, name)? {
        return Ok(());
    }

    let top = enter(&parent, name)?;
    let mut moved = 0_u64;
    loop {
        let found = remove_entries(&top, |name| {
            let inner = enter(&top, name)?;
            remove_entries(&inner, |deeper| move_up(&inner, deeper, &top, &mut moved))?;
            remove_if_empty(&top, name).map(drop)
        })?;
        if remove_if_empty(&parent, name)? {
            return Ok(());
        }
        if found == 0 {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
    }
}

/// Returns whether it is gone. A mount is an error, so nothing that it holds is ever touched.
fn remove_if_empty(parent: impl AsFd, name: impl Arg) -> io::Result<bool> {
    match rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(cause) => Err(cause.into()),
    }
}

fn move_up(from: &File, name: &CStr, top: &File, moved: &mut u64) -> io::Result<()> {
    // Moving a directory needs the right to write it.
    enter(from, name)?;
    loop {
        *moved += 1;
        match rustix::fs::renameat(from, name, top, format!(".moved-{moved}")) {
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => {}
            renamed => return Ok(renamed?),
        }
    }
}

/// Removes the files and the empty directories, and returns how many entries there were.
fn remove_entries(
    directory: &File,
    mut on_full_directory: impl FnMut(&CStr) -> io::Result<()>,
) -> io::Result<usize> {
    let mut count = 0;
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        count += 1;

        let is_directory = entry.file_type() == FileType::Directory
            || match rustix::fs::unlinkat(directory, name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => false,
                // Some filesystems do not list their entries' types.
                Err(Errno::ISDIR) => true,
                Err(cause) => return Err(cause.into()),
            };
        if is_directory && !remove_if_empty(directory, name)? {
            on_full_directory(name)?;
        }
    }
    Ok(count)
}
