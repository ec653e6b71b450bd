//! From a request to an `execve`: the arguments, the environment and the search for the program.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::plain_command::{PlainCommand, as_path, is_same_directory};
use crate::os_text::OsText;
use crate::runner::context::RunnerContext;
use crate::sandbox::Confinement;
use crate::spec::{RunSpec, Stdin};
use crate::status::Outcome;
use crate::store::record::{Ended, clip};
use crate::sys::signal::Child;
use crate::sys::spawn::{self, Failure, Launch, SpawnStep};
use crate::sys::{memory, search_path};

/// Errors that mean a shortage on the machine. They may pass when another program ends.
pub const SHORTAGES: [i32; 2] = [libc::EAGAIN, libc::ENFILE];
/// Linux takes no argument of 128 KiB or more.
const MAX_WORD_BYTES: usize = (128 << 10) - 1;

/// The arguments of one `execve`, and the directory that it is made in.
pub struct Command<'a> {
    pub program: &'a Path,
    pub argv: &'a [CString],
    pub environment: &'a [&'a CStr],
    pub directory: &'a CStr,
}

pub fn start(
    spec: &RunSpec,
    inherited: &[u8],
    stdio: [BorrowedFd; 3],
    passed: &[(RawFd, OwnedFd)],
    runner: &RunnerContext,
) -> Result<Child, Failure> {
    resolve(spec, inherited, runner, |command| execute(command, spec, stdio, passed, runner))
}

/// Starts the command under the confinement and the limits of `spec`.
pub fn execute(
    command: &Command,
    spec: &RunSpec,
    stdio: [BorrowedFd; 3],
    passed: &[(RawFd, OwnedFd)],
    runner: &RunnerContext,
) -> Result<Child, Failure> {
    let (args, confinement) = (&runner.args, runner.confinement.as_ref());
    let launch = Launch {
        program: &text(command.program.as_os_str().as_bytes())?,
        argv: command.argv,
        environment: command.environment,
        directory: command.directory,
        stdio,
        passed,
        controlling_terminal: spec.stdin == Some(Stdin::Pty) || runner.gives_terminal,
        restrictions: confinement.map(|confinement| &confinement.restrictions),
        max_file_bytes: spec.max_file_bytes(),
        max_stack_bytes: spec.max_stack_bytes(),
        limits: &args.caller_limits,
        signals: runner.program_signals,
    };

    memory::forget_growth();
    match confinement.and_then(Confinement::broker) {
        Some(broker) => broker.spawn(&launch),
        None => spawn::spawn(&launch, args.keeper_args.whole_tree),
    }
}

fn text(bytes: &[u8]) -> io::Result<CString> {
    Ok(CString::new(bytes)?)
}

/// Gives `attempt` each command that the request may stand for, until one can be executed.
pub fn resolve<T>(
    spec: &RunSpec,
    inherited: &[u8],
    runner: &RunnerContext,
    attempt: impl Fn(&Command) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let confinement = runner.confinement.as_ref();
    let scratch = runner.scratch.directory();
    if spec.is_confined() != confinement.is_some() || spec.scratch() != scratch.is_some() {
        return Err(io::Error::from_raw_os_error(libc::EPERM).into());
    }

    let directory = scratch.or(spec.directory().map(OsText::as_path)).unwrap_or(Path::new("/"));
    let directory = text(directory.as_os_str().as_bytes())?;
    let of_sandbox = confinement.map_or(&[][..], Confinement::variables);
    let mut environment = entries(if spec.clear_env() { of_sandbox } else { inherited });
    let mut overrides = Vec::new();
    if variable(&environment, b"PWD")
        .is_some_and(|pwd| !is_same_directory(pwd, directory.to_bytes()))
    {
        overrides.push(text(&[b"PWD=", directory.to_bytes()].concat())?);
    }
    for entry in spec.variables() {
        overrides.push(text(&entry.0)?);
    }
    for entry in &overrides {
        let name =
            entry.to_bytes().split_inclusive(|&byte| byte == b'=').next().unwrap_or_default();
        environment.retain(|other| !other.to_bytes().starts_with(name));
        environment.push(entry);
    }

    let execute = |program: &Path, argv: &[CString], environment: &[&CStr]| {
        attempt(&Command { program, argv, environment, directory: &directory })
    };

    let place = as_path(directory.to_bytes());
    let command = spec.command.as_ref().filter(|_| spec.argv.is_none());
    if command.is_some() && variable(&environment, b"PATH").is_none() {
        environment.push(search_path::SHELL_DEFAULT);
    }
    if let Some(plain) = command.and_then(|line| PlainCommand::of(&line.0, &environment, place)) {
        match execute(&plain.program, &plain.argv, &plain.environment()) {
            // The shell tries next. It has its own error, and runs a script with no #! line.
            Err(Failure { step: SpawnStep::Execute, .. }) => {}
            result => return result,
        }
    }

    let words = match (&spec.argv, &spec.command) {
        (Some(argv), _) => argv.iter().map(|word| word.0.clone()).collect(),
        (None, command) => {
            shell_words(command.as_ref().map_or(b"", |command| &command.0), inherited)
        }
    };
    let argv = words.iter().map(|word| text(word)).collect::<io::Result<Vec<_>>>()?;
    let named = spec.executable.as_ref().map(|executable| &executable.0);
    let word = named.or(words.first()).map_or(&[][..], Vec::as_slice);
    let path = variable(&environment, b"PATH").unwrap_or(search_path::DEFAULT.as_bytes());
    search(word, path, place, |program| execute(program, &argv, &environment))
}

fn entries(mut block: &[u8]) -> Vec<&CStr> {
    let mut entries = Vec::with_capacity(128);
    while let Ok(entry) = CStr::from_bytes_until_nul(block) {
        block = &block[entry.count_bytes() + 1..];
        entries.push(entry);
    }
    entries
}

fn variable<'a>(environment: &[&'a CStr], name: &[u8]) -> Option<&'a [u8]> {
    environment.iter().find_map(|entry| entry.to_bytes().strip_prefix(name)?.strip_prefix(b"="))
}

/// Tries each program of that name on `path` until one executes, as `execvp` does.
fn search<T>(
    word: &[u8],
    path: &[u8],
    directory: &Path,
    execute: impl Fn(&Path) -> Result<T, Failure>,
) -> Result<T, Failure> {
    if word.contains(&b'/') {
        return execute(as_path(word));
    }
    let mut last_failure = None;
    for program in search_path::programs(word, path, directory) {
        match execute(&program) {
            // Its interpreter is missing, or may not be executed.
            Err(failure @ Failure { errno: libc::ENOENT | libc::EACCES, .. }) => {
                last_failure = Some(failure);
            }
            result => return result,
        }
    }
    if let Some(failure) = last_failure {
        return Err(failure);
    }

    // Nothing was found. Trying the likeliest path gives the reason:
    // no such directory, no such file, or no permission.
    let places = || search_path::places(word, path);
    let likeliest = places().find(|place| directory.join(place).exists());
    execute(&likeliest.or_else(|| places().next()).unwrap_or_default())
}

/// The shell is not looked for on the run's own `PATH`, which may be empty or anything.
fn shell_words(command: &[u8], inherited: &[u8]) -> Vec<Vec<u8>> {
    let bash_on =
        |path| search_path::places(b"bash", path).find(|it| it.is_absolute() && it.is_file());
    let bash =
        bash_on(b"/bin:/usr/bin").or_else(|| bash_on(variable(&entries(inherited), b"PATH")?));
    let mut words = match bash {
        Some(bash) => vec![bash.into_os_string().into_vec(), b"--norc".to_vec()],
        None => vec![b"/bin/sh".to_vec()],
    };
    words.push(b"-c".to_vec());

    if command.len() > MAX_WORD_BYTES {
        // The shell joins the parts, and forgets them before the command begins.
        let parts = split_for_arguments(command);
        let joined: String = (1..=parts.len()).map(|part| format!("${{{part}}}")).collect();
        words.push(format!("eval \"set --; {joined}\"").into_bytes());
        words.push(words[0].clone());
        words.extend(parts);
        return words;
    }

    if matches!(command.first(), Some(b'-' | b'+')) {
        words.push(b"--".to_vec());
    }
    words.push(command.to_vec());
    words
}

fn split_for_arguments(mut rest: &[u8]) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    while rest.len() > MAX_WORD_BYTES {
        let starts_a_character = |at: &usize| rest[*at] & 0xc0 != 0x80;
        let cut = (MAX_WORD_BYTES - 3..=MAX_WORD_BYTES)
            .rfind(starts_a_character)
            .unwrap_or(MAX_WORD_BYTES);
        parts.push(rest[..cut].to_vec());
        rest = &rest[cut..];
    }
    parts.push(rest.to_vec());
    parts
}

pub fn explain(failure: Failure, spec: &RunSpec) -> Ended {
    let reason = io::Error::from_raw_os_error(failure.errno);
    let show = |bytes: &[u8]| clip(&String::from_utf8_lossy(bytes));
    let first = spec.executable.iter().chain(spec.argv.iter().flatten()).next();
    let program = first.map_or(&b"the shell"[..], |word| &word.0);
    let cwd = spec.directory().cloned().unwrap_or_default();
    let message = match (failure.step, failure.errno) {
        (SpawnStep::EnterDirectory, _) if spec.scratch() => {
            format!("cannot enter its scratch directory: {reason}")
        }
        (SpawnStep::SizeStack, _) => format!(
            "cannot set max_stack_mb to {}: {reason}; `ulimit -Hs` shows the most that is allowed",
            spec.max_stack_mb.unwrap_or_default()
        ),
        (SpawnStep::EnterDirectory, _) => {
            format!("cannot enter the directory {}: {reason}", show(&cwd.0))
        }
        (SpawnStep::Prepare, libc::EBUSY) if spec.is_sandboxed() => {
            "cannot set up the sandbox: a process can have one seccomp listener, and another \
             sandbox around runward has it, or WSL2's mirrored networking does"
                .to_owned()
        }
        (SpawnStep::Prepare, _) => format!("cannot start {}: {reason}", show(program)),
        (SpawnStep::Execute, errno) => {
            let advice = match errno {
                libc::ENOENT if !program.contains(&b'/') && program.contains(&b' ') => {
                    "; argv takes one word an item, and a whole line goes in command"
                }
                libc::ENOENT if !program.contains(&b'/') => "; it was looked for on the run's PATH",
                libc::ENOENT if spec.scratch() && !program.starts_with(b"/") => {
                    "; with scratch, a relative path is taken from the scratch directory"
                }
                libc::ENOENT if cwd.as_path().join(as_path(program)).exists() => {
                    "; the file exists, so the interpreter that it names does not"
                }
                libc::E2BIG => {
                    "; pass long text as input or in a file, not as an argument or a variable"
                }
                libc::ENOEXEC => "; a script needs a #! line",
                _ => "",
            };
            format!("cannot execute {}: {reason}{advice}", show(program))
        }
    };
    // Only a missing program, and not a missing directory, is a shell's exit code 127.
    let is_told = failure.step == SpawnStep::Execute || SHORTAGES.contains(&failure.errno);
    let errno = is_told.then_some(failure.errno);
    Ended { errno, ..Ended::unstarted(Outcome::ExecFailed, Some(message)) }
}
