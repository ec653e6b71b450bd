//! A runner: a single-threaded subreaper that supervises one run at a time.
//!
//! Every orphan of the run becomes its child, so having no children proves that the tree is
//! empty. Only then does it take another run.

mod accept;
mod context;
mod first_signal;
mod gate;
mod handover;
mod lifecycle;
mod linger;
mod program;
mod sampler;
mod streams;
mod supervise;
mod terminal;
mod tree;

use std::fs::File;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;

use self::accept::Acceptance;
use self::context::RunnerContext;
use self::handover::Handover;
use self::streams::Streams;
use crate::error::{Code, Context};
use crate::protocol::{Assignment, BatchContext, Job, Report, ToRunner};
use crate::spec::RunSpec;
use crate::status::{Outcome, Tally};
use crate::store::address::{Address, Seat};
use crate::store::control::Bells;
use crate::store::output::{self, OutputFile};
use crate::store::record::{self, Ended, Event, Line};
use crate::store::roster::{Activity, Row};
use crate::store::{plan, run};
use crate::sys::channel::Frame;
use crate::sys::file;
use crate::task_ring::TaskRing;
use crate::{Error, Result};

/// One attempt of a run or a task.
struct Work<'a> {
    row: Row,
    workspace: &'a str,
    spec: &'a RunSpec,
    /// The caller's, as entries that each end in NUL.
    environment: &'a [u8],
    /// The run's record or the batch's journal.
    log: &'a File,
    /// What has been stored there about this attempt.
    stored: Vec<Event>,
    outputs: &'a mut [OutputFile; 2],
    /// A foreground caller's standard input, and pipes for a copy of all output.
    foreground: Option<[OwnedFd; 3]>,
    spool: bool,
}

impl Work<'_> {
    fn record(&mut self, event: Event) -> std::io::Result<()> {
        let Address { task, attempt, .. } = self.row.address;
        let line = Line { task, attempt, event };
        record::append(self.log, std::slice::from_ref(&line))?;
        self.stored.push(line.event);
        Ok(())
    }
}

/// What the one who asked for the work is told before it ends.
#[derive(Clone, Copy, PartialEq)]
enum Milestone {
    Queued,
    Started,
}

/// How an attempt ended, and what remains to be done once that is stored.
struct Conclusion {
    ended: Ended,
    stop_seen: bool,
    /// Processes that we may not signal remain, so this runner can prove nothing any more.
    has_unkillable: bool,
    /// Closing them can wait until the result has been reported.
    streams: Option<Streams>,
    handover: Option<Box<Handover>>,
}

impl From<Ended> for Conclusion {
    fn from(ended: Ended) -> Self {
        Self { ended, stop_seen: false, has_unkillable: false, streams: None, handover: None }
    }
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
            (ToRunner::Run(job), _) => run_job(&mut runner, &job, &body, descriptors),
            (ToRunner::Join(context), _) => {
                match Batch::join(&runner, *context, body, descriptors.first()) {
                    Ok(joined) => batch.replace(joined).is_none(),
                    Err(error) => {
                        runner.report(&Report::Refused(error));
                        false
                    }
                }
            }
            (ToRunner::Task(assignment), Some(batch)) => batch.run_tasks(&mut runner, assignment),
            // Meant for a task that has just ended.
            (ToRunner::Control { .. } | ToRunner::Task(_), _) => true,
        };
        if !reusable {
            break;
        }
    }
    Ok(())
}

fn carry_out(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Conclusion {
    if work.spec.ends_with_owner() && runner.owner_is_gone() {
        return Ended::unstarted(Outcome::Stopped, None).into();
    }
    if work.row.activity == Activity::Queued
        && let Some(ended) = gate::wait_turn(runner, work, reached)
    {
        return ended.into();
    }
    supervise::run(runner, work, reached)
}

/// Returns whether the runner can take another run.
fn run_job(
    runner: &mut RunnerContext,
    job: &Job,
    environment: &[u8],
    descriptors: Vec<OwnedFd>,
) -> bool {
    let (row, log, first) = match accept::accept(runner, job) {
        Ok(Acceptance::New { row, log, first }) => (row, log, first),
        other => {
            let cleared = runner.vacate();
            runner.bells.state_changed();
            runner.report(&match other {
                Ok(Acceptance::Existing(run_id)) => Report::Accepted(run_id),
                Ok(Acceptance::New { .. }) => unreachable!("matched above"),
                Err(error) => Report::Refused(error),
            });
            runner.report(&Report::Idle);
            return cleared;
        }
    };
    let path = |stream| output::stream_path(&runner.home, &row.address, &runner.seat, stream);
    let mut outputs = [0, 1].map(|stream| OutputFile::new(path(stream), 0));
    let mut work = Work {
        row,
        workspace: &job.place.workspace,
        spec: &job.spec,
        environment,
        log: &log,
        stored: vec![*first],
        outputs: &mut outputs,
        foreground: descriptors.try_into().ok(),
        spool: job.spool,
    };
    let mut reply = Some(Report::Taken(runner.seat.clone()));
    let mut answer = |runner: &RunnerContext| {
        if let Some(reply) = reply.take() {
            runner.report(&reply);
        }
    };
    let conclusion = carry_out(runner, &mut work, &mut |runner, milestone| {
        answer(runner);
        if milestone == Milestone::Started {
            runner.bells.state_changed();
        }
    });
    // If this fails, the run reads as lost once the seat is vacated.
    let _ = work.record(Event::Ended(conclusion.ended));
    if let Some(handover) = conclusion.handover {
        handover.complete(runner, work);
        return false;
    }

    let is_vacated = runner.vacate();
    let owes_output = conclusion.streams.as_ref().is_some_and(Streams::has_unsent);
    let reusable = is_vacated && !conclusion.has_unkillable && !owes_output && runner.is_sound();
    answer(runner);
    if reusable {
        let attempt = run::from_events(&job.run_id, work.stored).filter(|run| run.ended.is_some());
        let status = attempt.and_then(|attempt| attempt.status(&runner.home).ok());
        let json = status.and_then(|status| serde_json::to_vec(&status).ok());
        runner.report_with(&Report::Idle, &json.unwrap_or_default());
    }
    runner.bells.state_changed();
    for tee in conclusion.streams.into_iter().flat_map(Streams::into_unsent) {
        tee.flush(&runner.inbox);
    }
    let missing = runner.spare_pipes.len()..2;
    runner.spare_pipes.extend(missing.filter_map(|_| streams::output_pipe().ok()));
    reusable
}

/// What a runner keeps open between the tasks of one batch.
struct Batch {
    context: BatchContext,
    environment: Vec<u8>,
    plan: File,
    journal: File,
    outputs: [OutputFile; 2],
    keeper_bells: Bells,
    ring: Option<TaskRing>,
}

impl Batch {
    fn join(
        runner: &RunnerContext,
        context: BatchContext,
        environment: Vec<u8>,
        ring: Option<&OwnedFd>,
    ) -> Result<Self> {
        let directory = runner.home.batch(&context.batch_id);
        let any_task = Address { id: context.batch_id.clone(), task: Some(0), attempt: 1 };
        let outputs = [0, 1].map(|stream| {
            let path = output::stream_path(&runner.home, &any_task, &runner.seat, stream);
            // An earlier runner may have had this seat.
            let end = path.metadata().map_or(0, |metadata| metadata.len());
            OutputFile::new(path, end)
        });
        let journal = directory.journal();
        Ok(Self {
            plan: File::open(directory.plan()).at("open", &directory.plan())?,
            journal: file::private().append(true).open(&journal).at("open", &journal)?,
            keeper_bells: Bells::of(&runner.home, &Seat::of_keeper(&runner.seat.keeper))?,
            ring: ring.and_then(|memory| TaskRing::open(memory).ok()),
            context,
            environment,
            outputs,
        })
    }

    /// Runs this task and any that it can claim next. Returns whether it can take another.
    fn run_tasks(&mut self, runner: &mut RunnerContext, mut assignment: Assignment) -> bool {
        loop {
            match self.run_task(runner, assignment) {
                Continue(next) => assignment = next,
                Break(reusable) => return reusable,
            }
        }
    }

    fn run_task(
        &mut self,
        runner: &mut RunnerContext,
        assignment: Assignment,
    ) -> ControlFlow<bool, Assignment> {
        let Assignment { task, attempt, line, may_retry, limited } = assignment;
        let address = Address { id: self.context.batch_id.clone(), task: Some(task), attempt };
        let prepared = plan::read_task(&self.plan, task, line).and_then(|spec| {
            Ok((
                spec.over(&self.context.defaults),
                runner.occupy(address, &self.context.workspace, limited)?,
            ))
        });
        let (spec, row) = match prepared {
            // Readers take a task that no row names for lost as soon as the keeper is dead.
            Ok(_) if !runner.keeper_is_alive() => return Break(false),
            Ok(prepared) => prepared,
            Err(error) => {
                runner.report(&Report::Refused(error));
                return Break(false);
            }
        };
        let mut work = Work {
            row,
            workspace: &self.context.workspace,
            spec: &spec,
            environment: &self.environment,
            log: &self.journal,
            stored: Vec::new(),
            outputs: &mut self.outputs,
            foreground: None,
            spool: self.context.spool,
        };

        let conclusion = carry_out(runner, &mut work, &mut |runner, milestone| {
            if limited && milestone == Milestone::Started {
                runner.report(&Report::Admitted);
                runner.bells.state_changed();
            }
            self.keeper_bells.progressed();
        });
        let Conclusion { mut ended, stop_seen, has_unkillable, handover, .. } = conclusion;
        if ended.errno.is_some_and(|errno| program::SHORTAGES.contains(&errno)) {
            // The task goes back into the queue, and our exit frees a process for it.
            runner.vacate();
            let cause = ended.error.unwrap_or_default();
            runner.report(&Report::Refused(Error::new(Code::LimitExceeded, cause, "")));
            return Break(false);
        }

        let failed = ended.tally() == Tally::Failed;
        ended.again = may_retry && failed && !stop_seen && runner.keeper_is_alive();
        let result = (ended.tally(), ended.again, ended.warnings.first().cloned());
        let (tally, again, warning) =
            work.record(Event::Ended(ended)).map_or((Tally::Lost, false, None), |()| result);
        if let Some(handover) = handover {
            runner.report(&Report::Done { tally, again, retiring: true, warning });
            handover.complete(runner, work);
            return Break(false);
        }

        let is_vacated = runner.vacate();
        // Unlike a client, a keeper has no better place for the work if our files have been deleted.
        let retiring = !is_vacated || has_unkillable || runner.inbox.told_to_quit();
        runner.bells.state_changed();
        // Before the report, so that the keeper never takes us for idle when we are not.
        let next = self
            .ring
            .filter(|_| !retiring && !again)
            .and_then(|ring| ring.claim(runner.seat.number));
        runner.report(&Report::Done { tally, again, retiring, warning });
        next.map_or(Break(!retiring), Continue)
    }
}
