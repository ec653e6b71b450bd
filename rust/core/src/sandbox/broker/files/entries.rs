//! Opening, making and removing one entry.
//!
//! Landlock judges each of these calls on every kernel. So where the tree has rights of its own,
//! the call is let through: a path that is swapped meanwhile meets Landlock too.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::calls::Name;
use super::paths::{self, Entry, Found};
use super::{Place, Task, done, terminals};
use crate::sandbox::broker::serving::{Answer, Caller, Wait};
use crate::sandbox::zones::Zone;
use crate::sandbox::zones::verdicts::{self, Action, Verdict};
use crate::sys::processes;

impl Task<'_> {
    pub fn open(&self, name: &Name, flags: OFlags, mode: Mode) -> Result<Answer> {
        if flags.contains(OFlags::PATH) {
            return Ok(Answer::LetThrough);
        }
        let (creates, is_unnamed) =
            (flags.contains(OFlags::CREATE), flags.contains(OFlags::TMPFILE));
        let must_be_new = creates && flags.contains(OFlags::EXCL);
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let follows = !must_be_new && !flags.contains(OFlags::NOFOLLOW);
        let entry = match self.find(name, follows) {
            Ok(_) if creates && name.text.ends_with(b"/") => return Err(Errno::ISDIR),
            Ok(Found::Entry(entry)) => name.check_kind(entry)?,
            Ok(Found::Unnamed(_)) | Err(Errno::NAMETOOLONG) => return Ok(Answer::LetThrough),
            Err(_) if !writes && !creates => return Ok(Answer::LetThrough),
            Err(cause) => return Err(cause),
        };
        // Another process's `fd/1` may be a pipe, which only the kernel can open by that name.
        if entry.path.starts_with("/proc") {
            return Ok(Answer::LetThrough);
        }
        if writes && terminals::is_terminal(&entry) {
            return self.open_terminal(&entry, flags);
        }

        let mut place = self.judge(entry)?;
        if is_unnamed {
            place.zone = self.zone_of_unnamed_file(&place);
        }
        let (exists, is_directory) =
            (place.entry.found.is_some(), place.entry.is(FileType::Directory));
        // The broker can read more than the tree, so it leaves reading to the tree where it can.
        let only_reads = !writes && (exists || !creates) && !place.is_stored();
        match place.zone {
            Zone::Granted | Zone::Device => return Ok(Answer::LetThrough),
            _ if exists && must_be_new => return Err(Errno::EXIST),
            _ if place.entry.is(FileType::Symlink) => {
                let wants_directory = flags.contains(OFlags::DIRECTORY);
                return Err(if wants_directory { Errno::NOTDIR } else { Errno::LOOP });
            }
            _ if only_reads => return Ok(Answer::LetThrough),
            _ if !exists && (!creates || name.is_indirect()) => return Err(Errno::NOENT),
            _ if creates && is_directory => return Err(Errno::ISDIR),
            _ if writes && !is_unnamed && is_directory => return Err(Errno::ISDIR),
            Zone::GitLock => {
                return Ok(opened(self.open_lock(&place, flags, mode)?, flags, false));
            }
            zone if verdicts::of_action(Action::Write, zone) == Verdict::Dictate => {
                return Ok(opened(self.dictate(&place)?, flags, false));
            }
            _ => self.permit(Action::Write, &place)?,
        }

        let is_program = place.entry.found.map_or(mode.bits(), |it| it.st_mode) & 0o111 != 0;
        let attempt = move |entry: &Entry, mode| open_without_blocking(entry, flags, mode);
        let file = if exists && !is_unnamed {
            self.caller.confirm()?;
            attempt(&place.entry, mode)?
        } else {
            self.create(&place, mode, attempt)?
        };

        let answer = move |file| opened(file, flags, is_program);
        Ok(file.map_or_else(
            || {
                let resume = Box::new(move |_: &Caller| match attempt(&place.entry, mode) {
                    Ok(file) => file.map(answer),
                    Err(cause) => Some(Answer::Done(Err(cause))),
                });
                Answer::Later(Wait { writable: None, resume, lingers: false })
            },
            answer,
        ))
    }

    /// `place` is the directory. A file with no name harms nothing until it is linked somewhere.
    fn zone_of_unnamed_file(&self, place: &Place) -> Zone {
        match self.files.zones.of(&place.entry.path.join("unnamed")) {
            Zone::Shared if place.zone == Zone::Own => Zone::Own,
            Zone::Shared if self.files.shared.iter().any(|it| it.is(&place.entry.path)) => {
                Zone::Own
            }
            zone => zone,
        }
    }

    fn open_terminal(&self, entry: &Entry, flags: OFlags) -> Result<Answer> {
        let thread = self.caller.call.thread;
        let Some(terminal) = terminals::own(entry, thread) else {
            // Landlock grants the tree the terminal that it was started with, and no other.
            if !processes::open_files(thread).any(|(_, target)| target == entry.path) {
                self.refuse(&entry.path);
            }
            return Ok(Answer::LetThrough);
        };

        self.caller.confirm()?;
        let kept = flags & (OFlags::RWMODE | OFlags::NONBLOCK | OFlags::APPEND);
        let own = kept | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = rustix::fs::open(paths::by_descriptor(&terminal), own, Mode::empty())?;
        Ok(opened(file, flags, false))
    }

    pub fn make_directory(&self, name: &Name, mode: Mode) -> Result<Answer> {
        self.make(name, Action::MakeDirectory, mode, |entry, mode| {
            rustix::fs::mkdirat(&entry.directory, &entry.name, mode)
        })
    }

    pub fn make_node(&self, name: &Name, mode: u32) -> Result<Answer> {
        let (action, kind) = match FileType::from_raw_mode(mode) {
            kind @ (FileType::Fifo | FileType::Socket) => (Action::MakeSpecial, kind),
            _ if matches!(mode & libc::S_IFMT, 0 | libc::S_IFREG) => {
                (Action::Write, FileType::RegularFile)
            }
            _ => return Err(Errno::PERM),
        };
        self.make(name, action, Mode::from_raw_mode(mode), |entry, mode| {
            rustix::fs::mknodat(&entry.directory, &entry.name, kind, mode, 0)
        })
    }

    pub fn make_link(&self, name: &Name, target: &CStr) -> Result<Answer> {
        self.make(name, Action::MakeSpecial, Mode::empty(), |entry, _| {
            rustix::fs::symlinkat(target, &entry.directory, &entry.name)
        })
    }

    fn make(
        &self,
        name: &Name,
        action: Action,
        mode: Mode,
        make: impl FnOnce(&Entry, Mode) -> Result<()>,
    ) -> Result<Answer> {
        let Some(place) = self.place_unless_granted(name)? else { return Ok(Answer::LetThrough) };
        if place.entry.found.is_some() {
            return Err(Errno::EXIST);
        }
        if name.is_indirect() || name.wants_directory() && action != Action::MakeDirectory {
            return Err(Errno::NOENT);
        }
        self.permit(action, &place)?;
        self.create(&place, mode, make).map(done)
    }

    pub fn remove(&self, name: &Name, is_directory: bool) -> Result<Answer> {
        let Some(place) = self.place_unless_granted(name)? else { return Ok(Answer::LetThrough) };
        let Entry { directory, name: last, found, .. } = &place.entry;
        let has_directory = place.entry.is(FileType::Directory);
        let (action, flags) = match is_directory {
            _ if found.is_none() => return Err(Errno::NOENT),
            _ if !has_directory && (is_directory || name.wants_directory()) => {
                return Err(Errno::NOTDIR);
            }
            true if name.is_indirect() => return Err(Errno::INVAL),
            true => (Action::RemoveDirectory, AtFlags::REMOVEDIR),
            false if has_directory => {
                self.caller.confirm()?;
                return super::shared::discard(&place).map(done);
            }
            false => (Action::RemoveFile, AtFlags::empty()),
        };

        // Programs remove each directory above a file that they have removed, until one fails.
        let is_hopeless = || is_directory && has_entries(&place.entry);
        if verdicts::of_action(action, place.zone) == Verdict::Refuse && is_hopeless() {
            return Err(Errno::NOTEMPTY);
        }
        self.permit(action, &place)?;
        self.caller.confirm()?;
        rustix::fs::unlinkat(directory, last, flags)?;
        self.files.locks.forget(&place);
        place.settle();
        Ok(done(()))
    }

    /// None where the tree can make the call itself.
    fn place_unless_granted(&self, name: &Name) -> Result<Option<Place>> {
        match self.place(name) {
            Err(Errno::NAMETOOLONG) => Ok(None),
            place => Ok(Some(place?).filter(|place| place.zone != Zone::Granted)),
        }
    }
}

fn opened(file: OwnedFd, flags: OFlags, is_program: bool) -> Answer {
    Answer::Opened { file, closes_on_exec: flags.contains(OFlags::CLOEXEC), is_program }
}

/// None means that the caller must wait: for a FIFO's reader, or for another's lease to end.
fn open_without_blocking(entry: &Entry, flags: OFlags, mode: Mode) -> Result<Option<OwnedFd>> {
    if flags.contains(OFlags::NONBLOCK) || flags.contains(OFlags::CREATE | OFlags::EXCL) {
        return entry.open(flags, mode).map(Some);
    }
    match entry.open(flags | OFlags::NONBLOCK, mode) {
        Err(Errno::NXIO) if entry.is(FileType::Fifo) => Ok(None),
        Err(Errno::AGAIN) => Ok(None),
        Err(cause) => Err(cause),
        Ok(file) => rustix::fs::fcntl_setfl(&file, flags).map(|()| Some(file)),
    }
}

fn has_entries(entry: &Entry) -> bool {
    let opened = entry.open(OFlags::DIRECTORY, Mode::empty()).and_then(rustix::fs::Dir::new);
    opened.is_ok_and(|mut entries| entries.nth(2).is_some())
}
