//! What each zone allows.

use super::Zone::{self, *};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Making a regular file, or changing what a file holds.
    Write,
    MakeDirectory,
    /// A symbolic link, a FIFO or a socket.
    MakeSpecial,
    RemoveFile,
    RemoveDirectory,
    /// Its mode, owner, times or attributes.
    ChangeMetadata,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allow,
    Refuse,
    /// Allowed if the caller is git. This guards against `rm -rf .git`, and not against intent:
    /// any program can take git's name.
    GitOnly,
    /// The broker writes this part of a linked worktree in its own words.
    Dictate,
    /// Allowed unless somebody else holds this lock.
    IfOwnLock,
}

pub fn of_action(action: Action, zone: Zone) -> Verdict {
    use Action::*;
    match (zone, action) {
        (Granted | Own | Project | Packages, _)
        | (Top, Write | ChangeMetadata)
        | (Way, MakeDirectory | RemoveDirectory | ChangeMetadata)
        | (GitFolder, MakeDirectory | RemoveDirectory)
        | (GitIndex, ChangeMetadata)
        | (GitConflicts, RemoveFile)
        | (GitHistory, Write | MakeDirectory | ChangeMetadata) => Verdict::Allow,
        // The owner's git would write through a link, wherever it led.
        (GitData, _) if action != MakeSpecial => Verdict::Allow,
        (GitHistory, RemoveFile | RemoveDirectory)
        | (GitMarker | GitCommon | GitIndex, RemoveFile) => Verdict::GitOnly,
        (GitMarker | GitCommon, Write) => Verdict::Dictate,
        (GitLock, Write | RemoveFile | ChangeMetadata) => Verdict::IfOwnLock,
        _ => Verdict::Refuse,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Allow,
    Refuse,
    /// Allowed if the directory holds nothing that is protected.
    Inspect,
    /// Allowed in a way that cannot move a directory, in case one is swapped in meanwhile.
    AsFile,
    /// Fails as a move to another filesystem does. Programs then copy, and each name is judged.
    Copy,
    /// The broker reads the file, and puts its own copy in place if that is harmless.
    Vet,
}

/// How much a zone forbids. None for a zone whose entries can be neither moved nor replaced.
fn strictness(zone: Zone) -> Option<u8> {
    match zone {
        Granted | Own => Some(0),
        Packages => Some(1),
        Project => Some(2),
        GitHistory | GitData => Some(3),
        _ => None,
    }
}

/// A directory never moves to a zone that forbids something which its own zone allows. So whatever
/// a broker has allowed in a directory stays allowed, wherever another run moves it meanwhile.
pub fn of_move(from: Zone, to: Zone, is_directory: bool) -> Move {
    match (from, to) {
        _ if is_directory => {}
        (GitLock, GitConfig | GitIndex | GitConflicts) => return Move::Vet,
        (_, GitIndex) if may_be_linked(from) => return Move::Vet,
        // During `git commit -a`, a hook's git takes the lock for the index, and replaces it.
        (GitData, GitLock) => return Move::AsFile,
        // `git stash` writes under the index's lock, and then gives the file another name.
        (GitLock, _) if may_be_linked(to) => return Move::AsFile,
        _ => {}
    }
    let (Some(before), Some(after)) = (strictness(from), strictness(to)) else {
        return Move::Refuse;
    };

    // Git's data forbids links, but allows any name.
    let leaves_git = matches!(from, GitHistory | GitData) && matches!(to, Project | Packages);
    match (after > before || leaves_git, is_directory) {
        (true, true) => Move::Copy,
        (true, false) => Move::AsFile,
        (false, true) if from == Project || (from == Packages && to != Packages) => Move::Inspect,
        (false, _) => Move::Allow,
    }
}

/// Whether a file may get a second name, through which it can then be written.
pub fn may_be_linked(zone: Zone) -> bool {
    strictness(zone).is_some()
}
