//! A runner: a single-threaded subreaper that supervises one run at a time.
//!
//! Every orphan of the run becomes its child, so having no children proves that the tree is
//! empty. Only then does it take another run.

mod accept;
pub(crate) mod gate;
mod lifecycle;
mod program;
mod sampler;
mod station;
mod streams;
mod supervise;
mod terminal;
mod tree;

use std::fs::File;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;

use self::accept::Acceptance;
use self::station::Station;
use self::streams::Streams;
use crate::board::Board;
use crate::error::Context;
use crate::protocol::{Assignment, Job, Report, Shift, ToRunner};
use crate::spec::RunSpec;
use crate::status::{Outcome, Tally};
use crate::store::control::{Address, Bells};
use crate::store::output::{self, Volume};
use crate::store::record::{self, Ended, Event, Line};
use crate::store::roster::{Phase, Row, Seat};
use crate::store::{plan, run};
use crate::sys::channel::Frame;
use crate::sys::file;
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
    volumes: &'a mut [Volume; 2],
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
    haunted: bool,
    /// Closing them can wait until the result has been reported.
    streams: Option<Streams>,
}

impl From<Ended> for Conclusion {
    fn from(ended: Ended) -> Self {
        Self { ended, stop_seen: false, haunted: false, streams: None }
    }
}

/// The `runner` mode of the executable.
pub fn main(posting: &str) -> Result<()> {
    let posting =
        serde_json::from_str(posting).map_err(|cause| Error::invalid(cause.to_string(), ""))?;
    let mut station = Station::open(posting)?;
    let mut batch = None;
    while let Some(frame) = station.next_order() {
        let Frame { message, body, descriptors } = frame;
        let reusable = match (message, &mut batch) {
            (ToRunner::Expect(run_id), _) => {
                let record = accept::open_record(&station.home, &run_id).ok();
                station.expected = record.map(|record| (run_id, record));
                true
            }
            (ToRunner::Run(job), _) => run_job(&mut station, &job, &body, descriptors),
            (ToRunner::Join(shift), _) => {
                match Batch::join(&station, *shift, body, descriptors.first()) {
                    Ok(joined) => batch.replace(joined).is_none(),
                    Err(error) => {
                        station.report(&Report::Refused(error));
                        false
                    }
                }
            }
            (ToRunner::Task(assignment), Some(batch)) => batch.run_tasks(&mut station, assignment),
            // Meant for a task that has just ended.
            (ToRunner::Control { .. } | ToRunner::Task(_), _) => true,
        };
        if !reusable {
            break;
        }
    }
    Ok(())
}

fn conduct(
    station: &mut Station,
    work: &mut Work,
    reached: &mut dyn FnMut(&Station, Milestone),
) -> Conclusion {
    if work.spec.ends_with_owner() && station.owner_is_gone() {
        return Ended::unstarted(Outcome::Stopped, None).into();
    }
    if work.row.phase == Phase::Queued
        && let Some(ended) = gate::wait_turn(station, work, reached)
    {
        return ended.into();
    }
    supervise::run(station, work, reached)
}

/// Returns whether the runner can take another run.
fn run_job(
    station: &mut Station,
    job: &Job,
    environment: &[u8],
    descriptors: Vec<OwnedFd>,
) -> bool {
    let (row, log, first) = match accept::accept(station, job) {
        Ok(Acceptance::New { row, log, first }) => (row, log, first),
        other => {
            let cleared = station.vacate();
            station.bells.state_changed();
            station.report(&match other {
                Ok(Acceptance::Existing(run_id)) => Report::Accepted(run_id),
                Ok(Acceptance::New { .. }) => unreachable!("matched above"),
                Err(error) => Report::Refused(error),
            });
            station.report(&Report::Idle);
            return cleared;
        }
    };
    let path = |stream| output::stream_path(&station.home, &row.address, &station.seat, stream);
    let mut volumes = [0, 1].map(|stream| Volume::new(path(stream), 0));
    let mut work = Work {
        row,
        workspace: &job.place.workspace,
        spec: &job.spec,
        environment,
        log: &log,
        stored: vec![*first],
        volumes: &mut volumes,
        foreground: descriptors.try_into().ok(),
        spool: job.spool,
    };
    let mut reply = Some(Report::Taken(station.seat.clone()));
    let mut answer =
        |station: &Station| reply.take().iter().for_each(|reply| station.report(reply));
    let conclusion = conduct(station, &mut work, &mut |station, milestone| {
        answer(station);
        if milestone == Milestone::Started {
            station.bells.state_changed();
        }
    });
    // If this fails, the run reads as lost once the seat is vacated.
    let _ = work.record(Event::Ended(conclusion.ended));
    let owes_output = conclusion.streams.as_ref().is_some_and(Streams::has_unsent);
    let reusable = station.vacate() && !conclusion.haunted && !owes_output && station.is_sound();
    answer(station);
    if reusable {
        let attempt = run::from_events(&job.run_id, work.stored).filter(|run| run.ended.is_some());
        let status = attempt.and_then(|attempt| attempt.status(&station.home).ok());
        let json = status.and_then(|status| serde_json::to_vec(&status).ok());
        station.report_with(&Report::Idle, &json.unwrap_or_default());
    }
    station.bells.state_changed();
    for tee in conclusion.streams.into_iter().flat_map(Streams::into_unsent) {
        tee.flush(&station.inbox);
    }
    let missing = station.spare_pipes.len()..2;
    station.spare_pipes.extend(missing.filter_map(|_| streams::output_pipe().ok()));
    reusable
}

/// What a runner keeps open between the tasks of one batch.
struct Batch {
    shift: Shift,
    environment: Vec<u8>,
    plan: File,
    journal: File,
    volumes: [Volume; 2],
    keeper_bells: Bells,
    board: Option<Board>,
}

impl Batch {
    fn join(
        station: &Station,
        shift: Shift,
        environment: Vec<u8>,
        board: Option<&OwnedFd>,
    ) -> Result<Self> {
        let directory = station.home.batch(&shift.batch_id);
        let any_task = Address { id: shift.batch_id.clone(), task: Some(0), attempt: 1 };
        let volumes = [0, 1].map(|stream| {
            let path = output::stream_path(&station.home, &any_task, &station.seat, stream);
            // An earlier runner may have had this seat.
            let end = path.metadata().map_or(0, |metadata| metadata.len());
            Volume::new(path, end)
        });
        let journal = directory.journal();
        Ok(Self {
            plan: File::open(directory.plan()).at("open", &directory.plan())?,
            journal: file::private().append(true).open(&journal).at("open", &journal)?,
            keeper_bells: Bells::of(&station.home, &Seat::of_keeper(&station.seat.keeper))?,
            board: board.and_then(|memory| Board::open(memory).ok()),
            shift,
            environment,
            volumes,
        })
    }

    /// Runs this task and any that it can claim next. Returns whether it can take another.
    fn run_tasks(&mut self, station: &mut Station, mut assignment: Assignment) -> bool {
        loop {
            match self.run_task(station, assignment) {
                Continue(next) => assignment = next,
                Break(reusable) => return reusable,
            }
        }
    }

    fn run_task(
        &mut self,
        station: &mut Station,
        assignment: Assignment,
    ) -> ControlFlow<bool, Assignment> {
        let Assignment { task, attempt, line, may_retry, limited } = assignment;
        let address = Address { id: self.shift.batch_id.clone(), task: Some(task), attempt };
        let prepared = plan::read_task(&self.plan, task, line).and_then(|spec| {
            Ok((
                spec.over(&self.shift.defaults),
                station.occupy(address, &self.shift.workspace, limited)?,
            ))
        });
        let (spec, row) = match prepared {
            // Readers take a task that no row names for lost as soon as the keeper is dead.
            Ok(_) if !station.keeper_is_alive() => return Break(false),
            Ok(prepared) => prepared,
            Err(error) => {
                station.report(&Report::Refused(error));
                return Break(false);
            }
        };
        let mut work = Work {
            row,
            workspace: &self.shift.workspace,
            spec: &spec,
            environment: &self.environment,
            log: &self.journal,
            stored: Vec::new(),
            volumes: &mut self.volumes,
            foreground: None,
            spool: self.shift.spool,
        };

        let conclusion = conduct(station, &mut work, &mut |station, milestone| {
            if limited && milestone == Milestone::Started {
                station.report(&Report::Admitted);
                station.bells.state_changed();
            }
            self.keeper_bells.progressed();
        });
        let Conclusion { mut ended, stop_seen, haunted, .. } = conclusion;
        let failed = ended.tally() == Tally::Failed;
        ended.again = may_retry && failed && !stop_seen && station.keeper_is_alive();
        let result = (ended.tally(), ended.again);
        let (tally, again) =
            work.record(Event::Ended(ended)).map_or((Tally::Lost, false), |()| result);
        // Unlike a client, a keeper has no better place for the work if our files have been deleted.
        let retiring = !station.vacate() || haunted || station.inbox.told_to_quit();
        station.bells.state_changed();
        // Before the report, so that the keeper never takes us for idle when we are not.
        let next = self
            .board
            .filter(|_| !retiring && !again)
            .and_then(|board| board.claim(station.seat.number));
        station.report(&Report::Done { tally, again, retiring });
        next.map_or(Break(!retiring), Continue)
    }
}
