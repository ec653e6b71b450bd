//! Sessions: a command begins in the state that earlier ones left their shells in, and leaves its own.
//!
//! The shell reports through a descriptor, so it needs no access to the state directory, and no
//! path that it could choose is ever opened for it.
//!
//! `docs/design/sessions.md` explains the choices.

mod changes;
mod declarations;
mod reports;
mod rights;
mod script;
mod state;
mod syntax;

use std::borrow::Cow;
use std::fs::File;
use std::io;

use self::changes::Author;
use self::reports::{ReportFile, Reports};
use self::rights::Rights;
use self::script::Script;
use self::state::{State, Unkept};
use crate::os_text::OsText;
use crate::spec::RunSpec;
use crate::status::{Outcome, now_us};
use crate::store::home::Home;
use crate::store::record::{Ended, clip};
use crate::store::sessions::SessionFile;
use crate::sys::host;
use crate::sys::signal;

/// How much of a command a warning quotes.
const QUOTED_CHARS: usize = 60;

pub struct Session {
    file: SessionFile,
    /// Keeps pruning away.
    _in_use: Option<File>,
    /// As it was when the command began. None for a restart, which changes nothing.
    found: Option<State>,
    began_us: u64,
    /// The run's, with what makes its shell report.
    pub spec: RunSpec,
    pub environment: Vec<u8>,
    /// About the state in which the command begins.
    warnings: Vec<String>,
    /// None for an `argv`.
    reports: Option<ReportFile>,
    /// The session's directory is gone, so the command starts in one above it.
    is_adrift: bool,
    /// By its text, the command could change the session.
    may_change: bool,
}

fn file_of(home: &Home, spec: &RunSpec) -> Option<SessionFile> {
    SessionFile::new(home, spec.session_id.as_ref()?)
}

/// For a probe or a stop command, which has the session's exported variables and changes none.
pub fn environment<'a>(home: &Home, spec: &RunSpec, inherited: &'a [u8]) -> Cow<'a, [u8]> {
    let state = file_of(home, spec).and_then(|file| State::read(&file).ok());
    state.map_or(Cow::Borrowed(inherited), |state| Cow::Owned(state.laid_over(inherited)))
}

impl Session {
    /// None for a run that has no session.
    #[inline(never)]
    pub fn open(
        home: &Home,
        spec: &RunSpec,
        attempt: u32,
        inherited: &[u8],
    ) -> io::Result<Option<Box<Self>>> {
        let Some(file) = file_of(home, spec) else { return Ok(None) };
        let in_use = file.mark_in_use().ok();
        let state = State::read(&file)?;
        let is_function = |name: &[u8]| state.functions.keys().any(|it| it.as_bytes() == name);
        let command = spec.command.as_ref().map(|command| command.0.as_slice());
        let is_first = attempt == 1 && spec.is_repeat.is_none();
        let stays = spec.cwd_in_session.as_ref().is_some_and(|cwd| cwd.0.is_empty());
        let mut session = Self {
            file,
            _in_use: in_use,
            found: None,
            began_us: now_us(),
            spec: spec.clone(),
            environment: state.laid_over(inherited),
            warnings: Vec::new(),
            reports: None,
            is_adrift: is_first
                && stays
                && state.cwd.as_ref().is_some_and(|cwd| !cwd.as_path().is_dir()),
            may_change: command.is_some_and(|line| syntax::may_change_shell(line, is_function)),
        };

        session.name_directory(&state);
        if let Some(command) = command {
            session.prepare_shell(home, command, &state)?;
        }
        if is_first {
            session.announce();
            session.found = Some(state);
        }
        Ok(Some(Box::new(session)))
    }

    /// Sets `PWD` to the name by which the session reached the directory.
    fn name_directory(&mut self, state: &State) {
        let (Some(given), Some(base)) =
            (&self.spec.cwd_in_session, state.pwd.as_ref().or(state.cwd.as_ref()))
        else {
            return;
        };
        let mut name = base.as_path().to_owned();
        for part in given.as_path().components() {
            match part {
                std::path::Component::CurDir => {}
                std::path::Component::ParentDir => drop(name.pop()),
                _ => name.push(part),
            }
        }

        let Some(directory) = self.spec.directory() else { return };
        let leads_there = name.canonicalize().is_ok_and(|real| real == directory.as_path());
        let pwd = if leads_there { name.as_path().into() } else { directory.clone() };
        self.take_inherited(b"PWD");
        self.environment.extend([b"PWD=", pwd.0.as_slice(), b"\0"].concat());
    }

    fn take_inherited(&mut self, name: &[u8]) -> Option<Vec<u8>> {
        let (taken, kept): (Vec<_>, Vec<_>) =
            state::entries(&self.environment).partition(|entry| state::name_of(entry) == name);
        let taken = taken.last().map(|entry| entry.to_vec());
        self.environment = kept.iter().flat_map(|entry| entry.iter().copied().chain([0])).collect();
        taken.filter(|_| self.spec.clear_env != Some(true))
    }

    /// Removes a variable from all that the command would get it from, and returns its value.
    fn take_variable(&mut self, name: &[u8]) -> Option<Vec<u8>> {
        let is_it = |entry: &OsText| state::name_of(&entry.0) == name;
        let given = self.spec.variables().filter(|entry| is_it(entry)).last().cloned();
        self.spec.env.retain(|entry| !is_it(entry));
        self.spec.env_from_file.iter_mut().for_each(|all| all.retain(|entry| !is_it(entry)));
        let inherited = self.take_inherited(name);
        Some(given.map(|entry| entry.0).or(inherited)?.get(name.len() + 1..)?.to_vec())
    }

    fn prepare_shell(&mut self, home: &Home, command: &[u8], state: &State) -> io::Result<()> {
        let is_cleared = self.spec.clear_env == Some(true);
        let is_given = |name: &str| {
            self.spec.variables().any(|entry| state::name_of(&entry.0) == name.as_bytes())
        };
        let variables =
            state.variables.iter().filter(|(name, _)| !is_cleared && !is_given(name)).collect();

        let rights = Rights::of(&self.spec);
        let (functions, withheld): (Vec<_>, Vec<_>) = (state.functions.iter())
            .filter(|_| !is_cleared)
            .partition(|(_, function)| rights.is_within(&function.rights));
        let missed = withheld.iter().map(|(name, _)| name.as_str());
        let missed: Vec<_> = missed.filter(|name| syntax::contains(command, name)).collect();
        if !missed.is_empty() {
            self.warnings.push(format!(
                "This command lacks the session's function {}, which a command with fewer rights \
                 defined. Define it again in this command.",
                clip(&missed.join(", "))
            ));
        }

        let directory = state.pwd.as_ref().or(state.cwd.as_ref());
        let script = Script {
            command,
            state,
            variables,
            functions,
            bash_env: self.take_variable(b"BASH_ENV"),
            // A bash that starts with this variable reads no script.
            posixly_correct: self.take_variable(b"POSIXLY_CORRECT"),
            deleted_directory: directory.filter(|_| self.is_adrift).map(|it| it.0.as_slice()),
        };
        let (reports, descriptor) = ReportFile::new(home, |descriptor| script.text(descriptor))?;
        self.spec.env.push(OsText(format!("BASH_ENV=/dev/fd/{descriptor}").into_bytes()));
        self.reports = Some(reports);
        Ok(())
    }

    /// Warns of earlier commands whose changes this one lacks, and leaves word of this one.
    fn announce(&mut self) {
        if self.file.take_tombstone() {
            let warning = "This session had been pruned, so the command began with none of its \
                directory, variables and functions.";
            self.warnings.push(warning.to_owned());
        }

        let own = self.spec.command.as_ref().filter(|_| self.may_change).map(|command| {
            let text = String::from_utf8_lossy(&command.0);
            let mut command: String = text.chars().take(QUOTED_CHARS).collect();
            command += if command.len() < text.len() { "..." } else { "" };
            Unkept { began_us: self.began_us, command, fate: None }
        });
        // A full disk must not keep the command from starting. Its conclusion will tell of that.
        let earlier = State::update(&self.file, |state| {
            if std::mem::take(&mut state.was_damaged) {
                let warning = "This session's file was damaged, as by a power cut, so the command \
                    began with none of its directory, variables and functions.";
                self.warnings.push(warning.to_owned());
            }
            // The file is never synced, so a power cut can leave an older one that is whole.
            let boot = &host::tag()[host::MACHINE_DIGITS..];
            if state.boot.replace(boot.to_owned()).is_some_and(|last| last != boot) {
                let warning = "The machine has restarted since this session's last command. If it \
                    lost power, the session may lack its last changes of directory and variables.";
                self.warnings.push(warning.to_owned());
            }
            std::mem::replace(&mut state.unkept, own.into_iter().collect())
        });
        for Unkept { command, fate, .. } in earlier.unwrap_or_default() {
            self.warnings.push(format!(
                "This command began without any change of directory or variables by {command:?}, \
                 which {}.",
                fate.as_deref().unwrap_or("had not ended")
            ));
        }
    }

    /// Nothing else that this runner starts may have the descriptor. Returns the warnings for the
    /// record of the start.
    pub fn program_started(&mut self) -> Vec<String> {
        self.reports.iter_mut().for_each(ReportFile::stop_passing_on);
        self.warnings.clone()
    }

    /// Stores what the command changed, unless it was we who ended it. What a later command
    /// has changed while it ran stays as that one left it.
    pub fn conclude(self, inherited: &[u8], ended: &mut Ended) {
        ended.warnings.extend_from_slice(&self.warnings);
        if let Err(cause) = self.store(inherited, ended) {
            ended
                .warnings
                .push(format!("The session has not kept this command's changes: {cause}."));
        }
    }

    fn store(&self, inherited: &[u8], ended: &mut Ended) -> io::Result<()> {
        let bytes = self.reports.as_ref().map(ReportFile::read).transpose()?;
        let reports = bytes.as_deref().and_then(Reports::parse);
        if reports.as_ref().is_some_and(|reports| reports.outlived_program) {
            ended.warnings.extend(about_exit_code(ended));
        }

        let Some(found) = &self.found else { return Ok(()) };
        let fate = match ended.outcome {
            Outcome::Exited | Outcome::Crashed | Outcome::Killed => None,
            Outcome::Timeout => Some("timed out"),
            _ => Some("was stopped"),
        };
        if let Some(fate) = fate {
            return self.discard(reports.as_ref(), fate);
        }

        let was_given_cwd = self.spec.cwd_in_session.as_ref().is_none_or(|cwd| !cwd.0.is_empty());
        let author =
            Author { found, began_us: self.began_us, rights: Rights::of(&self.spec), inherited };
        let warnings = State::update(&self.file, |state| {
            state.unkept.retain(|other| other.began_us != self.began_us);
            let Some(reports) = &reports else {
                if let Some(directory) = self.spec.directory().filter(|_| was_given_cwd) {
                    self.settle_in(&directory.0, true, found, state);
                }
                return Vec::new();
            };
            let has_moved = match self.is_adrift {
                true => reports.has_left_deleted,
                false => was_given_cwd || reports.first.directory != reports.last.directory,
            };
            self.settle_in(reports.last.directory, has_moved, found, state);
            changes::apply(reports, &author, state)
        })?;
        ended.warnings.extend(warnings);

        match reports {
            None if self.may_change => {
                return Err(io::Error::other("its shell made no report, which takes bash"));
            }
            Some(reports) if self.may_change && !reports.is_complete => {
                let warning = "The session may lack this command's last changes: its shell ended \
                    without reporting them. Repeat any cd or assignment that you need.";
                ended.warnings.push(warning.to_owned());
            }
            _ => {}
        }
        Ok(())
    }

    /// For a command that did not end by itself. It is an error if that loses a change.
    fn discard(&self, reports: Option<&Reports>, fate: &str) -> io::Result<()> {
        let has_lost = reports.is_some_and(|reports| {
            changes::has_any(reports) || self.may_change && !reports.is_complete
        });
        State::update(&self.file, |state| {
            state.unkept.retain(|other| has_lost || other.began_us != self.began_us);
            let own = state.unkept.iter_mut().filter(|other| other.began_us == self.began_us);
            own.for_each(|own| own.fate = Some(fate.to_owned()));
        })?;
        if has_lost { Err(io::Error::other(format!("it {fate}"))) } else { Ok(()) }
    }

    /// The first command to end sets the directory whether or not it has moved.
    fn settle_in(&self, directory: &[u8], has_moved: bool, found: &State, state: &mut State) {
        let moves = has_moved && state.claim(state::DIRECTORY, found, self.began_us);
        if (moves || state.cwd.is_none()) && directory.starts_with(b"/") {
            let name = OsText(directory.to_vec());
            let real = name.as_path().canonicalize();
            state.cwd = Some(real.map_or_else(|_| name.clone(), |real| real.as_path().into()));
            state.pwd = Some(name).filter(|name| Some(name) != state.cwd.as_ref());
        }
        let has_own_root = moves && self.spec.start_in.is_none();
        if self.spec.is_sandboxed() && (has_own_root || state.root.is_none()) {
            state.root = self.spec.cwd.clone();
        }
    }
}

/// Where bash had to wait for the last program, a signal that ended it shows only in the code.
fn about_exit_code(ended: &Ended) -> Option<String> {
    let code = ended.exit_code.filter(|code| (129..160).contains(code))?;
    let signal = signal::name(code - 128);
    Some(format!("Exit code {code} is how bash reports that {signal} ended the last program."))
}
