//! What a sandboxed run may do to a path. Nothing here touches a file.
//!
//! [`Zones::of`] gives a real path's zone, and [`verdicts`] says what each zone allows.
//! There are two exceptions, which read the disk. [`survey`] learns where the zones are when a run
//! starts, and [`lookout`] keeps that up to date.

pub mod git_index;
pub mod lookout;
mod names;
pub mod survey;
#[cfg(test)]
mod tests;
pub mod verdicts;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::names::Position;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// Not the run's to write.
    Outside,
    /// `/dev/null` and the like.
    Device,
    /// Landlock lets the tree write here by itself, as in `$TMPDIR` and the caches.
    Granted,
    /// In `/tmp` or `/dev/shm`. The broker finds out whether it is `Own` or `Outside`.
    Shared,
    /// Any name is allowed, as in what the project's runs have made in `/tmp` or `/dev/shm`.
    Own,
    /// A writable path itself, in a directory that is not writable.
    Top,
    /// An ordinary part of a writable path.
    Project,
    /// Installed packages, which may have protected names of their own.
    Packages,
    /// What the owner's tools obey without being asked.
    Protected,
    /// A directory on the way to something protected. Replacing it would redirect that path.
    Way,
    /// `.git` itself, which is a directory or a file that points to one.
    GitMarker,
    /// A directory of git's that holds both data and protected files.
    GitFolder,
    GitConfig,
    /// The index, or the base of a split one. Git visits each path in it.
    GitIndex,
    /// `MERGE_RR`. At the next commit, git copies each file that it lists to where a run can read.
    GitConflicts,
    /// A file that is about to become one of the three above. The owner's git may be writing it.
    GitLock,
    /// A linked worktree's `commondir`, which says whose settings and hooks it obeys.
    GitCommon,
    /// Data whose loss matters: objects, branches and their logs.
    GitHistory,
    /// The rest of git's data.
    GitData,
}

/// What is known of a path and all beneath it, unless a longer path says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Anchor {
    /// The zone of this path and all beneath it.
    Whole(Zone),
    /// Its names decide, from this position on.
    Named(Position),
}

#[derive(Debug, Default)]
pub struct Zones {
    /// Of two with the same path, the later holds.
    anchors: Vec<(PathBuf, Anchor)>,
    /// Relative paths that are protected beneath every directory of the project.
    patterns: Vec<PathBuf>,
}

/// What follows `prefix` in `path`, with no slash in front. Some filesystems ignore case, so a
/// prefix that forbids something is compared `loosely`.
fn beneath<'a>(path: &'a [u8], prefix: &[u8], loosely: bool) -> Option<&'a [u8]> {
    let (head, rest) = path.split_at_checked(prefix.len())?;
    let is_equal = if loosely { head.eq_ignore_ascii_case(prefix) } else { head == prefix };
    match rest {
        _ if !is_equal => None,
        [b'/', rest @ ..] => Some(rest),
        _ => rest.is_empty().then_some(rest),
    }
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

impl Anchor {
    fn forbids(self) -> bool {
        matches!(self, Self::Whole(Zone::Protected | Zone::Outside) | Self::Named(Position::Git))
    }
}

impl Zones {
    /// `path` is absolute, and has no link, no `.`, no `..` and no spare slash.
    pub fn of(&self, path: &Path) -> Zone {
        let zone = self.by_anchor(bytes(path));
        let is_below = |(other, _): &&(PathBuf, Anchor)| {
            beneath(bytes(other), bytes(path), true).is_some_and(|rest| !rest.is_empty())
        };
        let mut below = self.anchors.iter().filter(is_below);
        match zone {
            Zone::Shared if below.next().is_some() => Zone::Outside,
            Zone::Project | Zone::Packages | Zone::Granted | Zone::Own if self.is_top(path) => {
                Zone::Top
            }
            Zone::Project | Zone::Packages if below.any(|(_, it)| it.forbids()) => Zone::Way,
            _ => zone,
        }
    }

    fn is_top(&self, path: &Path) -> bool {
        let is_foreign =
            |parent| matches!(self.by_anchor(bytes(parent)), Zone::Outside | Zone::Shared);
        self.anchors.iter().any(|(it, _)| bytes(it) == bytes(path))
            && path.parent().is_none_or(is_foreign)
    }

    fn by_anchor(&self, path: &[u8]) -> Zone {
        let above = self.anchors.iter().filter_map(|(prefix, anchor)| {
            let rest = beneath(path, bytes(prefix), anchor.forbids())?;
            // Where case matters, another spelling is another directory, and gains no rights.
            let is_exact = path.starts_with(bytes(prefix));
            Some((if is_exact { *anchor } else { Anchor::Whole(Zone::Protected) }, rest))
        });
        match above.max_by_key(|(_, rest)| std::cmp::Reverse(rest.len())) {
            None => Zone::Outside,
            Some((Anchor::Whole(Zone::Shared), rest)) => names::in_shared_directory(rest),
            Some((Anchor::Whole(zone), _)) => zone,
            Some((Anchor::Named(start), rest)) => match start.follow(rest).zone(rest) {
                Zone::Project => self.by_pattern(rest),
                zone => zone,
            },
        }
    }

    fn by_pattern(&self, rest: &[u8]) -> Zone {
        let starts = (0..rest.len()).filter(|&at| at == 0 || rest[at - 1] == b'/');
        let mut zone = Zone::Project;
        for pattern in self.patterns.iter().map(|it| bytes(it)) {
            for tail in starts.clone().map(|at| &rest[at..]) {
                if beneath(tail, pattern, true).is_some() {
                    return Zone::Protected;
                } else if beneath(pattern, tail, true).is_some() {
                    zone = Zone::Way;
                }
            }
        }
        zone
    }

    /// Gives a path, and all beneath it, one zone.
    pub fn set(&mut self, path: &Path, zone: Zone) {
        self.anchors.push((path.to_owned(), Anchor::Whole(zone)));
    }

    /// Makes a directory writable, except for its protected names. Being a run's `cwd` lifts no
    /// protection, so a directory that is or lies in a protected name is protected whole.
    fn add_directory(&mut self, path: &Path) {
        let anchor = match is_protected(path) {
            true => Anchor::Whole(Zone::Protected),
            false => Anchor::Named(Position::Project),
        };
        self.anchors.push((path.to_owned(), anchor));
    }

    /// For a path that `writable` names: it is writable, even if it is a protected one.
    fn lift(&mut self, path: &Path) {
        if path.iter().any(|name| name == ".git") {
            self.set(path, Zone::Own);
        } else if !matches!(self.by_anchor(bytes(path)), Zone::Project | Zone::Packages | Zone::Way)
        {
            self.anchors.push((path.to_owned(), Anchor::Named(Position::Project)));
        }
    }

    /// Takes on what `later` protects and these zones do not. Nothing gains a right by that.
    fn tighten(&mut self, later: Self) {
        for (path, anchor) in later.anchors {
            if matches!(self.by_anchor(bytes(&path)), Zone::Project | Zone::Packages | Zone::Way) {
                self.anchors.push((path, anchor));
            }
        }
        for pattern in later.patterns {
            if !self.patterns.contains(&pattern) {
                self.patterns.push(pattern);
            }
        }
    }

    fn is_hidden(&self, path: &Path) -> bool {
        let mut hidden = self.anchors.iter().filter(|(_, it)| *it == Anchor::Whole(Zone::Outside));
        hidden.any(|(prefix, _)| path.starts_with(prefix))
    }

    fn add_git_directory(&mut self, path: &Path) {
        self.anchors.push((path.to_owned(), Anchor::Named(Position::Git)));
    }
}

/// Whether a path is protected by its names alone, wherever it is.
pub fn is_protected(path: &Path) -> bool {
    // A project may itself be kept in a directory with a name like `vendor`.
    let step = |position: Position, name: &std::ffi::OsStr| match position.next(name.as_bytes()) {
        Position::Packages | Position::Head => Position::Project,
        next => next,
    };
    path.iter().fold(Position::Project, step) != Position::Project
}
