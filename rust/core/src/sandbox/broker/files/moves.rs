//! Renaming and linking, which give a file a name in another zone.
//!
//! The broker makes all of these calls itself, since Landlock 1 would refuse the tree most of them.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, RenameFlags};
use rustix::io::{Errno, Result};

use super::calls::{Name, Subject};
use super::paths::{self, Entry};
use super::{Held, Place, Task};
use crate::ids;
use crate::sandbox::zones::Zone;
use crate::sandbox::zones::verdicts::{self, Action, Move};

impl Task<'_> {
    pub fn rename(&self, old: &Name, new: &Name, flags: RenameFlags) -> Result<()> {
        let (from, to) = (self.place(old)?, self.place(new)?);
        let (source, target) = (&from.entry, &to.entry);
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        if old.is_indirect() || new.is_indirect() {
            return Err(Errno::BUSY);
        } else if source.found.is_none() || exchanges && target.found.is_none() {
            return Err(Errno::NOENT);
        } else if flags.contains(RenameFlags::NOREPLACE) && target.found.is_some() {
            return Err(Errno::EXIST);
        } else if !source.is(FileType::Directory)
            && (old.wants_directory() || new.wants_directory())
        {
            return Err(Errno::NOTDIR);
        }

        let manner = self.permit_move(&from, &to)?;
        if exchanges && (manner, self.permit_move(&to, &from)?) != (Move::Allow, Move::Allow) {
            return Err(Errno::XDEV);
        }
        self.caller.confirm()?;

        match manner {
            Move::Allow => rename(&source.directory, &source.name, target, flags)?,
            Move::Vet => self.replace_vetted(source, &to, flags)?,
            _ => self.move_file(source, &to, flags)?,
        }
        self.files.locks.forget(&from);
        from.settle();
        to.settle();
        Ok(())
    }

    /// Returns `Allow`, `AsFile` or `Vet`.
    fn permit_move(&self, from: &Place, to: &Place) -> Result<Move> {
        self.permit(Action::RemoveFile, from)?;
        match verdicts::of_move(from.zone, to.zone, from.entry.is(FileType::Directory)) {
            Move::Refuse if verdicts::may_be_linked(from.zone) => Err(self.refuse(&to.entry.path)),
            Move::Refuse => Err(self.refuse(&from.entry.path)),
            Move::Copy => Err(Errno::XDEV),
            Move::Inspect => match self.first_protected_in(&from.entry.path) {
                Some(path) => Err(self.refuse(&path)),
                None => Ok(Move::Allow),
            },
            manner => Ok(manner),
        }
    }

    /// A directory that cannot be listed counts as protected.
    fn first_protected_in(&self, top: &Path) -> Option<PathBuf> {
        let mut directories = vec![top.to_owned()];
        while let Some(directory) = directories.pop() {
            let Ok(entries) = directory.read_dir() else { return Some(directory) };
            for entry in entries {
                let Ok(entry) = entry else { return Some(directory) };
                let path = entry.path();
                if !matches!(self.files.zones.of(&path), Zone::Project | Zone::Packages) {
                    return Some(path);
                }
                if entry.file_type().map_or(true, |kind| kind.is_dir()) {
                    directories.push(path);
                }
            }
        }
        None
    }

    /// Moves by way of a hard link, which a directory cannot have.
    fn move_file(&self, source: &Entry, to: &Place, flags: RenameFlags) -> Result<()> {
        let file = source.handle()?;
        self.permit_name_for(&file, to)?;
        if to
            .entry
            .found
            .is_some_and(|found| paths::is_same(&found, &source.found.unwrap_or(found)))
        {
            return Ok(());
        }

        // The owner's git may have taken the lock since it was judged to be free.
        let takes_lock = to.zone == Zone::GitLock && to.entry.found.is_none();
        let flags = if takes_lock { flags | RenameFlags::NOREPLACE } else { flags };
        put_in_place(&to.entry, flags, |temporary| {
            match link(&file, &to.entry.directory, temporary) {
                // The filesystem has no hard links.
                Err(Errno::PERM | Errno::OPNOTSUPP) => Err(Errno::XDEV),
                result => result,
            }
        })?;
        self.files.locks.note(to, &file);
        rustix::fs::unlinkat(&source.directory, &source.name, AtFlags::empty())
    }

    pub fn link(&self, old: &Subject, new: &Name) -> Result<()> {
        let (Held { file, place }, to) = (self.hold(old)?, self.place(new)?);
        if to.entry.found.is_some() {
            return Err(Errno::EXIST);
        } else if new.wants_directory() {
            return Err(Errno::NOENT);
        }

        self.permit_name_for(&file, &to)?;
        let is_writable = match place {
            Some(place) => verdicts::may_be_linked(place.zone),
            None => paths::is_unreachable(&file)?,
        };
        // Programs then copy the file, which they may do.
        if !is_writable {
            return Err(Errno::XDEV);
        }
        self.caller.confirm()?;
        link(&file, &to.entry.directory, &to.entry.name).inspect(|()| to.settle())
    }

    fn permit_name_for(&self, file: &OwnedFd, place: &Place) -> Result<()> {
        let is_regular = paths::kind(&rustix::fs::fstat(file)?) == FileType::RegularFile;
        self.permit(if is_regular { Action::Write } else { Action::MakeSpecial }, place)
    }
}

fn link(file: &OwnedFd, directory: &OwnedFd, name: &OsStr) -> Result<()> {
    rustix::fs::linkat(CWD, paths::by_descriptor(file), directory, name, AtFlags::SYMLINK_FOLLOW)
}

fn rename(directory: &OwnedFd, name: &OsStr, to: &Entry, flags: RenameFlags) -> Result<()> {
    rustix::fs::renameat_with(directory, name, &to.directory, &to.name, flags)
}

/// Has `make` create a file under a new name beside `target`, and then renames that to `target`.
pub fn put_in_place(
    target: &Entry,
    flags: RenameFlags,
    make: impl FnOnce(&OsStr) -> Result<()>,
) -> Result<()> {
    let temporary = format!(".runward-{}", ids::random_hex().map_err(|_| Errno::IO)?);
    let temporary = OsStr::new(&temporary);
    let result = make(temporary).and_then(|()| rename(&target.directory, temporary, target, flags));
    result.inspect_err(|_| _ = rustix::fs::unlinkat(&target.directory, temporary, AtFlags::empty()))
}
