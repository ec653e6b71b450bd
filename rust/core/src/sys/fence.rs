//! A Landlock domain that forbids nothing new, except reaching the processes outside it.
//!
//! A warm task inherits its sandbox from its template. Once it has entered this domain, it can no
//! longer trace, read or signal the template.

use std::io;
use std::os::fd::OwnedFd;

use super::landlock::Abi;

/// Whoever holds the ruleset can add rules to it, and those can loosen no other domain.
#[cfg(target_os = "linux")]
pub fn ruleset(abi: Abi) -> io::Result<OwnedFd> {
    use landlock::{
        AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
        RulesetError, Scope,
    };

    let root = super::landlock::open_exactly("/".as_ref(), super::landlock::HANDLE)?;
    // A domain must handle something. It forbids moves between directories unless it grants them.
    let right = if abi >= Abi::MOVES { AccessFs::Refer } else { AccessFs::MakeBlock };
    let create = || -> Result<Option<OwnedFd>, RulesetError> {
        let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = strict.handle_access(right)?;
        if abi >= Abi::SIGNALS {
            ruleset = ruleset.scope(Scope::Signal)?;
        }
        Ok(ruleset.create()?.add_rule(PathBeneath::new(&root, right))?.into())
    };
    create().map_err(io::Error::other)?.ok_or_else(|| io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub fn ruleset(_: Abi) -> io::Result<OwnedFd> {
    Err(io::ErrorKind::Unsupported.into())
}
