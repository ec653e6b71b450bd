//! The files of git's that a run may change only in some ways: its settings, its index, its list of
//! conflicts, and the two files that tie a linked worktree to its repository.
//!
//! The tree never gets one of these to write, since it could keep the descriptor and write later.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::moves::put_in_place;
use super::paths::{Entry, by_descriptor};
use super::{Place, Task};
use crate::sandbox::links::Resolved;
use crate::sandbox::zones::verdicts::Action;
use crate::sandbox::zones::{Zone, git_index};
use crate::sandbox::{git_config, repository};
use crate::status::now_us;
use crate::sys::processes;

const MAX_LOCKS: usize = 256;
/// Enough for millions of files.
const MAX_INDEX_BYTES: u64 = 512 << 20;
/// Git holds a lock for milliseconds, so one of this age was left by a git that was killed.
const STALE_AFTER_S: i64 = 60;
const POINTER_MODE: Mode = Mode::from_bits_retain(0o666);

/// By the name that the thread gives itself.
pub fn is_git(thread: i32) -> bool {
    let mut buffer = [0; 32];
    let name = processes::read_small(&format!("/proc/{thread}/comm"), &mut buffer);
    name.is_some_and(|name| name.starts_with(b"git") || name == b"jj\n")
}

/// Those of git's locks that this run holds.
///
/// The owner's git renames its lock to `config` or `index` unread. A run that could write that lock,
/// or put its own in its place, would choose what the file holds.
#[derive(Default)]
pub struct Locks(Mutex<VecDeque<(PathBuf, Birth)>>);

/// The device and the inode, with the time that tells apart two uses of one inode.
type Birth = (u64, u64, Option<SystemTime>);

fn birth(found: &Metadata) -> Birth {
    (found.dev(), found.ino(), found.created().ok())
}

impl Locks {
    fn all(&self) -> MutexGuard<'_, VecDeque<(PathBuf, Birth)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `file` has just been given the name of `place`, which need not be a lock.
    pub(super) fn note(&self, place: &Place, file: &OwnedFd) {
        if place.zone == Zone::GitLock
            && let Ok(found) = by_descriptor(file).metadata()
        {
            self.forget(place);
            let mut all = self.all();
            all.push_front((place.entry.path.clone(), birth(&found)));
            all.truncate(MAX_LOCKS);
        }
    }

    /// The owner's next lock may get the same inode, within the same tick of the clock.
    pub(super) fn forget(&self, place: &Place) {
        if place.zone == Zone::GitLock {
            self.all().retain(|(path, _)| *path != place.entry.path);
        }
    }

    pub fn allow(&self, action: Action, entry: &Entry) -> bool {
        if entry.found.is_none() {
            return action == Action::Write;
        }
        let Ok(found) = entry.path.symlink_metadata() else { return false };
        let is_stale = now_us() as i64 / 1_000_000 - found.ctime() > STALE_AFTER_S;
        is_stale && action == Action::RemoveFile
            || self.all().contains(&(entry.path.clone(), birth(&found)))
    }
}

impl Task<'_> {
    /// Fails if the lock has appeared since it was judged, whatever the caller's flags.
    pub fn open_lock(&self, place: &Place, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        self.permit(Action::Write, place)?;
        if place.entry.found.is_some() {
            self.caller.confirm()?;
            return place.entry.open(flags - OFlags::CREATE, mode);
        }
        let file =
            self.create(place, mode, |entry, mode| entry.open(flags | OFlags::EXCL, mode))?;
        self.files.locks.note(place, &file);
        Ok(file)
    }

    /// Git writes a lock and then renames it. What is put in place is the copy that was read.
    pub fn replace_vetted(&self, source: &Entry, to: &Place, flags: RenameFlags) -> Result<()> {
        let (original, target) = (open_to_read(source)?, &to.entry);
        let found = original.metadata().map_err(as_errno)?;
        let text = match to.zone {
            Zone::GitConfig => self.harmless_config(&original, target),
            Zone::GitIndex => harmless_index(&original, &target.path),
            // A path in the list could become a link later, so no list is harmless. Git would give
            // up at an error, so it gets none, but the status tells of what was dropped.
            _ => {
                if found.len() > 0 {
                    self.refuse(&target.path);
                }
                Some(Vec::new())
            }
        };
        let text = text.ok_or_else(|| self.refuse(&target.path))?;

        let mode = target.found.map_or(found.mode() & 0o664, |found| found.st_mode);
        put_in_place(target, flags, |temporary| {
            let file = write_new(&target.directory, temporary, &text, Mode::RUSR | Mode::WUSR)?;
            // Git looks into each file that is no older than the index. A later time would hide edits.
            found.modified().and_then(|time| file.set_modified(time)).map_err(as_errno)?;
            rustix::fs::fchmod(file, Mode::from_raw_mode(mode))
        })?;
        rustix::fs::unlinkat(&source.directory, &source.name, AtFlags::empty())
    }

    fn harmless_config(&self, new: &File, target: &Entry) -> Option<Vec<u8>> {
        let read = |file: &File| git_config::contents(file, git_config::MAX_BYTES).ok();
        let old = match target.found {
            Some(_) => read(&open_to_read(target).ok()?)?,
            None => Vec::new(),
        };
        let is_owners = |path: &Path| self.is_owners_repository(path);
        read(new).filter(|new| git_config::is_harmless_change(&old, new, is_owners))
    }

    /// Whether a path leads to a repository that the run can neither change nor replace. If it led
    /// to none, git would try the path with `.git` added.
    fn is_owners_repository(&self, path: &Path) -> bool {
        let Resolved { real, links, .. } = Resolved::new(path);
        let is_out_of_reach = |path: &PathBuf| {
            let place = Entry::at(path.clone()).and_then(|entry| self.judge(entry));
            // `/proc` shows each reader other links, and runward's state holds what runs have made.
            !path.starts_with("/proc")
                && !self.files.zones.is_hidden(path)
                && place.is_ok_and(|place| place.zone == Zone::Outside)
        };
        path.iter().all(|name| name != "..")
            && (real.join("HEAD").is_file() || real.join(".git").exists())
            && links.iter().chain([&real]).all(is_out_of_reach)
    }

    /// Writes what `git worktree add` is about to write, and returns a sink for git's own words.
    pub fn dictate(&self, place: &Place) -> Result<OwnedFd> {
        let text = match place.zone {
            _ if place.entry.found.is_some() => None,
            Zone::GitCommon => Some(b"../..\n".to_vec()),
            _ => self
                .git_directory_for(&place.entry.path)
                .map(|it| [b"gitdir: ", it.as_os_str().as_bytes(), b"\n"].concat()),
        };
        let text = text.ok_or_else(|| self.refuse(&place.entry.path))?;

        let write = |entry: &Entry, mode| write_new(&entry.directory, &entry.name, &text, mode);
        self.create(place, POINTER_MODE, write)?;
        rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
    }

    /// The entry in a repository's `worktrees` that expects this `.git`, in a new directory.
    fn git_directory_for(&self, marker: &Path) -> Option<PathBuf> {
        let top = marker.parent().filter(|_| marker.ends_with(".git"))?;
        if self.files.zones.of(top) != Zone::Project || top.read_dir().ok()?.next().is_some() {
            return None;
        }

        let lists = self.files.repositories.iter().flat_map(|it| it.join("worktrees").read_dir());
        let mut directories = lists.flatten().flatten().map(|entry| entry.path());
        directories.find(|directory| {
            // Git drops blanks from the end of the line, and would then read another directory.
            !directory.as_os_str().as_bytes().last().is_some_and(u8::is_ascii_whitespace)
                && repository::follow(&directory.join("gitdir"), b"").is_some_and(|it| it == marker)
        })
    }
}

fn harmless_index(new: &File, target: &Path) -> Option<Vec<u8>> {
    let own = target.parent()?;
    let common = repository::follow(&own.join("commondir"), b"").unwrap_or_else(|| own.to_owned());
    let settings = git_config::read(&common.join("config"));
    let format = settings.iter().rfind(|entry| entry.name == b"extensions.objectformat");
    let hash_bytes = if format.is_some_and(|it| it.text() == b"sha256") { 32 } else { 20 };

    let text = git_config::contents(new, MAX_INDEX_BYTES).ok()?;
    git_index::stays_inside(&text, hash_bytes).then_some(text)
}

fn open_to_read(entry: &Entry) -> Result<File> {
    entry.open(OFlags::NONBLOCK, Mode::empty()).map(File::from)
}

fn as_errno(cause: std::io::Error) -> Errno {
    Errno::from_io_error(&cause).unwrap_or(Errno::IO)
}

fn write_new(directory: &OwnedFd, name: &OsStr, text: &[u8], mode: Mode) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(directory, name, flags, mode)?);
    file.write_all(text).map_err(as_errno)?;
    Ok(file)
}
