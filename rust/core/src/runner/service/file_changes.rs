//! A watched run's use of its [`FileWatch`], which the runner holds through all its attempts.

use crate::file_watch::{FileWatch, Surroundings};
use crate::runner::context::RunnerContext;
use crate::runner::work::Work;
use crate::spec::Stdin;
use crate::status::Outcome;
use crate::store::record::{Ended, Event};
use crate::sys::processes::{self, Process};

/// Comes before each start, so that no edit falls between the program's reading and our watching.
/// Returns None when the work may start, or else how it ended without starting.
pub fn prepare(runner: &mut RunnerContext, work: &mut Work) -> Option<Ended> {
    let cwd = work.spec.directory().filter(|_| work.spec.watches())?.as_path();
    let place =
        Surroundings { cwd, environment: work.environment, state_directory: runner.home.root() };
    match FileWatch::prepare(&mut runner.file_watch, work.spec, &place) {
        Ok(()) => {
            record_warnings(runner, work);
            None
        }
        Err(message) => Some(Ended::unstarted(Outcome::ExecFailed, Some(message))),
    }
}

/// Says what has changed, once a burst is over. `members` lists the tree, if there is one.
pub fn take(
    runner: &mut RunnerContext,
    work: &mut Work,
    members: impl Fn() -> Vec<Process>,
) -> Option<String> {
    let change =
        runner.file_watch.as_mut()?.take_change(|| written_besides_output(work, &members()));
    record_warnings(runner, work);
    change
}

/// The kernel's counts include the children that each process has reaped.
fn written_besides_output(work: &Work, members: &[Process]) -> Option<u64> {
    // A terminal adds to the output, which would hide a small write.
    if members.is_empty() || work.spec.stdin == Some(Stdin::Pty) {
        return None;
    }
    let written = members.iter().map(|member| written_by(member.pid)).sum::<Option<u64>>()?;

    let earlier = work.stored.iter().rev().find_map(|line| match &line.event {
        Event::Started(started) => Some(started.printed_before.unwrap_or_default()),
        _ => None,
    })?;
    let printed: u64 = work.outputs.iter().map(|output| output.extent.produced).sum();
    written.checked_sub(printed.saturating_sub(earlier.iter().sum()))
}

fn written_by(pid: i32) -> Option<u64> {
    let mut buffer = [0; 256];
    let text =
        str::from_utf8(processes::read_small(&format!("/proc/{pid}/io"), &mut buffer)?).ok()?;
    text.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
}

fn record_warnings(runner: &mut RunnerContext, work: &mut Work) {
    for text in runner.file_watch.as_mut().map(|watch| watch.take_warnings()).unwrap_or_default() {
        // The run is supervised just the same if this cannot be stored.
        let _ = work.record(Event::Warned { text });
        runner.bells.state_changed();
    }
}
