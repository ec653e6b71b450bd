//! The files of git's that a run may change only in some ways: its settings, and the two files that
//! tie a linked worktree to its repository.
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
use std::sync::Mutex;
use std::time::SystemTime;

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::moves::put_in_place;
use super::paths::{Entry, by_descriptor};
use super::{Place, Task};
use crate::sandbox::links::Resolved;
use crate::sandbox::zones::Zone;
use crate::sandbox::zones::verdicts::Action;
use crate::sandbox::{git_config, repository};
use crate::status::now_us;
use crate::sys::processes;

const MAX_LOCKS: usize = 32;
/// Git holds a lock for milliseconds, so one of this age was left by a git that was killed.
const STALE_AFTER_S: i64 = 60;
const POINTER_MODE: Mode = Mode::from_bits_retain(0o666);

/// By the name that the thread gives itself.
pub fn is_git(thread: i32) -> bool {
    let mut buffer = [0; 32];
    let name = processes::read_small(&format!("/proc/{thread}/comm"), &mut buffer);
    name.is_some_and(|name| name.starts_with(b"git") || name == b"jj\n")
}

/// The locks on git's settings that this run has made lately.
///
/// The owner's git renames its lock to `config` unread. A run that could write that lock, or put its
/// own in its place, would choose the settings.
#[derive(Default)]
pub struct Locks(Mutex<VecDeque<Birth>>);

/// The device and the inode, with the time that tells apart two uses of one inode.
type Birth = (u64, u64, Option<SystemTime>);

fn birth(found: &Metadata) -> Birth {
    (found.dev(), found.ino(), found.created().ok())
}

impl Locks {
    fn note(&self, file: &OwnedFd) {
        if let (Ok(found), Ok(mut all)) = (by_descriptor(file).metadata(), self.0.lock()) {
            all.push_front(birth(&found));
            all.truncate(MAX_LOCKS);
        }
    }

    pub fn allow(&self, action: Action, entry: &Entry) -> bool {
        if action == Action::Write {
            return entry.found.is_none();
        }
        let Ok(found) = entry.path.symlink_metadata() else { return false };
        let is_stale = now_us() as i64 / 1_000_000 - found.ctime() > STALE_AFTER_S;
        is_stale || self.0.lock().is_ok_and(|all| all.contains(&birth(&found)))
    }
}

impl Task<'_> {
    /// Fails if the lock has appeared since it was judged, whatever the caller's flags.
    pub fn take_lock(&self, place: &Place, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        self.permit(Action::Write, place)?;
        let file = self.create(place, |entry| entry.open(flags | OFlags::EXCL, mode))?;
        self.files.locks.note(&file);
        Ok(file)
    }

    /// Git writes `config.lock` and then renames it. What is put in place is the copy that was read.
    pub fn replace_config(&self, source: &Entry, target: &Entry, flags: RenameFlags) -> Result<()> {
        let old = if target.found.is_some() { read(target) } else { Ok(Vec::new()) };
        let is_owners = |path: &Path| self.is_owners_repository(path);
        let new = match (old, read(source)) {
            (Ok(old), Ok(new)) if git_config::is_harmless_change(&old, &new, is_owners) => new,
            _ => return Err(self.refuse(&target.path)),
        };

        let mode = target.found.map_or(0o644, |found| found.st_mode);
        put_in_place(target, flags, |temporary| {
            let file = write_new(&target.directory, temporary, &new, Mode::RUSR | Mode::WUSR)?;
            rustix::fs::fchmod(file, Mode::from_raw_mode(mode))
        })?;
        rustix::fs::unlinkat(&source.directory, &source.name, AtFlags::empty())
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

        self.create(place, |entry| write_new(&entry.directory, &entry.name, &text, POINTER_MODE))?;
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

fn read(entry: &Entry) -> std::io::Result<Vec<u8>> {
    git_config::contents(entry.open(OFlags::NONBLOCK, Mode::empty())?.into())
}

fn write_new(directory: &OwnedFd, name: &OsStr, text: &[u8], mode: Mode) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(directory, name, flags, mode)?);
    file.write_all(text).map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
    Ok(file)
}
