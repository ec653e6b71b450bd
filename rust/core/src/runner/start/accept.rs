//! Deciding whether a request is a new run, and if so, making it visible before it starts.

use std::fs::File;
use std::io::Seek;

use crate::error::{Code, Context};
use crate::inherited::{self, Inherited};
use crate::keeper::batch::names;
use crate::protocol::Job;
use crate::runner::context::RunnerContext;
use crate::spec::is_same_request;
use crate::status::now_us;
use crate::store::address::Address;
use crate::store::claims::{Claim, Purpose};
use crate::store::home::{Home, open_creating};
use crate::store::ports::Ports;
use crate::store::record::{self, ATTEMPT_BYTES, Accepted, Event, Line, Request};
use crate::store::roster::{Activity, Row};
use crate::store::running_limit;
use crate::store::{durable, machines, run};
use crate::sys::file;
use crate::{Error, Result};

/// A filesystem gives a file at least this much room when its first byte is written.
const BLOCK_BYTES: u64 = 4096;

pub enum Acceptance {
    New { row: Row, log: File, first: Box<Line>, port: Option<u16> },
    Existing(String),
}

/// An empty record does not count as a run. Pruning removes a record that stays empty.
pub fn open_record(home: &Home, run_id: &str) -> Result<File> {
    open_creating(file::private().append(true).create(true), &home.run_record(run_id))
}

#[inline(never)]
pub fn accept(runner: &mut RunnerContext, job: &Job, environment: &[u8]) -> Result<Acceptance> {
    let Job { run_id, place, key, spec, .. } = job;
    inherited::require_same(spec, environment)?;
    if key.is_none() && spec.name.is_none() {
        return publish(runner, job, environment);
    }
    let (home, request) = (&runner.home.clone(), spec.identity());
    // The key is always locked before the name, so that two runners cannot deadlock.
    let key = key
        .as_ref()
        .map(|key| Claim::take_key(home, place, Purpose::StartRun, key, &request))
        .transpose()?;
    if let Some(holder) = key.as_ref().and_then(|claim| claim.holder.as_ref()) {
        return existing(home, &holder.id, &key);
    }
    let name =
        spec.name.as_ref().map(|name| Claim::take(home, place, Purpose::Name, name)).transpose()?;
    if let Some(holder) = name.as_ref().and_then(|claim| claim.holder.as_ref())
        && holder.id.starts_with('b')
        && names::is_unfinished(home, holder)?
    {
        return Err(names::taken(spec.name.as_deref().unwrap_or_default(), holder));
    }
    if let Some(holder) = name.as_ref().and_then(|claim| claim.holder.as_ref())
        && let Some(attempt) = run::read(home, &holder.id)?
        && attempt.ended.is_none()
    {
        let name = spec.name.as_deref().unwrap_or_default();
        // Returning that run would claim that its program is running, which we cannot know.
        if machines::is_unconfirmed(home, &attempt.seat.keeper)? {
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "the name {name:?} belongs to {}, which another machine started and may still run",
                    holder.id
                ),
                format!("Stop it there. {}", machines::how_to_forget(&attempt.seat.keeper)),
            ));
        }
        if !is_same_request(&holder.request, &request) {
            let cwd = attempt.request.cwd.unwrap_or_default();
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "the name {name:?} belongs to {}, which is unfinished and runs another request \
                     in {} (workspace {})",
                    holder.id,
                    cwd.as_path().display(),
                    place.workspace,
                ),
                "Stop that run first, or choose another name.",
            ));
        }
        key.iter().try_for_each(|claim| claim.grant(&holder.id, 1, &request))?;
        return existing(home, &holder.id, &key);
    }
    key.iter().chain(&name).try_for_each(|claim| claim.grant(run_id, 1, &request))?;
    let accepted = publish(runner, job, environment)?;

    // Before the spawn, so that no power cut lets a key act twice.
    if let Some(key) = &key {
        durable::sync_claimed(home, run_id, name.iter().chain([key])).inspect_err(|_| {
            if matches!(accepted, Acceptance::New { .. }) {
                // Nothing has acted, so the key is free again.
                let _ = std::fs::remove_file(home.run_record(run_id));
            }
        })?;
    }
    Ok(accepted)
}

/// The run may have had no key of its own, or its runner may have died before the sync.
fn existing(home: &Home, run_id: &str, key: &Option<Claim>) -> Result<Acceptance> {
    if key.is_some() {
        durable::sync_claimed(home, run_id, key)?;
    }
    Ok(Acceptance::Existing(run_id.to_owned()))
}

/// A client that gets no answer sends the same id to another runner. Whichever of them appends
/// the record's first line has the run, so a request is never lost and never run twice.
fn publish(runner: &mut RunnerContext, job: &Job, environment: &[u8]) -> Result<Acceptance> {
    let Job { run_id, place, spec, .. } = job;
    if !runner.follow_named_owner(spec)? {
        return Err(spec.missing_owner());
    }
    let home = &runner.home;
    // The lock is held until the run is visible, because only a visible run's lease counts.
    let mut ports = spec.port.map(|_| Ports::lock(home)).transpose()?;
    let port = match (&mut ports, spec.port) {
        (Some(ports), Some(port)) => {
            Some(ports.lease(port, place, spec.name.as_deref(), Some(run_id))?)
        }
        _ => None,
    };

    let activity = match running_limit::read(home, &place.workspace)? {
        _ if spec.awaits_other_runs() => Activity::Awaiting,
        Some(_) => Activity::Queued,
        None => Activity::Running,
    };
    let address = Address { id: run_id.clone(), task: None, attempt: 1 };
    let row = runner.occupy(address, &place.workspace, activity)?;
    let path = home.run_record(run_id);
    let expected = runner.expected.take().filter(|(id, _)| id == run_id);
    let mut log = expected.map_or_else(|| open_record(home, run_id), |(_, log)| Ok(log))?;
    let mut named = Inherited::new(run_id);
    named.learn(inherited::names_needed_by(spec), environment);
    let at_us = now_us();
    let accepted = Accepted {
        at_us,
        place: place.clone(),
        seat: runner.seat.clone(),
        runner_pid: row.pid,
        request: Request { digests: named.digests, ..Request::restartable(spec, port) },
    };
    let line = Line { task: None, attempt: 1, event: Event::Accepted(Box::new(accepted)) };
    let bytes = record::encode(std::slice::from_ref(&line));
    let mut write = || {
        // Room is set aside, so that the final status can be stored even if the disk fills.
        let needed = bytes.len() as u64 + ATTEMPT_BYTES;
        if needed > BLOCK_BYTES {
            file::reserve(&log, 0, needed).at("write", &path)?;
        }
        runner.index.add(home, &place.workspace, run_id, at_us)?;
        std::io::Write::write_all(&mut log, &bytes)
            .and_then(|()| log.stream_position())
            .at("write", &path)
    };
    let end = write().inspect_err(|_| {
        if run::read_record(home, run_id).is_ok_and(|attempt| attempt.is_none()) {
            let _ = std::fs::remove_file(&path);
        }
    })?;
    let is_ours =
        |attempt: run::Attempt| attempt.seat == runner.seat && attempt.created_us == at_us;
    if end == bytes.len() as u64 || run::read_record(home, run_id)?.is_some_and(is_ours) {
        Ok(Acceptance::New { row, log, first: Box::new(line), port })
    } else {
        Ok(Acceptance::Existing(run_id.clone()))
    }
}
