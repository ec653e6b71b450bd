//! A single run, from the client's request to the report that the runner is idle again.

use std::borrow::Cow;
use std::os::fd::OwnedFd;

use super::context::RunnerContext;
use super::ending::conclusion::Conclusion;
use super::ending::kept;
use super::io::streams::Streams;
use super::service::attempts;
use super::start::accept::{self, Acceptance};
use super::start::attachments::Attachments;
use super::work::{Milestone, Work};
use crate::os_text::OsText;
use crate::protocol::{Job, Report};
use crate::spec::{Port, RunSpec};
use crate::store::address::{Address, Seat};
use crate::store::control::Bells;
use crate::store::output::{self, OutputFile};
use crate::store::record::{self, Event, Line};
use crate::store::roster::{Activity, Row};
use crate::store::run;
use crate::sys::fifo;

/// Returns whether the runner can take another run.
pub fn run(
    runner: &mut RunnerContext,
    job: &Job,
    environment: &[u8],
    mut descriptors: Vec<OwnedFd>,
) -> bool {
    let attachments = Attachments::of_job(job, &mut descriptors);
    let (row, mut log, first, port) = match accept::accept(runner, job, environment) {
        Ok(Acceptance::New { row, log, first, port }) => (row, log, first, port),
        other => {
            // The keeper has recorded this seat as the service's, so no other run may use it.
            let reusable = runner.vacate() && !job.spec.restarts();
            runner.bells.state_changed();
            runner.report(&match other {
                Ok(Acceptance::Existing(run_id)) => Report::Accepted(run_id),
                Ok(Acceptance::New { .. }) => unreachable!("matched above"),
                Err(error) => Report::Refused(error),
            });
            if reusable {
                runner.report(&Report::Idle);
            }
            return reusable;
        }
    };
    let mut outputs = output_files(runner, &row.address);
    let mut work = Work {
        row,
        workspace: &job.place.workspace,
        spec: &with_port(&job.spec, port),
        environment,
        log: &mut log,
        stored: vec![*first],
        attempt: 1,
        deadline_us: None,
        outputs: &mut outputs,
        foreground: descriptors.try_into().ok(),
        attachments: &attachments,
        spool: job.spool,
    };

    let mut reply = Some(Report::Taken(runner.seat.clone()));
    let conclusion = attempts::run_all(runner, &mut work, &mut |runner, milestone| {
        if let Some(reply) = reply.take() {
            runner.report(&reply);
        }
        if milestone == Milestone::Started {
            runner.bells.state_changed();
        }
    });
    finish(runner, work, conclusion, reply)
}

/// Like [`run`], for a run that has been accepted already. Its row is still in this seat.
#[inline(never)]
pub fn resume(
    runner: &mut RunnerContext,
    job: &Job,
    environment: &[u8],
    mut descriptors: Vec<OwnedFd>,
) -> bool {
    let attachments = Attachments::of_job(job, &mut descriptors);
    let bytes = std::fs::read(runner.home.run_record(&job.run_id)).unwrap_or_default();
    let (Some(mut found), Ok(Some(row)), Ok(mut log)) = (
        run::from_record(&job.run_id, &bytes),
        runner.roster.row(runner.seat.number),
        accept::open_record(&runner.home, &job.run_id),
    ) else {
        return false;
    };
    // A runner that died while it counted the others may have marked a slot that was not free.
    let has_started = found.started.is_some() || found.number() > 1;
    let had_slot = row.activity == Activity::Running;
    let activity = match (has_started, had_slot) {
        (true, _) => Activity::Running,
        (false, true) => Activity::Queued,
        (false, false) => Activity::Awaiting,
    };
    let row = Row { activity, pid: runner.pid, ..row };
    let _ = runner.roster.write(runner.seat.number, &row);
    // Waiters that saw the last runner die are listening to the keeper's bell, not ours.
    if let Ok(bells) = Bells::of(&runner.home, &Seat::of_keeper(&runner.seat.keeper)) {
        bells.state_changed();
    }

    let mut outputs = output_files(runner, &row.address);
    for output in &mut outputs {
        output.resume(&row.address, &job.spec);
    }
    let last_start = found.started.as_ref().or(found.history.earlier_start.as_ref());
    let mut work = Work {
        row,
        workspace: &job.place.workspace,
        spec: &with_port(&job.spec, found.request.port),
        environment,
        log: &mut log,
        stored: record::parse_all(&bytes).collect::<Vec<Line>>(),
        attempt: found.number(),
        deadline_us: last_start.and_then(|started| started.deadline_us),
        outputs: &mut outputs,
        foreground: descriptors.try_into().ok(),
        attachments: &attachments,
        spool: false,
    };
    // If its owner has ended meanwhile, it is taken up only to be stopped.
    found.history.stop_requested |= !runner.follow_named_owner(&job.spec).unwrap_or(false);
    let conclusion = attempts::resume(runner, &mut work, &found, had_slot);
    finish(runner, work, conclusion, None)
}

fn output_files(runner: &RunnerContext, address: &Address) -> [OutputFile; 2] {
    [0, 1].map(|stream| {
        OutputFile::new(output::stream_path(&runner.home, address, &runner.seat, stream), 0)
    })
}

fn with_port(spec: &RunSpec, port: Option<u16>) -> Cow<'_, RunSpec> {
    let Some(port) = port else { return Cow::Borrowed(spec) };
    let mut spec = RunSpec { port: Some(Port::Number(port)), ..spec.clone() };
    spec.env.push(OsText(format!("PORT={port}").into_bytes()));
    Cow::Owned(spec)
}

/// `reply` is the client's answer, if it has had none yet.
#[inline(never)]
fn finish(
    runner: &mut RunnerContext,
    mut work: Work,
    conclusion: Conclusion,
    reply: Option<Report>,
) -> bool {
    let for_shell = runner.serves_shell.then(|| Box::new(conclusion.ended.clone()));
    // If this fails, the run reads as lost once the seat is vacated.
    let _ = work.record(Event::Ended(conclusion.ended));
    if let Some(ended) = for_shell {
        runner.report(&Report::Ended(ended));
    }
    work.foreground = None;
    if let Some(handover) = conclusion.handover {
        kept::see_through(runner, *handover, work);
        return false;
    }

    let is_vacated = runner.vacate();
    let owes_output = conclusion.streams.as_ref().is_some_and(Streams::has_unsent);
    let is_spent = conclusion.has_unkillable || owes_output || work.spec.restarts();
    let reusable = is_vacated && !is_spent && !runner.serves_shell && runner.is_sound();
    if let Some(reply) = reply {
        runner.report(&reply);
    }
    if reusable {
        let attempt =
            run::from_lines(&work.row.address.id, work.stored).filter(|run| run.ended.is_some());
        let status = attempt.and_then(|attempt| attempt.status(&runner.home).ok());
        let json = status.and_then(|status| serde_json::to_vec(&status).ok());
        runner.report_with(&Report::Idle, &json.unwrap_or_default());
    }
    runner.bells.state_changed();
    // A caller may wait for the end before it reads the output. The shell waits for both.
    if !reusable && !runner.serves_shell {
        runner.hang_up();
    }

    for tee in conclusion.streams.into_iter().flat_map(Streams::into_unsent) {
        tee.flush(&runner.inbox);
    }
    if runner.serves_shell {
        runner.hang_up();
        return false;
    }

    let missing = runner.spare_pipes.len()..2;
    runner.spare_pipes.extend(missing.filter_map(|_| fifo::pipe().ok()));
    reusable
}
