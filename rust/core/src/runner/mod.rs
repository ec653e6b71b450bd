//! A runner: a single-threaded subreaper that supervises one run at a time.
//!
//! Every orphan of the run becomes its child, so having no children proves that the tree is
//! empty. Only then does it take another run.
//!
//! [`job`] takes a single run from a client, and [`tasks`] takes tasks from a batch's keeper. Each
//! attempt then passes through [`start`] and [`ending`], while [`io`] moves its input and output.
//! [`service`] adds restarts and checks, and [`session`] carries a shell's state between runs.
//! [`warm`] forks a Python task from a process that has done its imports.
//!
//! Each page of stack that a runner has ever touched stays in its memory. So large values that few
//! runs need are boxed, and `#[inline(never)]` keeps a large frame out of a caller that lasts.

mod context;
mod ending;
mod io;
mod job;
mod service;
mod session;
mod start;
mod tasks;
mod warm;
mod work;

use std::os::fd::OwnedFd;

use self::context::RunnerContext;
use self::start::accept;
use self::tasks::Batch;
use crate::protocol::{Report, RunnerArgs, ShellCommand, ToRunner};
use crate::store::troubles;
use crate::sys::channel::Frame;
use crate::sys::host;
use crate::{Error, Result};

/// The whole life of a runner that was forked for one command of `runward-shell`.
pub(crate) fn serve_shell(args: RunnerArgs, command: ShellCommand, owner: OwnedFd) {
    let ShellCommand { job, descriptors, link, signals, takes_terminal } = command;
    let mut runner = match RunnerContext::with(args, link.into(), owner) {
        Ok(runner) => runner,
        Err(error) => return troubles::note(error),
    };
    (runner.serves_shell, runner.gives_terminal) = (true, takes_terminal);
    runner.program_signals = signals;

    job::run(&mut runner, &job, &host::environment(), descriptors);
}

/// The `runner` mode of the executable.
pub fn main(args: &str) -> Result<()> {
    let args = serde_json::from_str(args).map_err(|cause| Error::invalid(cause.to_string(), ""))?;
    let mut runner = RunnerContext::open(args)?;
    let mut batch = None;
    while let Some(frame) = runner.next_order() {
        let Frame { message, body, descriptors } = frame;
        let reusable = match (message, &mut batch) {
            (ToRunner::Expect(run_id), _) => {
                let record = accept::open_record(&runner.home, &run_id).ok();
                runner.expected = record.map(|record| (run_id, record));
                true
            }
            (ToRunner::Run(job), _) => job::run(&mut runner, &job, &body, descriptors),
            (ToRunner::Resume(job), _) => job::resume(&mut runner, &job, &body, descriptors),
            (ToRunner::Join(context), _) => {
                match Batch::join(&mut runner, *context, body, descriptors.first()) {
                    Ok(joined) => batch.replace(joined).is_none(),
                    Err(error) => {
                        runner.report(&Report::Refused(error));
                        false
                    }
                }
            }
            (ToRunner::Task(assignment), Some(batch)) => {
                batch.run_tasks(&mut runner, assignment, &body)
            }
            // Meant for a task that has just ended.
            (ToRunner::Control { .. } | ToRunner::Task(_), _) => true,
        };
        if !reusable {
            break;
        }
    }

    match batch {
        Some(batch) if !runner.keeper_is_alive() => batch.sync_results(&runner),
        _ => Ok(()),
    }
}
