//! From a request to an `execve`: the arguments, the environment and the search for the program.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::protocol::RunnerArgs;
use crate::spec::{RunSpec, Stdin};
use crate::status::Outcome;
use crate::store::record::{Ended, clip};
use crate::sys::signal::Child;
use crate::sys::spawn::{self, Failure, Launch, SpawnStep};

/// Failures to start that say nothing of the program, and that may pass when another one ends.
pub const SHORTAGES: [i32; 2] = [libc::EAGAIN, libc::ENFILE];
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

pub fn start(
    spec: &RunSpec,
    inherited: &[u8],
    stdio: [BorrowedFd; 3],
    args: &RunnerArgs,
) -> Result<(Child, Option<OwnedFd>), Failure> {
    let text = |bytes: &[u8]| CString::new(bytes).map_err(io::Error::from);
    let directory = text(spec.cwd.as_ref().map_or(b"/", |cwd| &cwd.0))?;
    let mut environment =
        if spec.clear_env == Some(true) { Vec::new() } else { entries(inherited) };
    let mut overrides = Vec::new();
    if variable(&environment, b"PWD")
        .is_some_and(|pwd| !is_same_directory(pwd, directory.to_bytes()))
    {
        overrides.push(text(&[b"PWD=", directory.to_bytes()].concat())?);
    }
    for entry in &spec.env {
        overrides.push(text(&entry.0)?);
    }
    for entry in &overrides {
        let name =
            entry.to_bytes().split_inclusive(|&byte| byte == b'=').next().unwrap_or_default();
        environment.retain(|other| !other.to_bytes().starts_with(name));
        environment.push(entry);
    }

    let words = match (&spec.argv, &spec.command) {
        (Some(argv), _) => argv.iter().map(|word| word.0.clone()).collect(),
        (None, command) => {
            shell_words(command.as_ref().map_or(b"", |command| &command.0), inherited)
        }
    };
    let program = words.first().map_or(&[][..], Vec::as_slice);
    let paths = candidates(program, variable(&environment, b"PATH").unwrap_or(DEFAULT_PATH));
    let launch = Launch {
        candidates: &paths.iter().map(|path| text(path)).collect::<io::Result<Vec<_>>>()?,
        argv: &words.iter().map(|word| text(word)).collect::<io::Result<Vec<_>>>()?,
        environment: &environment,
        directory: &directory,
        stdio,
        controlling_terminal: spec.stdin == Some(Stdin::Pty),
        no_network: spec.no_network == Some(true),
        limits: &args.caller_limits,
    };
    spawn::spawn(&launch, args.keeper_args.whole_tree)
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

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn is_same_directory(one: &[u8], other: &[u8]) -> bool {
    let identity = |path| as_path(path).metadata().ok().map(|found| (found.dev(), found.ino()));
    one == other || identity(one) == identity(other)
}

fn candidates(program: &[u8], search_path: &[u8]) -> Vec<Vec<u8>> {
    if program.contains(&b'/') || program.is_empty() {
        return vec![program.to_vec()];
    }
    let within = |directory: &[u8]| {
        [if directory.is_empty() { b"." } else { directory }, b"/", program].concat()
    };
    search_path.split(|&byte| byte == b':').map(within).collect()
}

/// The shell is not looked for on the run's own `PATH`, which may be empty or anything.
fn shell_words(command: &[u8], inherited: &[u8]) -> Vec<Vec<u8>> {
    let exists = |path: &Vec<u8>| path.starts_with(b"/") && as_path(path).is_file();
    let bash = candidates(b"bash", b"/bin:/usr/bin").into_iter().find(exists).or_else(|| {
        candidates(b"bash", variable(&entries(inherited), b"PATH")?).into_iter().find(exists)
    });
    let mut words =
        bash.map_or_else(|| vec![b"/bin/sh".to_vec()], |bash| vec![bash, b"--norc".to_vec()]);
    words.push(b"-c".to_vec());
    if matches!(command.first(), Some(b'-' | b'+')) {
        words.push(b"--".to_vec());
    }
    words.push(command.to_vec());
    words
}

pub fn explain(failure: Failure, spec: &RunSpec) -> Ended {
    let reason = io::Error::from_raw_os_error(failure.errno);
    let show = |bytes: &[u8]| clip(&String::from_utf8_lossy(bytes));
    let program = spec.argv.iter().flatten().next().map_or(&b"the shell"[..], |word| &word.0);
    let cwd = spec.cwd.clone().unwrap_or_default();
    let message = match (failure.step, failure.errno) {
        (SpawnStep::EnterDirectory, _) => {
            format!("cannot enter the directory {}: {reason}", show(&cwd.0))
        }
        (SpawnStep::Prepare, _) => format!("cannot start {}: {reason}", show(program)),
        (SpawnStep::Execute, errno) => {
            let advice = match errno {
                libc::ENOENT if !program.contains(&b'/') && program.contains(&b' ') => {
                    "; argv takes one word an item, and a whole line goes in command"
                }
                libc::ENOENT if !program.contains(&b'/') => "; it was looked for on the run's PATH",
                libc::ENOENT if cwd.as_path().join(as_path(program)).exists() => {
                    "; the file exists, so the interpreter that it names does not"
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
