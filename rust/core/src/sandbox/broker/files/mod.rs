//! The calls that change files.
//!
//! Landlock gives the tree its project to read, and the broker does the writing. Each call is
//! decoded ([`calls`]), its path is resolved ([`paths`]) and given a zone, and the zone decides.

mod calls;
mod entries;
mod git;
mod metadata;
mod moves;
mod paths;
mod shared;
mod terminals;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::io::{Errno, Result};

use self::calls::{Name, Request, Subject};
use self::paths::{Entry, Found};
use self::shared::{Newcomer, SharedDirectory};
use super::serving::{Answer, Caller};
use crate::sandbox::Setting;
use crate::sandbox::zones::Zone;
use crate::sandbox::zones::lookout::Lookout;
use crate::sandbox::zones::verdicts::{self, Action, Verdict};
use crate::status::DenialKind;
use crate::sys::landlock::{Grant, Rules};
use crate::sys::{processes, seccomp};

/// What a run may do to files.
pub struct Files {
    zones: Lookout,
    /// Those to which a linked worktree may be added.
    repositories: Vec<PathBuf>,
    shared: Vec<SharedDirectory>,
    locks: git::Locks,
    /// The parent of the scratch directories. Only its mode keeps the tree from writing in it.
    sealed: Option<PathBuf>,
}

/// An entry, with all that is needed to judge a change to it.
struct Place {
    entry: Entry,
    zone: Zone,
    newcomer: Option<Newcomer>,
}

/// A file that exists. It has no place if it has no name.
struct Held {
    file: OwnedFd,
    place: Option<Place>,
}

/// The work on one call.
struct Task<'a> {
    files: &'a Files,
    caller: &'a Caller<'a>,
}

impl Files {
    pub fn new(setting: &Setting, rules: &mut Rules) -> std::io::Result<Self> {
        let survey = setting.layout.survey(setting.spec, setting.environment);
        let (mut zones, repositories) = (survey.zones, survey.repositories);
        let temporary = paths::read_link(&paths::by_descriptor(setting.scratch))?;
        zones.set(&temporary, Zone::Granted);
        if let Some(caches) = setting.caches {
            zones.set(&paths::read_link(&paths::by_descriptor(caches))?, Zone::Granted);
        }

        if let Ok(terminals) = paths::open_directory(Path::new(terminals::DIRECTORY)) {
            rules.allow(terminals.as_fd(), true, Grant::BrokerOnly)?;
        }
        let (shared, sealed) = match setting.spec.scratch() {
            true => (Vec::new(), Some(temporary)),
            false => (SharedDirectory::all(setting.layout, &temporary, &mut zones, rules)?, None),
        };
        let zones = Lookout::new(zones, survey.scope);
        Ok(Self { zones, repositories, shared, locks: git::Locks::default(), sealed })
    }

    /// Whether the last tree has left nothing that the next one would take for its own.
    pub fn is_unused(&self) -> bool {
        self.shared.iter().all(SharedDirectory::is_unused)
    }

    /// None for a call that is not about files.
    pub fn answer(&self, caller: &Caller) -> Option<Answer> {
        let request = calls::decode(caller.call).transpose()?;
        let task = Task { files: self, caller };
        Some(match request {
            Ok(request) => task.carry_out(request).unwrap_or_else(|cause| Answer::Done(Err(cause))),
            Err(cause) => task.unreadable(cause),
        })
    }

    /// For a call that makes a socket's file. `make` gets the directory and the name, and runs
    /// under the caller's umask. It is not needed where Landlock lets the caller make the file.
    pub fn create_with(
        &self,
        caller: &Caller,
        path: &[u8],
        make: impl FnOnce(&OwnedFd, &std::ffi::OsStr) -> Result<()>,
    ) -> Result<Answer> {
        let task = Task { files: self, caller };
        let place = task.place(&Name { base: libc::AT_FDCWD, text: path.to_vec() })?;
        if place.zone == Zone::Granted {
            return Ok(Answer::LetThrough);
        }
        if place.entry.found.is_some() {
            return Err(Errno::ADDRINUSE);
        }
        task.permit(Action::MakeSpecial, &place)?;
        task.create(&place, Mode::empty(), |entry, _| make(&entry.directory, &entry.name)).map(done)
    }
}

fn done((): ()) -> Answer {
    Answer::Done(Ok(0))
}

impl Task<'_> {
    fn carry_out(&self, request: Request) -> Result<Answer> {
        match request {
            Request::Open(name, flags, mode) => self.open(&name, flags, mode),
            Request::MakeDirectory(name, mode) => self.make_directory(&name, mode),
            Request::MakeNode(name, mode) => self.make_node(&name, mode),
            Request::MakeLink(name, target) => self.make_link(&name, &target),
            Request::Remove(name, is_directory) => self.remove(&name, is_directory),
            Request::Rename(from, to, flags) => self.rename(&from, &to, flags).map(done),
            Request::Link(from, to) => self.link(&from, &to).map(done),
            Request::Change(subject, change) => self.change(&subject, &change).map(done),
        }
    }

    /// The memory of a process that has made itself undumpable cannot be read. It can still open
    /// what Landlock grants it, such as `/dev/null`.
    fn unreadable(&self, cause: Errno) -> Answer {
        match cause {
            Errno::PERM if seccomp::opens(self.caller.call.number) => Answer::LetThrough,
            _ => Answer::Done(Err(cause)),
        }
    }

    fn find(&self, name: &Name, follows: bool) -> Result<Found> {
        paths::find(self.caller.call.thread, name.base, &name.text, follows)
    }

    /// The entry itself, even if it is a link.
    fn place(&self, name: &Name) -> Result<Place> {
        match self.find(name, false)? {
            Found::Entry(entry) => self.judge(entry),
            Found::Unnamed(_) => Err(Errno::NOENT),
        }
    }

    fn judge(&self, entry: Entry) -> Result<Place> {
        let is_sealed = self.files.sealed.as_ref() == Some(&entry.path);
        let zone = if is_sealed { Zone::Outside } else { self.files.zones.of(&entry.path) };
        match self.files.shared.iter().find(|it| zone == Zone::Shared && it.holds(&entry.path)) {
            Some(directory) => directory.place(entry),
            None => Ok(Place { entry, zone, newcomer: None }),
        }
    }

    fn hold(&self, subject: &Subject) -> Result<Held> {
        let entry = match subject {
            Subject::Descriptor(number) => {
                let (file, entry) = paths::of_descriptor(self.caller.call.thread, *number)?;
                return Ok(Held { file, place: entry.map(|it| self.judge(it)).transpose()? });
            }
            Subject::Path { name, follows } => {
                match self.find(name, *follows || name.wants_directory())? {
                    Found::Entry(entry) => name.check_kind(entry)?,
                    Found::Unnamed(file) => return Ok(Held { file, place: None }),
                }
            }
        };
        let place = self.judge(entry)?;
        Ok(Held { file: place.entry.handle()?, place: Some(place) })
    }

    fn permit(&self, action: Action, place: &Place) -> Result<()> {
        match verdicts::of_action(action, place.zone) {
            Verdict::Allow => Ok(()),
            Verdict::IfOwnLock if self.files.locks.allow(action, &place.entry) => Ok(()),
            Verdict::GitOnly if git::is_git(self.caller.call.thread) => Ok(()),
            _ => Err(self.refuse(&place.entry.path)),
        }
    }

    /// Records a refusal, and returns the caller's error.
    fn refuse(&self, path: &Path) -> Errno {
        // Programs try these in passing and do without, and `writable` would be no remedy.
        let is_routine = path.starts_with("/proc")
            || path.starts_with("/sys")
            || path.starts_with("/var/cache/fontconfig")
            || path.to_string_lossy().starts_with("/tmp/hsperfdata_")
            || path.iter().any(|name| name == "__pycache__");
        if !is_routine {
            self.caller.denials.note(DenialKind::Write, &path.to_string_lossy());
        }
        Errno::ACCESS
    }

    /// Makes an entry under the caller's umask.
    fn create<T>(
        &self,
        place: &Place,
        mode: Mode,
        make: impl FnOnce(&Entry, Mode) -> Result<T>,
    ) -> Result<T> {
        let mask = umask_of(self.caller.call.thread).ok_or(Errno::SRCH)?;
        self.caller.confirm()?;

        // The runner's other thread shares the umask. It gives all its files a private mode, so only
        // the owner's bits could harm it. Those are taken out of this entry's mode instead.
        let usual = rustix::process::umask(mask - Mode::RWXU);
        let made = make(&place.entry, mode - (mask & Mode::RWXU));
        rustix::process::umask(usual);
        made.inspect(|_| place.settle())
    }
}

impl Place {
    /// Whether the caller sees a link where the broker sees this entry.
    fn is_stored(&self) -> bool {
        matches!(self.newcomer, Some(Newcomer::Stored(_)))
    }

    /// To be called once the entry has been made, replaced or removed.
    fn settle(&self) {
        if let Some(newcomer) = &self.newcomer {
            newcomer.settle(&self.entry);
        }
    }
}

impl Name {
    fn last(&self) -> &[u8] {
        self.text.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()).unwrap_or(b".")
    }

    /// Whether it ends in `.` or `..`, by which a directory can be neither removed nor moved.
    fn is_indirect(&self) -> bool {
        matches!(self.last(), b"." | b"..")
    }

    fn wants_directory(&self) -> bool {
        self.text.ends_with(b"/") || self.is_indirect()
    }

    fn check_kind(&self, entry: Entry) -> Result<Entry> {
        let is_other = entry.found.is_some() && !entry.is(rustix::fs::FileType::Directory);
        if is_other && self.wants_directory() { Err(Errno::NOTDIR) } else { Ok(entry) }
    }
}

fn umask_of(thread: i32) -> Option<Mode> {
    let mut buffer = [0; 128];
    let status = processes::read_small(&format!("/proc/{thread}/status"), &mut buffer)?;
    let digits = status.split(|&byte| byte == b'\n').find_map(|it| it.strip_prefix(b"Umask:\t"))?;
    u32::from_str_radix(str::from_utf8(digits).ok()?, 8).ok().map(Mode::from_bits_retain)
}
