//! Noticing that a run's files have changed, for the fields `watch` and `watch_ignore`.
//!
//! [`globs`] and [`git`] say which files count. [`directories`] has the [`kernel`] watch the
//! directories that could hold such files. [`burst`] gathers the events of one save or checkout into
//! one change, and [`own_writes`] leaves out what the program does to its own files.
//!
//! There is no thread here, because a runner forks. `docs/design/watching-files.md` explains the
//! choices.

mod burst;
mod directories;
mod git;
mod globs;
mod kernel;
mod own_writes;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use self::burst::Burst;
use self::directories::Directories;
use self::git::Git;
use self::globs::Globs;
pub use self::globs::check as check_globs;
pub use self::kernel::IS_AVAILABLE;
use self::own_writes::OwnWrites;
use crate::spec::RunSpec;

/// The most warnings that one attempt gets. Its record has room for only a few.
const MAX_WARNINGS: usize = 2;
const LOOK_AT_GIT_AGAIN: Duration = Duration::from_millis(50);

/// Where a run is, and what it must not watch.
pub(crate) struct Surroundings<'a> {
    pub cwd: &'a Path,
    /// The caller's, which says where git's settings are.
    pub environment: &'a [u8],
    /// runward writes there at every restart.
    pub state_directory: &'a Path,
}

pub(crate) struct FileWatch {
    cwd: PathBuf,
    directories: Directories,
    burst: Burst,
    own_writes: OwnWrites,
    /// All that the present attempt has been warned of, and how many of those have been taken.
    warnings: Vec<String>,
    warnings_taken: usize,
}

impl FileWatch {
    /// Makes `slot` ready for an attempt that is about to start. The error is for the user.
    pub fn prepare(
        slot: &mut Option<Box<Self>>,
        spec: &RunSpec,
        place: &Surroundings,
    ) -> Result<(), String> {
        let is_first = slot.is_none();
        let mut watch = match slot.take() {
            Some(watch) if watch.cwd == place.cwd && watch.directories.is_current() => watch,
            Some(outdated) => {
                // The old watches must be given back first, or the two sets could pass the limit.
                let Self { directories, own_writes, .. } = *outdated;
                drop(directories);
                Box::new(Self::open(spec, place, own_writes)?)
            }
            None => Box::new(Self::open(spec, place, OwnWrites::default())?),
        };

        // The attempt will see whatever has changed so far.
        watch.read();
        watch.burst.forget_changes();
        watch.own_writes.attempt_began(Instant::now());
        (watch.warnings, watch.warnings_taken) = (Vec::new(), 0);
        if is_first && let Some(glob) = watch.directories.globs.first_unmatched() {
            watch.warn(format!("watch: {glob:?} matches no file yet, except any that is ignored."));
        }
        *slot = Some(watch);
        Ok(())
    }

    fn open(spec: &RunSpec, place: &Surroundings, own_writes: OwnWrites) -> Result<Self, String> {
        let cwd = place.cwd.canonicalize();
        let cwd = cwd.map_err(|cause| format!("cannot watch {}: {cause}", place.cwd.display()))?;
        let globs = Globs::of(spec, &cwd, place.state_directory)?;
        Ok(Self {
            directories: Directories::watch(globs, Git::new(place.environment, &cwd))?,
            cwd: place.cwd.to_owned(),
            burst: Burst::default(),
            own_writes,
            warnings: Vec::new(),
            warnings_taken: 0,
        })
    }

    /// Call it once the tree is empty. What changes after that is certainly not the program's work.
    pub fn attempt_ended(&mut self) {
        self.read();
        self.own_writes.attempt_ended(Instant::now());
        self.hold_for_trial();
    }

    /// No attempt starts during a burst, so an empty one delays the next.
    fn hold_for_trial(&mut self) {
        let now = Instant::now();
        if let Some(until) = self.own_writes.trial_start().filter(|&until| until > now) {
            self.burst.hold(now, until);
        }
    }

    /// Takes in what the kernel has reported.
    pub fn read(&mut self) {
        let Self { directories, burst, .. } = self;
        directories.read(&mut |path, happened| burst.note(path, happened, Instant::now()));
        if let Some(trouble) = self.directories.trouble.take() {
            self.warn(format!("Some changes will be missed. {trouble}"));
        }
    }

    /// When the burst that is under way will count as over.
    pub fn due(&self) -> Option<Instant> {
        self.burst.due()
    }

    /// What has changed, as in "app.py and 2 other files", once a burst is over.
    ///
    /// `written` gives the bytes that the tree has written apart from its output, if that is known.
    pub fn take_change(&mut self, written: impl Fn() -> Option<u64>) -> Option<String> {
        let now = Instant::now();
        self.due().filter(|&due| due <= now)?;
        if self.directories.git.is_at_work() && self.burst.put_off(now + LOOK_AT_GIT_AGAIN) {
            return None;
        }

        let mut changes = self.burst.take();
        // A new `.gitignore` may have come after the files that it covers.
        changes.retain(|change| change.len.is_none() || self.directories.covers(&change.path));
        let own = self.own_writes.take_out(&mut changes, written);
        self.hold_for_trial();
        for path in own {
            self.warn(format!(
                "watch: {} or a file like it changes in every attempt, so the program seems to \
                 write it, and that restarts nothing. Put it in watch_ignore.",
                self.directories.globs.shown(&path),
            ));
        }

        let first = changes.iter().min_by_key(|change| (change.len.is_none(), change.at))?;
        let name = self.directories.globs.shown(&first.path);
        Some(match changes.len() - 1 {
            0 => name,
            1 => format!("{name} and 1 other file"),
            others => format!("{name} and {others} other files"),
        })
    }

    fn warn(&mut self, text: String) {
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&text) {
            self.warnings.push(text);
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        let from = std::mem::replace(&mut self.warnings_taken, self.warnings.len());
        self.warnings[from..].to_vec()
    }
}

impl AsFd for FileWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directories.as_fd()
    }
}
