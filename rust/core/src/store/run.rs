//! Reading one run or task into a status.

use super::address::{Address, Seat};
use super::forgotten::Marks;
use super::home::Home;
use super::output::{self, Stored};
use super::record::{self, Accepted, Ended, Event, Line, Request, Started};
use super::roster;
use crate::Result;
use crate::error::{Context, if_present};
use crate::ids::Place;
use crate::sandbox::denials;
use crate::spec::RunSpec;
use crate::status::{Denial, Outcome, RunStatus, State, Tally};

/// All that is known about the latest attempt.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub address: Address,
    pub place: Place,
    pub request: Request,
    pub created_us: u64,
    /// Who to tell and to listen to: its runner, or for a queued task, the batch's keeper.
    pub seat: Seat,
    pub runner_pid: Option<i32>,
    pub started: Option<Started>,
    pub stopping: bool,
    pub input_closed: bool,
    pub ended: Option<Ended>,
    pub history: History,
}

/// What a single run has beyond a task. Its address stays that of attempt 1 through every restart,
/// since one seat supervises all its attempts and they share their output.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub restarts: u32,
    /// How the attempt before this one ended.
    pub previous: Option<Ended>,
    pub earlier_start: Option<Started>,
    pub ready_us: Option<u64>,
    /// Why an attempt that has been ready was not at its last check.
    pub lapse: Option<String>,
    pub stop_requested: bool,
    /// The watched files whose change has caused this attempt.
    pub changed: Option<String>,
    pub warnings: Vec<String>,
    /// What the sandbox has refused the attempt that is running.
    pub denied: Vec<Denial>,
}

/// The record as it stands, with no judgement of whether anyone still supervises the run.
pub fn read_record(home: &Home, run_id: &str) -> Result<Option<Attempt>> {
    let path = home.run_record(run_id);
    let bytes = if_present(std::fs::read(&path)).at("read", &path)?.unwrap_or_default();
    Ok(from_record(run_id, &bytes))
}

/// Whether a run or a batch has been made visible and not pruned since.
pub fn is_stored(home: &Home, id: &str) -> bool {
    if id.starts_with('b') {
        return home.batch(id).journal().exists();
    }
    read_record(home, id).map_or(true, |record| record.is_some())
}

pub fn from_record(run_id: &str, bytes: &[u8]) -> Option<Attempt> {
    from_lines(run_id, record::parse_all(bytes))
}

pub fn from_lines(run_id: &str, lines: impl IntoIterator<Item = Line>) -> Option<Attempt> {
    let mut lines = lines.into_iter();
    let Event::Accepted(accepted) = lines.next()?.event else { return None };
    let Accepted { at_us, place, seat, runner_pid, request } = *accepted;
    let mut attempt = Attempt {
        address: Address { id: run_id.to_owned(), task: None, attempt: 1 },
        place,
        request,
        created_us: at_us,
        seat,
        runner_pid: Some(runner_pid),
        started: None,
        stopping: false,
        input_closed: false,
        ended: None,
        history: History::default(),
    };
    for line in lines {
        match line.event {
            _ if attempt.ended.is_some() => break,
            Event::Ready { at_us } => attempt.history.ready_us = Some(at_us),
            Event::Rechecked { failure, .. } => attempt.history.lapse = failure,
            Event::Denied(denied) => attempt.history.denied = denied,
            Event::Changed { files } => attempt.history.changed = Some(files),
            Event::Warned { text } => attempt.history.warnings.push(text),
            Event::StopRequested => attempt.history.stop_requested = true,
            Event::Ended(ended) if ended.again => {
                let earlier_start = attempt.started.take().or(attempt.history.earlier_start);
                let (restarts, changed, previous) =
                    (line.attempt, ended.changed.clone(), Some(ended));
                attempt.history =
                    History { restarts, previous, earlier_start, changed, ..History::default() };
                (attempt.stopping, attempt.input_closed) = (false, false);
            }
            Event::Started(started) => attempt.started = Some(started),
            Event::Stopping => attempt.stopping = true,
            Event::InputClosed => attempt.input_closed = true,
            Event::Ended(ended) => attempt.ended = Some(ended),
            _ => {}
        }
    }
    Some(attempt)
}

pub fn read(home: &Home, run_id: &str) -> Result<Option<Attempt>> {
    let Some(attempt) = read_record(home, run_id)? else { return Ok(None) };
    if attempt.ended.is_some() || roster::is_supervised(home, &attempt.seat, &attempt.address)? {
        return Ok(Some(attempt));
    }
    // Nobody can write to it any more, but it may have finished since the first read.
    let mut last_word = read_record(home, run_id)?;
    if let Some(attempt) = &mut last_word {
        attempt.ended.get_or_insert_with(Ended::abandoned);
    }
    Ok(last_word)
}

/// As in "attempt 2 exited with code 1".
pub fn describe_attempt(number: u32, ended: &Ended) -> String {
    let how = match (ended.outcome, ended.exit_code, &ended.signal, &ended.error) {
        _ if ended.restart.is_some_and(|restart| restart.by_hand) => {
            "was restarted by hand".to_owned()
        }
        (Outcome::Exited, Some(code), ..) => format!("exited with code {code}"),
        (Outcome::Crashed | Outcome::Killed, _, Some(signal), _) => {
            format!("was ended by {signal}")
        }
        (.., Some(error)) => format!("failed: {error}"),
        _ => "failed".to_owned(),
    };
    format!("attempt {number} {how}")
}

impl Attempt {
    pub fn number(&self) -> u32 {
        self.address.attempt.saturating_add(self.history.restarts)
    }

    fn is_service(&self) -> bool {
        self.request.fields.as_ref().is_some_and(|fields| fields.is_service())
    }

    /// A run that has no checks is ready while it runs.
    pub fn is_ready(&self) -> bool {
        let has_passed = self.history.ready_us.is_some() && self.history.lapse.is_none();
        self.state() == State::Running && (has_passed || !self.is_service())
    }

    /// The `error` of a running service that has ceased to be ready.
    pub fn lapse(&self) -> Option<String> {
        let reason = self.history.lapse.as_ref().filter(|_| self.state() == State::Running)?;
        Some(format!("it was ready, but {reason}"))
    }

    /// How the last attempt ended, if the next one waits for a watched file to change.
    pub fn awaits_change_after(&self) -> Option<&Ended> {
        let is_waiting = self.state() == State::Queued && self.history.changed.is_none();
        let previous = self.history.previous.as_ref().filter(|_| is_waiting)?;
        previous.restart?.awaits_change.then_some(previous)
    }

    fn last_start(&self) -> Option<&Started> {
        self.started.as_ref().or(self.history.earlier_start.as_ref())
    }

    pub fn state(&self) -> State {
        match self {
            Self { ended: Some(_), .. } => State::Finished,
            Self { stopping: true, .. } => State::Stopping,
            Self { started: Some(_), .. } => State::Running,
            _ => State::Queued,
        }
    }

    pub fn public_id(&self) -> String {
        match (self.address.task, &self.request.name) {
            (Some(_), Some(name)) => format!("{}/{name}", self.address.id),
            _ => self.address.id.clone(),
        }
    }

    pub fn stream(&self, home: &Home, stream: usize) -> Result<Stored> {
        let usage = self.ended.as_ref().and_then(|ended| ended.usage.as_ref());
        let produced = usage.map(|usage| usage.produced[stream]);
        if produced == Some(0) {
            return Ok(Stored::default());
        }
        let mut stored = match self.last_start() {
            Some(_) if self.is_forgotten(home)? => Stored::default(),
            Some(started) => {
                let path = output::stream_path(home, &self.address, &started.seat, stream);
                Stored::open(&path, started.output_at[stream], &self.address)?
            }
            // A power cut can keep the line of an ending, and lose that of its start.
            None => Stored::default(),
        };
        // The record knows of output that could not be stored, or has been pruned.
        stored.extent.produced = stored.extent.produced.max(produced.unwrap_or(0));
        Ok(stored)
    }

    pub fn status(&self, home: &Home) -> Result<RunStatus> {
        let Request {
            name,
            argv,
            command,
            cwd,
            stdin,
            leftovers_of,
            port,
            priority,
            labels,
            title,
            shell_host,
            owner_pid,
            ..
        } = self.request.clone();
        let mut status = RunStatus {
            run_id: self.public_id(),
            workspace: self.place.workspace.clone(),
            account: self.place.account.clone(),
            state: self.state(),
            attempt: self.number(),
            ready: self.is_service().then(|| self.is_ready()),
            error: self.lapse(),
            deadline_us: self.last_start().and_then(|started| started.deadline_us),
            port,
            index: self.address.task,
            created_us: self.created_us,
            runner_pid: self.runner_pid,
            name,
            argv,
            command,
            cwd: self.last_start().and_then(|started| started.cwd.clone()).or(cwd),
            scratch_path: self.started.as_ref().and_then(|started| started.scratch_path.clone()),
            stdin,
            leftovers_of,
            priority,
            labels,
            title,
            shell_host,
            owner_pid,
            ..RunStatus::default()
        };
        if let Some(started) = &self.started {
            status.pid = Some(started.pid);
            status.started_us = Some(started.at_us);
            status.warm = started.warm;
            status.runner_pid = Some(started.runner_pid);
            status.sandbox_enforced = Some(started.enforced.clone()).filter(|it| !it.is_empty());
            if self.ended.is_none() {
                status.warnings.clone_from(&started.warnings);
                status.warnings.extend(denials::warnings(&self.history.denied));
            }
            let denied = self.ended.as_ref().map_or(&self.history.denied, |ended| &ended.denied);
            status.denied = Some(denied.clone()).filter(|it| !it.is_empty());
        }
        status.warnings.extend(self.history.warnings.iter().cloned());
        let is_unconfined = |it: &RunSpec| it.stop_command.is_some() && !it.is_sandboxed();
        let has_unconfined_stop = self.request.fields.as_deref().is_some_and(is_unconfined);
        status.has_unconfined_stop = (has_unconfined_stop && self.ended.is_none()).then_some(true);
        status.changed.clone_from(&self.history.changed);
        if let Some(previous) = self.awaits_change_after() {
            status.awaits_change = Some(true);
            let has_failed = previous.tally() != Tally::Succeeded;
            let failure = has_failed.then(|| describe_attempt(self.history.restarts, previous));
            status.error = previous.given_up.clone().or(failure);
        }
        if let Some(previous) = &self.history.previous
            && let Some(restart) = previous.restart
        {
            let is_to_come = status.state == State::Queued && status.awaits_change.is_none();
            status.restart_us = is_to_come.then_some(restart.at_us);
            status.previous_outcome = Some(previous.outcome);
            status.previous_exit_code = previous.exit_code;
            if !restart.by_hand && !restart.awaits_change && status.changed.is_none() {
                let reason = describe_attempt(self.history.restarts, previous);
                status.warnings.push(format!("Restarted, because {reason}."));
            }
            let standing = self.started.as_ref().map_or(&[][..], |started| &started.warnings);
            let own = previous.warnings.iter().filter(|text| !standing.contains(text));
            status
                .warnings
                .extend(own.map(|text| format!("Attempt {}: {text}", self.history.restarts)));
        }
        if let Some(ended) = &self.ended {
            status.success = ended.tally() == Tally::Succeeded;
            status.outcome = Some(ended.outcome);
            status.exit_code = ended.exit_code;
            status.signal = ended.signal.clone();
            status.error = ended.error.clone();
            status.warnings.extend(ended.warnings.iter().cloned());
            status.warnings.extend(ended.cold.iter().map(|why| format!("Started cold: {why}.")));
            let has_one = self.request.fields.as_ref().is_some_and(|it| it.stop_command.is_some());
            if has_one && ended.outcome == Outcome::Lost && !ended.was_taken_up {
                let warning = "stop_command was not run; what it stops may still be running.";
                status.warnings.push(warning.into());
            }
            status.leftovers_run_id = ended.leftovers_run_id.clone();
            status.errno = ended.errno;
            status.ended_us = ended.at_us;
            status.tree_clean = Some(ended.tree_clean);
        }
        let (produced, kept) = match self.ended.as_ref().and_then(|ended| ended.usage.as_ref()) {
            Some(usage) => {
                status.duration_s = Some(usage.duration_us as f64 / 1e6);
                status.cpu_s = Some(usage.cpu_us as f64 / 1e6);
                status.max_rss_bytes = Some(usage.max_rss_bytes);
                status.leftovers_killed = Some(usage.leftovers_killed);
                status.output_error = usage.output_error.clone();
                status.output_pruned = self.is_pruned(home, usage.kept)?.then_some(true);
                (usage.produced, usage.kept)
            }
            None => {
                let extents = [self.stream(home, 0)?.extent, self.stream(home, 1)?.extent];
                (extents.map(|extent| extent.produced), extents.map(|extent| extent.kept()))
            }
        };
        [status.stdout_bytes, status.stderr_bytes] = produced;
        [status.stdout_dropped_bytes, status.stderr_dropped_bytes] =
            [0, 1].map(|stream| produced[stream].saturating_sub(kept[stream]));
        Ok(status)
    }

    fn is_forgotten(&self, home: &Home) -> Result<bool> {
        let (Some(task), Some(_)) = (self.address.task, &self.ended) else { return Ok(false) };
        Ok(Marks::open(&home.batch(&self.address.id))?.of(task)? >= self.address.attempt)
    }

    fn is_pruned(&self, home: &Home, kept: [u64; 2]) -> Result<bool> {
        let Some(started) = self.started.as_ref().filter(|_| kept != [0, 0]) else {
            return Ok(false);
        };
        let is_missing = |stream: usize| {
            kept[stream] > 0
                && !output::stream_path(home, &self.address, &started.seat, stream).exists()
        };
        Ok((0..2).any(is_missing) || self.is_forgotten(home)?)
    }
}
