//! Gathering the many reports of one save or checkout into one set of changed files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::kernel::Happened;

/// A burst is over after this much silence.
const QUIET: Duration = Duration::from_millis(30);
/// One of more than `FEW_FILES` is a tool's work, and a tool pauses for longer.
const QUIET_AFTER_MANY: Duration = Duration::from_millis(300);
const FEW_FILES: usize = 10;
/// The files of a burst that keep changing, or stay open, can prolong it by this much.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_LENGTH: Duration = Duration::from_secs(10);

pub struct Change {
    pub path: PathBuf,
    /// When it was first reported in this burst.
    pub at: Instant,
    /// None if it is gone.
    pub len: Option<u64>,
}

#[derive(Default)]
pub struct Burst {
    changed: HashMap<PathBuf, Changed>,
    /// Files that someone has begun to write. Each is a change only once it is closed, so a log or
    /// a database that the program holds open is none. They outlast a burst.
    open: HashMap<PathBuf, Open>,
    times: Option<Times>,
}

struct Changed {
    at: Instant,
    /// It did not exist before. If it is gone again at the end, nothing has changed.
    is_new: bool,
}

#[derive(Clone, Copy, Default)]
struct Open {
    is_new: bool,
    is_written: bool,
}

struct Times {
    began: Instant,
    last_file: Instant,
    last_report: Instant,
    not_before: Instant,
}

impl Burst {
    pub fn note(&mut self, path: &Path, happened: Happened, now: Instant) {
        let is_new = match happened {
            Happened::Written => {
                self.open.entry(path.to_owned()).or_default().is_written = true;
                return;
            }
            Happened::Created => {
                self.open.entry(path.to_owned()).or_default().is_new = true;
                true
            }
            Happened::Closed => match self.open.remove(path) {
                Some(open) => open.is_new,
                None => return,
            },
            Happened::Touched if self.open.contains_key(path) => return,
            Happened::Touched => false,
            Happened::Found => true,
            Happened::Removed => self.open.remove(path).is_some_and(|open| open.is_new),
            Happened::MovedIn => {
                self.open.remove(path);
                false
            }
        };

        let first = Times { began: now, last_file: now, last_report: now, not_before: now };
        let times = self.times.get_or_insert(first);
        times.last_report = now;
        if !self.changed.contains_key(path) {
            times.last_file = now;
            self.changed.insert(path.to_owned(), Changed { at: now, is_new });
        }
    }

    pub fn due(&self) -> Option<Instant> {
        let times = self.times.as_ref()?;
        // Some editors move the file away, and then write a new one and sync it before they close.
        let is_half_saved = |path| self.changed.get(path).is_some_and(|it: &Changed| !it.is_new);
        let quiet = match self.changed.len() {
            _ if self.open.keys().any(is_half_saved) => PATIENCE,
            ..=FEW_FILES => QUIET,
            _ => QUIET_AFTER_MANY,
        };
        let due = (times.last_report + quiet).min(times.last_file + PATIENCE);
        Some(due.max(times.not_before).min(times.began + MAX_LENGTH))
    }

    /// Returns false if the burst has lasted too long for that.
    pub fn put_off(&mut self, until: Instant) -> bool {
        let times = self.times.as_mut().filter(|times| until < times.began + MAX_LENGTH);
        times.map(|times| times.not_before = until).is_some()
    }

    /// Makes the burst last until then, and begins one if there is none.
    pub fn hold(&mut self, now: Instant, until: Instant) {
        let first = Times { began: now, last_file: now, last_report: now, not_before: until };
        self.times.get_or_insert(first).not_before = until;
    }

    /// A file that is still open will be a change when it is closed.
    pub fn forget_changes(&mut self) {
        self.take();
    }

    /// Ends the burst, and returns what it has left changed.
    pub fn take(&mut self) -> Vec<Change> {
        self.times = None;
        let mut changes = Vec::new();
        for (path, Changed { at, is_new }) in std::mem::take(&mut self.changed) {
            let len = path.symlink_metadata().ok().map(|found| found.len());
            // A link arrives with its contents, and no close follows.
            let is_open = self.open.get(&path).is_some_and(|it| it.is_written || len == Some(0));
            if !is_open {
                self.open.remove(&path);
            }
            if !is_new || (len.is_some() && !is_open) {
                changes.push(Change { path, at, len });
            }
        }
        changes
    }
}
