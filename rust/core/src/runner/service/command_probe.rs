//! A `ready_command`, a `health_command` or a `stop_command`.
//!
//! It must not join the run's tree, or having no children would prove nothing. So a copy of the
//! runner, which is no child of ours, runs it and answers for its descendants.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use super::Finding;
use crate::os_text::OsText;
use crate::runner::context::RunnerContext;
use crate::runner::ending::tree::{Remains, Tree};
use crate::runner::io::streams;
use crate::runner::session;
use crate::runner::start::{confining, program};
use crate::runner::work::Work;
use crate::spec::RunSpec;
use crate::store::record::clip;
use crate::sys::poll::Poll;
use crate::sys::reap::Exit;
use crate::sys::signal::{self, Inbox};
use crate::sys::{daemon, fifo, sibling};

/// How long we wait for a cancelled command to be gone. Its supervisor goes on trying after that.
const PATIENCE: Duration = Duration::from_secs(2);
const KEPT_OUTPUT_BYTES: usize = 1024;
const PASSED: &str = "passed";

pub struct CommandProbe {
    /// Closing it, as our death would, ends the command.
    cancel: Option<OwnedFd>,
    /// At its end of file, nothing of the command is left.
    report: File,
    text: String,
    pub until: Instant,
}

impl CommandProbe {
    pub fn start(
        command: &OsText,
        work: &Work,
        runner: &RunnerContext,
        until: Instant,
    ) -> io::Result<Self> {
        let (cancelled, cancel) = fifo::pipe()?;
        let (report, reporter) = streams::output_pipe()?;
        let reporter = File::from(reporter);
        let mut kept = vec![cancelled.as_fd(), reporter.as_fd()];
        kept.extend(runner.confinement.iter().flat_map(|it| it.descriptors()));
        sibling::spawn(&kept, runner.args.keeper_args.whole_tree, || {
            let spec = RunSpec {
                argv: None,
                command: Some(command.clone()),
                stdin: None,
                ..work.spec.clone()
            };
            let inherited = confining::inherited(runner, work);
            let environment = session::environment(&runner.home, &spec, &inherited);
            let finding = run(&spec, &environment, runner, &cancelled)
                .unwrap_or_else(|cause| Err(format!("could not be run: {cause}")));
            // Nobody listens if the runner has died.
            let _ = (&reporter).write_all(finding.err().as_deref().unwrap_or(PASSED).as_bytes());
        })?;
        Ok(Self { cancel: Some(cancel), report: report.into(), text: String::new(), until })
    }

    /// None while it is still going.
    pub fn finding(&mut self) -> Option<Finding> {
        if self.report.read_to_string(&mut self.text).is_err() {
            return (Instant::now() >= self.until).then(|| Err("did not end in time".to_owned()));
        }
        Some(match self.text.as_str() {
            PASSED => Ok(()),
            "" => Err("was killed".to_owned()),
            reason => Err(reason.to_owned()),
        })
    }
}

impl AsFd for CommandProbe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.report.as_fd()
    }
}

impl Drop for CommandProbe {
    fn drop(&mut self) {
        self.cancel = None;
        let until = Instant::now() + PATIENCE;
        while self.report.read_to_end(&mut Vec::new()).is_err() && Instant::now() < until {
            let mut poll = Poll::new();
            poll.readable((), &self.report);
            poll.wait(Some(until)).for_each(drop);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Wake {
    Cancelled,
    Other,
}

/// Runs in the copy. Returns when the command's whole tree is gone.
fn run(
    spec: &RunSpec,
    environment: &[u8],
    runner: &RunnerContext,
    cancelled: &OwnedFd,
) -> io::Result<Finding> {
    let (inbox, whole_tree) = (Inbox::install()?, runner.args.keeper_args.whole_tree);
    if whole_tree {
        daemon::adopt_orphans()?;
    }
    let null = File::open("/dev/null")?;
    let (output, far_end) = streams::output_pipe()?;
    let stdio = [null.as_fd(), far_end.as_fd(), far_end.as_fd()];
    let leader = match program::start(spec, environment, stdio, &[], runner) {
        Ok(started) => started,
        Err(failure) => {
            let reason = program::explain(failure, spec).error.unwrap_or_default();
            return Ok(Err(format!("could not be run: {reason}")));
        }
    };

    let (mut tree, output) = (Tree::new(leader, whole_tree), File::from(output));
    let (mut printed, mut is_killing) = (Vec::new(), false);
    while tree.remains == Remains::Some {
        let mut poll = Poll::new();
        poll.readable(Wake::Other, &inbox);
        poll.readable(Wake::Other, &output);
        if !is_killing {
            poll.readable(Wake::Cancelled, cancelled);
        }
        let is_cancelled = poll.wait(tree.sweep_at).any(|wake| wake == Wake::Cancelled);

        inbox.clear();
        tree.collect();
        // It ends in `WouldBlock`, having kept what was read.
        let _ = (&output).take(1 << 16).read_to_end(&mut printed);
        printed.drain(..printed.len().saturating_sub(KEPT_OUTPUT_BYTES));

        if tree.remains == Remains::Some && !is_killing && (is_cancelled || tree.exit.is_some()) {
            is_killing = true;
            tree.kill();
        } else if tree.sweep_at.is_some_and(|at| at <= Instant::now()) {
            tree.sweep();
        }
    }

    let ending = match tree.exit {
        Some(Exit::Code(0)) => return Ok(Ok(())),
        Some(Exit::Code(code)) => format!("exited with code {code}"),
        Some(Exit::Signal(number)) => format!("was ended by {}", signal::name(number)),
        None => "could not be ended".to_owned(),
    };
    Ok(Err(match String::from_utf8_lossy(&printed).trim().lines().last() {
        Some(line) => format!("{ending} ({})", clip(line)),
        None => ending,
    }))
}
