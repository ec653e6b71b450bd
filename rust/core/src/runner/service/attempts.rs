//! A single run, attempt after attempt, until none is to follow.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::env_files::EnvFiles;
use super::policy::{self, Facts, Next};
use super::stop_command::StopCommand;
use super::{dependencies, file_changes};
use crate::os_text::OsText;
use crate::runner::context::RunnerContext;
use crate::runner::ending::conclusion::Conclusion;
use crate::runner::io::streams::Streams;
use crate::runner::start::launch::carry_out;
use crate::runner::work::{Milestone, Work};
use crate::spec::RunSpec;
use crate::status::{Outcome, Tally, now_us};
use crate::store::control::Action;
use crate::store::record::{self, ATTEMPT_BYTES, Ended, Event, Restarting, clip};
use crate::store::roster::{Activity, Row};
use crate::store::run::{self, Attempt};
use crate::store::running_limit;
use crate::sys::file;
use crate::sys::poll::Poll;
use crate::text::{self, Attempts, Source};

/// Past this, a record is rewritten with only its first line and its last attempt.
const MAX_RECORD_BYTES: u64 = 64 << 10;

type Reached<'a> = &'a mut dyn FnMut(&RunnerContext, Milestone);

/// Returns the last attempt, which the caller records.
pub fn run_all(runner: &mut RunnerContext, work: &mut Work, reached: Reached) -> Conclusion {
    let env_files = EnvFiles::of(work.spec);
    let first = first_attempt(runner, work, reached);
    go_on(runner, work, &env_files, first, 0, reached)
}

/// Takes up a service whose runner was killed, once its keeper has ended the tree.
pub fn resume(
    runner: &mut RunnerContext,
    work: &mut Work,
    found: &Attempt,
    had_slot: bool,
) -> Conclusion {
    let reached: Reached = &mut |runner, _| runner.bells.state_changed();
    let mut restarting = found.history.previous.as_ref().and_then(|ended| ended.restart);
    // A start is recorded only after it, so an attempt that was free to begin may have run.
    let was_due = had_slot
        && restarting.is_none_or(|restarting| restarting.at_us <= now_us())
        && found.awaits_change_after().is_none();
    let is_to_come = found.started.is_none() && !was_due && !found.history.stop_requested;
    let env_files = EnvFiles::of(work.spec);
    let conclusion = match &mut restarting {
        None if is_to_come => first_attempt(runner, work, reached),
        Some(restarting) if is_to_come => {
            next_attempt(runner, work, &env_files, restarting, reached)
        }
        _ => {
            let ready_us = found.history.ready_us.map_or(0, |at| now_us().saturating_sub(at));
            let may_have_run = found.started.is_some() || was_due;
            let warnings =
                Vec::from_iter(may_have_run.then(|| StopCommand::make_up(runner, work)).flatten());
            Conclusion {
                stop_seen: found.history.stop_requested,
                ready_for: Duration::from_micros(ready_us),
                ..Ended { warnings, was_taken_up: true, ..Ended::lost(true) }.into()
            }
        }
    };
    go_on(runner, work, &env_files, conclusion, restarting.map_or(0, |last| last.in_a_row), reached)
}

fn first_attempt(runner: &mut RunnerContext, work: &mut Work, reached: Reached) -> Conclusion {
    if work.row.activity == Activity::Awaiting {
        reached(runner, Milestone::Queued);
        if let Some(ended) = dependencies::wait(runner, work) {
            return ended.into();
        }

        let is_limited = matches!(running_limit::read(&runner.home, work.workspace), Ok(Some(_)));
        let activity = if is_limited { Activity::Queued } else { Activity::Running };
        work.row = Row::new(activity, work.row.address.clone(), work.workspace);
        // The row names the run either way.
        let _ = runner.roster.write(runner.seat.number, &work.row);
    }
    watch_and_carry_out(runner, work, reached)
}

fn watch_and_carry_out(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: Reached,
) -> Conclusion {
    if let Some(ended) = file_changes::prepare(runner, work) {
        return ended.into();
    }
    let conclusion = carry_out(runner, work, reached);
    if let Some(files) = &mut runner.file_watch {
        files.attempt_ended();
    }
    conclusion
}

fn go_on(
    runner: &mut RunnerContext,
    work: &mut Work,
    env_files: &EnvFiles,
    mut last: Conclusion,
    mut in_a_row: u32,
    reached: Reached,
) -> Conclusion {
    loop {
        let next = policy::decide(work.spec, facts(&last, runner, work), in_a_row);
        let delay = match next {
            Next::Finish => return last,
            Next::GiveUp => {
                last.ended.error = Some(why_given_up(runner, work, &last.ended, in_a_row));
                return last;
            }
            Next::AwaitChange { is_given_up } => {
                last.ended.given_up =
                    is_given_up.then(|| why_given_up(runner, work, &last.ended, in_a_row));
                in_a_row = 0;
                Duration::ZERO
            }
            Next::Restart { delay, in_a_row: counted } => {
                in_a_row = counted;
                delay
            }
        };

        let at_us = now_us() + delay.as_micros() as u64;
        let awaits_change = matches!(next, Next::AwaitChange { .. });
        let mut restarting =
            Restarting { at_us, in_a_row, by_hand: last.restart_asked, awaits_change };
        let ended = Ended { again: true, restart: Some(restarting), ..last.ended.clone() };
        if let Err(cause) = record_restart(runner, work, ended) {
            last.ended.warnings.push(format!("It could not be restarted: {cause}."));
            return last;
        }
        runner.bells.state_changed();
        for tee in last.streams.into_iter().flat_map(Streams::into_unsent) {
            tee.flush(&runner.inbox);
        }
        if awaits_change {
            let ending = run::describe_attempt(work.attempt - 1, &last.ended);
            write_own_line(runner, work, &format!("waiting for a change; {ending}"));
            runner.bells.progressed();
        }

        last = next_attempt(runner, work, env_files, &mut restarting, reached);
        in_a_row = restarting.in_a_row;
    }
}

fn facts(last: &Conclusion, runner: &RunnerContext, work: &Work) -> Facts {
    let ended = &last.ended;
    // A program that could not be started even once is a mistake in the request.
    let never_ran = ended.usage.is_none() && ended.outcome != Outcome::Lost;
    let will_not_run = never_ran && (work.attempt == 1 || ended.outcome != Outcome::ExecFailed);
    // An idle time-out has a reason, and the deadline has none.
    let is_out_of_time = ended.outcome == Outcome::Timeout && ended.error.is_none();
    let cannot_watch = never_ran && work.spec.watches() && runner.file_watch.is_none();
    Facts {
        is_final: last.stop_seen
            || cannot_watch
            || is_out_of_time
            || last.has_unkillable
            || last.handover.is_some()
            || will_not_run,
        by_hand: last.restart_asked,
        by_change: ended.changed.is_some(),
        succeeded: ended.tally() == Tally::Succeeded,
        ready_for: last.ready_for,
    }
}

/// Another attempt is promised only once there is room for its result.
fn record_restart(runner: &RunnerContext, work: &mut Work, ended: Ended) -> io::Result<()> {
    let len = work.log.metadata()?.len();
    file::reserve(work.log, len, 2 * ATTEMPT_BYTES)?;
    work.record(Event::Ended(ended))?;

    // The last start stays, whichever attempt it is of: readers find the output through it.
    let is_start = |line: &record::Line| matches!(line.event, Event::Started(_));
    let last_start = work.stored.iter().rposition(is_start).unwrap_or(1);
    work.stored.drain(1..last_start);
    let earlier_ends = work.stored.len().saturating_sub(1);
    work.stored.drain(2.min(earlier_ends)..earlier_ends);
    work.attempt += 1;

    if len > MAX_RECORD_BYTES
        && let Err(cause) = shorten_record(runner, work)
    {
        crate::store::troubles::note(format_args!("cannot shorten a record: {cause}"));
    }
    Ok(())
}

fn shorten_record(runner: &RunnerContext, work: &mut Work) -> io::Result<()> {
    let run_id = &work.row.address.id;
    let draft = runner.home.run_file(run_id, "new");
    let bytes = record::encode(&work.stored);
    let mut log = file::private().append(true).create(true).open(&draft)?;
    log.set_len(0)?;
    file::reserve(&log, 0, bytes.len() as u64 + ATTEMPT_BYTES)?;
    log.write_all(&bytes)?;
    // The key of a start or a stop may rest on this record, and counts only while it is whole.
    crate::store::durable::sync(&log)?;
    std::fs::rename(&draft, runner.home.run_record(run_id))?;
    *work.log = log;
    Ok(())
}

fn next_attempt(
    runner: &mut RunnerContext,
    work: &mut Work,
    env_files: &EnvFiles,
    restarting: &mut Restarting,
    reached: Reached,
) -> Conclusion {
    // A runner that has taken the run up is not watching yet.
    if runner.file_watch.is_none()
        && let Some(ended) = file_changes::prepare(runner, work)
    {
        return ended.into();
    }
    if let Some(ended) = pause(runner, work, restarting) {
        return ended.into();
    }
    if last_change(work).is_some()
        && let Some(reason) = env_files.objection(work.spec, &work.row.address.id)
    {
        write_own_line(runner, work, &reason);
        // With nothing watched, this ending is final.
        runner.file_watch = None;
        return Ended::unstarted(Outcome::ExecFailed, Some(reason)).into();
    }
    mark_output(runner, work);
    match work.spec.linked_directory().filter(|_| !work.spec.stays_in_its_directory()) {
        Some(cwd) => carry_out_in(cwd, runner, work, reached),
        None => watch_and_carry_out(runner, work, reached),
    }
}

/// The attempt's probes and its stop command run there too, wherever the link leads by then.
fn carry_out_in(
    cwd: OsText,
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: Reached,
) -> Conclusion {
    let mut moved = Work {
        spec: &RunSpec { cwd: Some(cwd), ..work.spec.clone() },
        row: work.row.clone(),
        log: work.log,
        stored: std::mem::take(&mut work.stored),
        outputs: work.outputs,
        foreground: work.foreground.take(),
        ..*work
    };
    let conclusion = watch_and_carry_out(runner, &mut moved, reached);

    let Work { row, stored, foreground, deadline_us, .. } = moved;
    (work.row, work.stored) = (row, stored);
    (work.foreground, work.deadline_us) = (foreground, deadline_us);
    conclusion
}

/// Returns None when the attempt may start, or else how the run ended meanwhile.
///
/// A change of a watched file ends the pause, and clears the count of failures.
fn pause(
    runner: &mut RunnerContext,
    work: &mut Work,
    restarting: &mut Restarting,
) -> Option<Ended> {
    let (now, began_us) = (Instant::now(), now_us());
    let instant = |at_us: u64| now + Duration::from_micros(at_us.saturating_sub(began_us));
    let mut start_at = (!restarting.awaits_change).then(|| instant(restarting.at_us));
    let deadline = work.deadline_us.map(instant);
    let is_cut_off = work.deadline_us.is_some_and(|deadline| deadline <= restarting.at_us);
    let has_come = |at: Option<Instant>| at.is_some_and(|at| at <= Instant::now());
    let burst_end = |runner: &RunnerContext| runner.file_watch.as_ref().and_then(|it| it.due());

    loop {
        let mut poll = Poll::new();
        runner.watch(&mut poll, Some, work.spec.ends_with_owner());
        runner.file_watch.iter().for_each(|files| poll.readable(None, files));
        // No attempt starts in the middle of a burst, whose files may be half written.
        let until = burst_end(runner).or(start_at).into_iter().chain(deadline).min();
        let sources = poll.wait(until).flatten();
        let orders: Vec<_> =
            sources.flat_map(|source| runner.orders(source, &work.row.address)).collect();
        runner.file_watch.iter_mut().for_each(|files| files.read());

        if orders.iter().any(|order| matches!(order, Action::Stop(_))) {
            return Some(Ended::unstarted(Outcome::Stopped, None));
        }
        if has_come(deadline) && (is_cut_off || work.spec.watches()) {
            return Some(Ended::unstarted(Outcome::Timeout, None));
        }
        if let Some(files) = file_changes::take(runner, work, Vec::new) {
            // The first cause stays. What follows it is often the program's own farewell.
            if last_change(work).is_none() {
                // Only the reason in the status depends on this line.
                let _ = work.record(Event::Changed { files });
            }
            restarting.in_a_row = 0;
            start_at = Some(now);
        }
        let is_due = has_come(start_at) && burst_end(runner).is_none();
        if is_due || orders.contains(&Action::Restart { attempt: work.attempt }) {
            return None;
        }
    }
}

/// The files whose change is the cause of the attempt that is to start.
fn last_change<'w>(work: &'w Work) -> Option<&'w String> {
    work.stored.iter().rev().find_map(|line| match &line.event {
        Event::Changed { files } => Some(Some(files)),
        Event::Ended(ended) => Some(ended.changed.as_ref()),
        _ => None,
    })?
}

fn mark_output(runner: &RunnerContext, work: &mut Work) {
    let previous = work.stored.iter().rev().find_map(|line| match &line.event {
        Event::Ended(ended) => Some(ended),
        _ => None,
    });
    let change = last_change(work).map(|files| format!("{files} changed"));
    let reason = change.or(previous.map(|ended| run::describe_attempt(work.attempt - 1, ended)));
    let text = format!("attempt {}; {}", work.attempt, reason.unwrap_or_default());
    write_own_line(runner, work, &text);
}

/// Begins a line of our own in standard output, and in standard error if that has been used.
fn write_own_line(runner: &RunnerContext, work: &mut Work, text: &str) {
    let mark = format!("[runward: {text}]\n");
    for stream in 0..2 {
        let tail = stored_tail(runner, work, stream, 1);
        if stream == 0 || !tail.is_empty() {
            let lead = if tail.is_empty() || tail == b"\n" { "" } else { "\n" };
            work.write_own(stream, format!("{lead}{mark}").as_bytes());
        }
    }
}

fn stored_tail(runner: &RunnerContext, work: &Work, stream: usize, len: usize) -> Vec<u8> {
    let (stored, mut tail) = (work.stored_stream(runner, stream), Vec::new());
    let _ = stored.read(stored.end().saturating_sub(len as u64), len, &mut tail);
    tail
}

fn why_given_up(runner: &RunnerContext, work: &Work, ended: &Ended, in_a_row: u32) -> String {
    let restarts = if in_a_row == 1 { "restart" } else { "restarts" };
    let last = run::describe_attempt(work.attempt, ended);
    let mut reason = format!("max_restarts: gave up after {in_a_row} {restarts} in a row; {last}");

    let streams = [0, 1].map(|stream| work.stored_stream(runner, stream));
    let sources = streams.each_ref().map(|stored| Source { stored, live: false });
    if let Ok(Some(line)) = text::last_words(&sources, Attempts::Latest, true) {
        reason += &format!("; its last output: {}", clip(&line));
    }
    reason
}
