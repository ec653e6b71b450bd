//! Whether FIFOs tell one end that the other has closed, as bells need and not every kernel does.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::fifo;
use super::poll::{self, Poll};

/// `stuck` or `silent` makes listeners behave as on such a kernel, for the tests.
const SWITCH: &str = "RUNWARD_FORCE_FIFO";
/// A child that another thread has just forked may keep an end open for a moment.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HangUps {
    Reported,
    /// A listener is ready with no news, so sleeping on one would spin. So it is on gVisor.
    Stuck,
    /// A listener would sleep through the news.
    Silent,
}

/// The switch as an environment, for a keeper or a runner to inherit.
pub fn switch() -> Option<(&'static str, OsString)> {
    std::env::var_os(SWITCH).map(|value| (SWITCH, value))
}

/// A descriptor that should turn ready when a writer next comes and goes.
pub fn listen(path: &Path) -> io::Result<File> {
    let listener = fifo::open_reader(path)?;
    match switch() {
        Some((_, mode)) if mode == "stuck" => Ok(fifo::pipe()?.0.into()),
        Some((_, mode)) if mode == "silent" => fifo::open_both(path),
        _ => Ok(listener),
    }
}

/// What the first probe found, in this process. Unlike a lock, these are safe across a fork.
static IS_PROBED: AtomicBool = AtomicBool::new(ARE_KNOWN_SILENT);
static ARE_UNRELIABLE: AtomicBool = AtomicBool::new(ARE_KNOWN_SILENT);
/// On macOS a probe would only cost each process its [`PATIENCE`].
const ARE_KNOWN_SILENT: bool = cfg!(target_os = "macos");

pub fn are_unreliable() -> bool {
    ARE_UNRELIABLE.load(Ordering::SeqCst)
}

/// Fails unless hang-ups are known to be reported. The first call probes in `directory`.
pub fn require(directory: &Path) -> io::Result<()> {
    if !IS_PROBED.load(Ordering::SeqCst) {
        ARE_UNRELIABLE.store(probe(directory)? != HangUps::Reported, Ordering::SeqCst);
        IS_PROBED.store(true, Ordering::SeqCst);
    }
    if are_unreliable() { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
}

/// Tries a FIFO of its own in `directory`.
pub fn probe(directory: &Path) -> io::Result<HangUps> {
    let name = super::random::number()?;
    let path = directory.join(format!("{name:x}.probe"));
    fifo::make(&path)?;
    let found = try_out(&path);
    // Should this fail, pruning removes it with its directory.
    let _ = std::fs::remove_file(&path);
    found
}

fn try_out(path: &Path) -> io::Result<HangUps> {
    let first = listen(path)?;
    if poll::is_readable(&first) {
        return Ok(HangUps::Stuck);
    }
    drop(fifo::open_writer(path)?);
    if !turns_ready(&first) {
        return Ok(HangUps::Silent);
    }

    // One who comes after a ring must not hear it.
    let second = listen(path)?;
    if poll::is_readable(&second) {
        return Ok(HangUps::Stuck);
    }

    // A writer is told that the last reader has gone, which is how a runner's death is noticed.
    let writer = fifo::open_writer(path)?;
    if poll::is_readable(&writer) {
        return Ok(HangUps::Stuck);
    }
    drop((first, second));
    Ok(if turns_ready(&writer) { HangUps::Reported } else { HangUps::Silent })
}

fn turns_ready(end: &File) -> bool {
    let mut poll = Poll::new();
    poll.readable((), end);
    poll.wait(Some(Instant::now() + PATIENCE)).next().is_some()
}
