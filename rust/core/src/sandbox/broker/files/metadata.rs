//! Changing a file's mode, owner, times, attributes or length.
//!
//! Landlock judges none of these on every kernel, so none is ever let through.

use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::calls::{Change, Subject};
use super::{Held, Task, paths, terminals};
use crate::sandbox::zones::Zone;
use crate::sandbox::zones::verdicts::Action;
use crate::sys::limits;

impl Task<'_> {
    pub fn change(&self, subject: &Subject, change: &Change) -> Result<()> {
        let Held { file, place } = self.hold(subject)?;
        let thread = self.caller.call.thread;
        match (&place, change) {
            // `touch /dev/null` is common, and nobody depends on its effect.
            (Some(place), Change::Times(_)) if place.zone == Zone::Device => return Ok(()),
            (Some(place), _) if terminals::own(&place.entry, thread).is_some() => {}
            (Some(place), Change::Length(_)) => self.permit(Action::Write, place)?,
            (Some(place), _) => self.permit(Action::ChangeMetadata, place)?,
            (None, Change::Length(_)) => return Err(Errno::ACCESS),
            (None, _) if paths::is_unreachable(&file)? => {}
            (None, _) => return Err(Errno::ACCESS),
        }

        if place.as_ref().is_some_and(|it| matches!(it.zone, Zone::Way | Zone::Top)) {
            keep_searchable(&file, change)?;
        }

        let is_too_long =
            |len: i64| limits::max_file_bytes(thread).is_some_and(|it| len as u64 > it);
        if matches!(change, Change::Length(len) if *len >= 0 && is_too_long(*len)) {
            return Err(Errno::FBIG);
        }
        self.caller.confirm()?;

        let path = paths::by_descriptor(&file);
        match change {
            Change::Mode(mode) => rustix::fs::chmod(path, *mode),
            Change::Owner(user, group) => rustix::fs::chown(path, *user, *group),
            Change::Times(times) => rustix::fs::utimensat(CWD, path, times, AtFlags::empty()),
            Change::SetAttribute(name, value, flags) => {
                rustix::fs::setxattr(path, name, value, *flags)
            }
            Change::RemoveAttribute(name) => rustix::fs::removexattr(path, name),
            Change::Length(len) => match paths::kind(&rustix::fs::fstat(&file)?) {
                FileType::RegularFile if *len >= 0 => {
                    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                    rustix::fs::ftruncate(
                        rustix::fs::open(path, flags, Mode::empty())?,
                        *len as u64,
                    )
                }
                FileType::Directory => Err(Errno::ISDIR),
                _ => Err(Errno::INVAL),
            },
        }
    }
}

/// Git's settings may lie beneath this directory. If its owner could not search it, the next run's
/// survey would not learn what they protect.
fn keep_searchable(file: &OwnedFd, change: &Change) -> Result<()> {
    match change {
        _ if paths::kind(&rustix::fs::fstat(file)?) != FileType::Directory => Ok(()),
        Change::Mode(mode) if !mode.contains(Mode::RUSR | Mode::XUSR) => Err(Errno::PERM),
        // An access list sets the mode too. With this error, programs use `chmod` instead.
        Change::SetAttribute(name, ..) if **name == *c"system.posix_acl_access" => {
            Err(Errno::OPNOTSUPP)
        }
        _ => Ok(()),
    }
}
