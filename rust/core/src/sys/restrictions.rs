//! What a child takes upon itself before it becomes the program. None of it can be undone.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::landlock::{self, Ruleset};
use super::seccomp::Filter;

#[derive(Default)]
pub struct Restrictions {
    pub ruleset: Option<Ruleset>,
    pub filter: Option<Filter>,
    pub drops_capabilities: bool,
}

impl Restrictions {
    /// Safe between `vfork` and `exec`: it allocates nothing.
    pub(super) fn apply(&self) -> io::Result<()> {
        if let Some(ruleset) = &self.ruleset {
            ruleset.restrict_self()?;
        }
        // A brokered one has been installed already, by `spawn_with_listener`.
        if let Some(filter) = self.filter.as_ref().filter(|filter| !filter.is_brokered()) {
            filter.install()?;
        }
        if self.drops_capabilities {
            landlock::drop_capabilities()?;
        }
        Ok(())
    }
}

/// Safe between `vfork` and `exec`: it allocates nothing.
pub(super) fn cap_file_size(bytes: u64) -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Fsize);
    let lowered = |limit: Option<u64>| Some(limit.map_or(bytes, |limit| limit.min(bytes)));
    Ok(setrlimit(Resource::Fsize, Rlimit { current: lowered(current), maximum: lowered(maximum) })?)
}

/// It may raise the caller's limit. Safe between `vfork` and `exec`: it allocates nothing.
pub(super) fn size_stack(bytes: u64) -> rustix::io::Result<()> {
    // macOS takes only whole pages, which have up to 16 KiB there.
    let bytes = Some(bytes.next_multiple_of(16 << 10));
    setrlimit(Resource::Stack, Rlimit { current: bytes, maximum: bytes })
}
