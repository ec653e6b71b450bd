//! Sessions: a command begins with the variables that earlier ones exported, and leaves its own.
//!
//! The shell reports through a descriptor, so it needs no access to the state directory, and no
//! path that it could choose is ever opened for it.

mod state;
mod syntax;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use self::state::State;
use self::syntax::Variables;
use crate::os_text::OsText;
use crate::spec::RunSpec;
use crate::status::{Outcome, now_us};
use crate::store::home::Home;
use crate::store::record::{Ended, clip};
use crate::sys::file;

/// Clear of the numbers that scripts choose, and beneath every system's limit.
const FIRST_DESCRIPTOR: i32 = 180;
const MOST_REPORTED_BYTES: usize = 64 << 20;
/// Linux executes nothing with a longer variable, so keeping one would end the session's use.
const LONGEST_ENTRY: usize = (128 << 10) - 2;
/// Each shell sets these for itself.
const NOT_CARRIED: [&[u8]; 5] = [b"_", b"PWD", b"SHLVL", b"SHELLOPTS", b"BASHOPTS"];

pub struct Session {
    path: PathBuf,
    /// As it was when the command began. None for a restart, which changes nothing.
    found: Option<State>,
    began_us: u64,
    /// The run's, with what makes its shell report.
    pub spec: RunSpec,
    pub environment: Vec<u8>,
    /// The script and then the reports, with the script's length. None for an `argv`.
    reports: Option<(File, usize)>,
    /// The same file, open across an exec.
    inheritable: Option<OwnedFd>,
}

fn path_of(home: &Home, spec: &RunSpec) -> Option<PathBuf> {
    let id = spec.session_id.as_ref().filter(|id| id.bytes().all(|it| it.is_ascii_hexdigit()))?;
    Some(home.root().join("sessions").join(format!("{id}.json")))
}

/// For a probe or a stop command, which has the session's variables and changes none.
pub fn environment<'a>(home: &Home, spec: &RunSpec, inherited: &'a [u8]) -> Cow<'a, [u8]> {
    let state = path_of(home, spec).and_then(|path| State::read(&path).ok());
    state.map_or(Cow::Borrowed(inherited), |state| Cow::Owned(state.laid_over(inherited)))
}

impl Session {
    /// None for a run that has no session.
    pub fn open(
        home: &Home,
        spec: &RunSpec,
        attempt: u32,
        inherited: &[u8],
    ) -> io::Result<Option<Self>> {
        let Some(path) = path_of(home, spec) else { return Ok(None) };
        let state = State::read(&path)?;
        let environment = state.laid_over(inherited);
        let found = (attempt == 1 && spec.is_repeat.is_none()).then_some(state);
        let mut session = Self {
            path,
            found,
            began_us: now_us(),
            spec: spec.clone(),
            environment,
            reports: None,
            inheritable: None,
        };
        if let Some(command) = spec.command.as_ref().filter(|_| session.found.is_some()) {
            session.ask_for_reports(home, &command.0)?;
        }
        Ok(Some(session))
    }

    fn ask_for_reports(&mut self, home: &Home, command: &[u8]) -> io::Result<()> {
        let mut reports = nameless_file(home)?;
        let inheritable = rustix::io::fcntl_dupfd_cloexec(&reports, FIRST_DESCRIPTOR)?;
        rustix::io::fcntl_setfd(&inheritable, rustix::io::FdFlags::empty())?;
        let number = inheritable.as_raw_fd();

        let script = include_str!("report.bash")
            .replace("@FD@", &number.to_string())
            .replace("@LAST@", syntax::last_command(command).unwrap_or_default());
        reports.write_all(script.as_bytes())?;
        reports.rewind()?;
        rustix::fs::fcntl_setfl(&reports, rustix::fs::OFlags::APPEND)?;

        let own = [b"__runward_bash_env=", self.own_bash_env().unwrap_or_default()].concat();
        let ours = format!("BASH_ENV=/dev/fd/{number}").into_bytes();
        self.spec.env.extend([OsText(own), OsText(ours)]);
        (self.reports, self.inheritable) = (Some((reports, script.len())), Some(inheritable));
        Ok(())
    }

    fn own_bash_env(&self) -> Option<&[u8]> {
        let inherited = if self.spec.clear_env == Some(true) { &[][..] } else { &self.environment };
        let given = self.spec.variables().map(|entry| entry.0.as_slice());
        let entries = state::entries(inherited).chain(given);
        entries.filter_map(|entry| entry.strip_prefix(b"BASH_ENV=")).last()
    }

    /// Nothing else that this runner starts may have the descriptor.
    pub fn program_started(&mut self) {
        self.inheritable = None;
    }

    /// Stores what the command changed, unless it was we who ended it. What a later command
    /// has changed while it ran stays as that one left it.
    pub fn conclude(self, inherited: &[u8], ended: &mut Ended) {
        if !matches!(ended.outcome, Outcome::Exited | Outcome::Crashed | Outcome::Killed) {
            return;
        }
        if let Err(cause) = self.store(inherited, &mut ended.warnings) {
            ended
                .warnings
                .push(format!("The session has not kept this command's changes: {cause}."));
        }
    }

    fn store(&self, inherited: &[u8], warnings: &mut Vec<String>) -> io::Result<()> {
        let Some(found) = &self.found else { return Ok(()) };
        let was_given_cwd = self.spec.cwd_in_session.as_ref().is_none_or(|cwd| !cwd.0.is_empty());
        let Some((file, script_len)) = &self.reports else {
            let Some(directory) = self.spec.directory().filter(|_| was_given_cwd) else {
                return Ok(());
            };
            return State::update(&self.path, |state| {
                self.settle_in(&directory.0, true, found, state)
            });
        };
        let len = (file.metadata()?.len() as usize).saturating_sub(*script_len);
        if len > MOST_REPORTED_BYTES {
            return Err(io::Error::other("its variables are too large"));
        }
        let bytes = file::read_range(file, *script_len as u64, len)?;
        let (first, last) = first_and_last(&bytes)
            .ok_or_else(|| io::Error::other("its shell made no report, which takes bash"))?;

        let (before, after) = (&first.variables, &last.variables);
        let names = after.keys().chain(before.keys().filter(|name| !after.contains_key(*name)));
        let changed = names
            .filter(|name| before.get(*name) != after.get(*name))
            .filter(|name| !NOT_CARRIED.contains(&name.as_slice()))
            .filter(|name| !name.starts_with(b"__runward_"));
        let has_moved = was_given_cwd || first.directory != last.directory;
        let (too_long, changed): (Vec<_>, Vec<_>) = changed
            .partition(|name| name.len() + after.get(*name).map_or(0, Vec::len) > LONGEST_ENTRY);
        if !too_long.is_empty() {
            let names: Vec<_> = too_long.iter().map(|name| String::from_utf8_lossy(name)).collect();
            let names = clip(&names.join(", "));
            warnings.push(format!("The session has not kept {names}: too long for any program."));
        }

        State::update(&self.path, |state| {
            self.settle_in(last.directory, has_moved, found, state);
            for name in changed {
                if state.claim(name, found, self.began_us) {
                    state.set(name, after.get(name).map(Vec::as_slice), inherited);
                }
            }
        })
    }

    /// The first command to end sets the directory whether or not it has moved.
    fn settle_in(&self, directory: &[u8], has_moved: bool, found: &State, state: &mut State) {
        let moves = has_moved && state.claim(state::DIRECTORY, found, self.began_us);
        if (moves || state.cwd.is_none()) && !directory.is_empty() {
            state.cwd = Some(OsText(directory.to_vec()));
        }
        let has_own_root = moves && self.spec.start_in.is_none();
        if self.spec.is_sandboxed() && (has_own_root || state.root.is_none()) {
            state.root = self.spec.cwd.clone();
        }
    }
}

struct Report<'a> {
    /// Empty if it has been deleted.
    directory: &'a [u8],
    variables: Variables,
}

fn first_and_last(bytes: &[u8]) -> Option<(Report<'_>, Report<'_>)> {
    let whole = &bytes[..memchr::memrchr(0, bytes)?];
    let parts = || whole.split(|&byte| byte == 0);
    let report = |number: usize| {
        let mut parts = parts().skip(2 * number);
        let directory = parts.next()?.strip_suffix(b"\n").unwrap_or_default();
        Some(Report { directory, variables: syntax::exported(parts.next()?)? })
    };
    Some((report(0)?, report((parts().count() / 2).checked_sub(1)?)?))
}

#[cfg(target_os = "linux")]
fn nameless_file(_: &Home) -> io::Result<File> {
    Ok(rustix::fs::memfd_create("runward-session", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

#[cfg(not(target_os = "linux"))]
fn nameless_file(home: &Home) -> io::Result<File> {
    let path = home.root().join(format!("session.{}", std::process::id()));
    let file = file::private().create(true).truncate(true).open(&path)?;
    std::fs::remove_file(path)?;
    Ok(file)
}
