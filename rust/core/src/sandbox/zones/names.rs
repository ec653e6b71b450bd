//! The names that have a meaning in a project and in git's directory.

use super::Zone;

/// What the owner's agents, editors and shell obey without being asked.
pub const PROTECTED: [&str; 10] = [
    ".claude",
    ".codex",
    ".cursor",
    ".envrc",
    ".gemini",
    ".idea",
    ".mcp.json",
    ".opencode",
    ".vscode",
    "opencode.json",
];
const PACKAGES: [&str; 4] = ["node_modules", "site-packages", "dist-packages", "vendor"];

// In git's directory, a name that is not listed is protected.
const HISTORY: [&str; 9] =
    ["HEAD", "gitdir", "lfs", "logs", "packed-refs", "refs", "reftable", "rr-cache", "shallow"];
const DATA: [&str; 9] = [
    "gc.log",
    "gc.pid",
    "head-name",
    "locked",
    "lost-found",
    "rebase-apply",
    "rebase-merge",
    "rebased-patches",
    "sequencer",
];
const LOCKS: [&str; 4] = ["MERGE_RR.lock", "config.lock", "config.worktree.lock", "index.lock"];
const DATA_BEGINNINGS: [&str; 4] = ["index.", "packed-refs.", "shallow_", "sharedindex_"];
const DATA_ENDINGS: [&str; 3] = [".diff", ".lock", ".patch"];
const INFO_BEGINNINGS: [&str; 3] = ["exclude", "refs", "sparse-checkout"];

/// Where a walk along a path's names has got to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    Project,
    Packages,
    /// Git takes a directory with a `HEAD` for a repository, and obeys the `config` beside it.
    Head,
    /// At one of the [`PROTECTED`] names.
    Tool,
    /// Agents keep whole checkouts in places like `.claude/worktrees`.
    ToolWorktrees,
    Protected,
    Git,
    GitInfo,
    GitObjects,
    GitObjectsInfo,
    GitWorktrees,
    GitWorktree,
    GitConfig,
    GitIndex,
    GitConflicts,
    GitLock,
    GitCommon,
    GitHistory,
    GitData,
}

fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|it| it.as_bytes() == name)
}

/// As `ORIG_HEAD` and `COMMIT_EDITMSG` are. Where case is ignored, the underscore still tells them
/// from `CONFIG` and `HOOKS`.
fn is_capitalised(name: &[u8]) -> bool {
    name.contains(&b'_') && name.iter().all(|&byte| byte == b'_' || byte.is_ascii_uppercase())
}

/// A lock, or a file that git or one of its libraries is still writing.
fn is_temporary(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.ends_with(b".lock") || name.starts_with(b"tmp_") || name.starts_with(b"pack_")
}

impl Position {
    pub fn next(self, name: &[u8]) -> Self {
        let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
        let begins = |all: &[&str]| all.iter().any(|it| name.starts_with(it.as_bytes()));
        let ends = |all: &[&str]| all.iter().any(|it| name.ends_with(it.as_bytes()));

        match self {
            Self::Project | Self::Packages | Self::ToolWorktrees if is(".git") => Self::Git,
            Self::Packages => Self::Packages,
            Self::Project | Self::ToolWorktrees => match name {
                _ if PROTECTED.into_iter().any(is) => Self::Tool,
                _ if is_among(name, &PACKAGES) => Self::Packages,
                b"HEAD" => Self::Head,
                _ => Self::Project,
            },
            Self::Tool if name == b"worktrees" => Self::ToolWorktrees,
            Self::Git if name == b"worktrees" => Self::GitWorktrees,
            Self::Git if name == b"config" => Self::GitConfig,
            Self::GitWorktree if name == b"commondir" => Self::GitCommon,
            Self::Git | Self::GitWorktree => match name {
                b"config.worktree" => Self::GitConfig,
                _ if LOCKS.into_iter().any(is) => Self::GitLock,
                _ if name == b"index" || begins(&["sharedindex."]) => Self::GitIndex,
                b"MERGE_RR" => Self::GitConflicts,
                b"objects" => Self::GitObjects,
                b"info" => Self::GitInfo,
                _ if is_among(name, &HISTORY) => Self::GitHistory,
                _ if is_among(name, &DATA) || is_capitalised(name) => Self::GitData,
                _ if begins(&DATA_BEGINNINGS) || ends(&DATA_ENDINGS) => Self::GitData,
                _ => Self::Protected,
            },
            Self::GitInfo if begins(&INFO_BEGINNINGS) => Self::GitHistory,
            Self::GitObjects if is("info") => Self::GitObjectsInfo,
            // A fetch runs git in each repository that this file lists, under that one's settings.
            Self::GitObjectsInfo if is("alternates") => Self::Protected,
            Self::GitObjects | Self::GitObjectsInfo => Self::GitHistory,
            Self::GitWorktrees => Self::GitWorktree,
            Self::GitHistory | Self::GitData => self,
            _ => Self::Protected,
        }
    }

    pub fn follow(self, names: &[u8]) -> Self {
        names.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).fold(self, Self::next)
    }

    /// The zone of a path that ends here.
    pub fn zone(self, path: &[u8]) -> Zone {
        match self {
            Self::Project => Zone::Project,
            Self::Packages => Zone::Packages,
            Self::Head | Self::Tool | Self::Protected => Zone::Protected,
            Self::ToolWorktrees => Zone::Way,
            Self::Git => Zone::GitMarker,
            Self::GitInfo | Self::GitWorktrees | Self::GitWorktree => Zone::GitFolder,
            Self::GitObjects | Self::GitObjectsInfo => Zone::GitFolder,
            Self::GitConfig => Zone::GitConfig,
            Self::GitIndex => Zone::GitIndex,
            Self::GitConflicts => Zone::GitConflicts,
            Self::GitLock => Zone::GitLock,
            Self::GitCommon => Zone::GitCommon,
            Self::GitHistory if !is_temporary(path) => Zone::GitHistory,
            Self::GitHistory | Self::GitData => Zone::GitData,
        }
    }
}

/// Tools look for their settings in each directory above a project, and that may be `/tmp`.
pub fn in_shared_directory(rest: &[u8]) -> Zone {
    let first = rest.split(|&byte| byte == b'/').next().unwrap_or_default();
    match Position::Project.next(first) {
        // runward keeps links to the temporary directories of all projects here.
        _ if first.is_empty() || first.starts_with(b"runward-") => Zone::Outside,
        Position::Project => Zone::Shared,
        _ => Zone::Outside,
    }
}
