//! Making a program's leftovers into a run of their own, under the same runner.
//!
//! The order of the writes leaves no instant at which either run reads as lost. First the roster's
//! row names both runs. Then the new record appears, and the old run ends. Only then does the row
//! drop the old run.

use std::fs::File;

use super::lifecycle::Fate;
use super::tree::Tree;
use crate::error::{Code, Context};
use crate::ids::{self, Place};
use crate::runner::context::RunnerContext;
use crate::runner::io::streams::Streams;
use crate::runner::start::accept;
use crate::runner::work::Work;
use crate::spec::{Leftovers, Lifetime, RunSpec};
use crate::status::now_us;
use crate::store::address::Address;
use crate::store::plan::Header;
use crate::store::record::{self, ATTEMPT_BYTES, Accepted, Event, Line, Request, Started};
use crate::store::roster::{self, MAX_KEPT_BY_BATCH};
use crate::store::{run, troubles};
use crate::sys::file;
use crate::{Error, Result};

const MAX_TRIES_FOR_A_PLACE: usize = 4;

/// A run that has been made visible, and waits for the one before it to be recorded as ended.
pub struct Successor {
    pub run_id: String,
    pub log: File,
    pub spec: Box<RunSpec>,
    pub deadline_us: Option<u64>,
}

pub struct Handover {
    pub successor: Successor,
    pub tree: Tree,
    pub streams: Streams,
}

/// After an error the leftovers are still the work's own.
#[inline(never)]
pub fn publish(
    runner: &mut RunnerContext,
    work: &mut Work,
    tree: &Tree,
    fate: Fate,
) -> Result<Successor> {
    let run_id = format!("r-{}", ids::random_hex()?);
    take_place(runner, work, &run_id)?;

    store(runner, work, tree, fate, run_id).inspect_err(|error| {
        troubles::note(error);
        // A row that names a run with no record misleads no reader.
        let _ = name_in_row(runner, work, None);
    })
}

fn name_in_row(runner: &RunnerContext, work: &mut Work, run_id: Option<&str>) -> Result<()> {
    work.row.leftovers_id = run_id.map(str::to_owned);
    runner.roster.write(runner.seat.number, &work.row)
}

/// A task's runner names the new run first and counts second, so no lock is needed. Two runners
/// that want the last place may both withdraw, and then they try again.
fn take_place(runner: &RunnerContext, work: &mut Work, run_id: &str) -> Result<()> {
    let Address { id, task, .. } = work.row.address.clone();
    if task.is_none() {
        return name_in_row(runner, work, Some(run_id));
    }

    let workspace = work.workspace;
    let count = || roster::kept_by(&runner.home, workspace, &id, None).map(|kept| kept.len());
    for _ in 0..MAX_TRIES_FOR_A_PLACE {
        name_in_row(runner, work, Some(run_id))?;
        if count()? <= MAX_KEPT_BY_BATCH {
            return Ok(());
        }

        name_in_row(runner, work, None)?;
        if count()? >= MAX_KEPT_BY_BATCH {
            break;
        }
    }
    let message = format!("the batch already kept those of {MAX_KEPT_BY_BATCH} tasks");
    Err(Error::new(Code::LimitExceeded, message, ""))
}

/// The leftovers keep the limits and the sandbox. They are no service, and they have no name.
fn successor_spec(before: &RunSpec, fate: Fate) -> RunSpec {
    let spec = RunSpec {
        name: None,
        lifetime: before.lifetime.filter(|&lifetime| lifetime != Lifetime::Foreground),
        leftovers: Some(Leftovers::Wait),
        restart: None,
        port: None,
        ready_output: None,
        ready_http: None,
        ready_command: None,
        health_http: None,
        health_command: None,
        ..before.clone()
    };
    match fate {
        Fate::KeepPastDeadline => {
            RunSpec { timeout_s: before.leftovers_timeout_s, idle_timeout_s: None, ..spec }
        }
        _ => spec,
    }
}

fn store(
    runner: &mut RunnerContext,
    work: &Work,
    tree: &Tree,
    fate: Fate,
    run_id: String,
) -> Result<Successor> {
    let (place, leftovers_of) = origin(runner, work)?;
    let spec = successor_spec(work.spec, fate);
    let at_us = now_us();
    let accepted = Accepted {
        at_us,
        place,
        seat: runner.seat.clone(),
        runner_pid: work.row.pid,
        request: Request { leftovers_of: Some(leftovers_of), ..(&spec).into() },
    };
    let deadline_us = match fate {
        Fate::KeepPastDeadline => spec.timeout().map(|timeout| at_us + timeout.as_micros() as u64),
        _ => work.deadline_us,
    };
    let started = Started { pid: tree.main_pid(), ..runner.started(at_us, deadline_us) };
    let lines = [Event::Accepted(Box::new(accepted)), Event::Started(started)].map(|event| Line {
        task: None,
        attempt: 1,
        event,
    });

    let path = runner.home.run_record(&run_id);
    let log = accept::open_record(&runner.home, &run_id)?;
    let room = record::encode(&lines).len() as u64 + ATTEMPT_BYTES;
    let mut write = || {
        file::reserve(&log, 0, room).at("write", &path)?;
        runner.index.add(&runner.home, work.workspace, &run_id, at_us)?;
        record::append(&log, &lines).at("write", &path)
    };
    write().inspect_err(|_| _ = std::fs::remove_file(&path))?;
    Ok(Successor { run_id, log, spec: Box::new(spec), deadline_us })
}

/// Whose the work is, and its id as users know it.
fn origin(runner: &RunnerContext, work: &Work) -> Result<(Place, String)> {
    let Address { id, task, .. } = &work.row.address;
    let found = match (task, &work.spec.name) {
        (Some(_), Some(name)) => Header::read(&runner.home.batch(id).plan())?
            .map(|header| (header.place, format!("{id}/{name}"))),
        _ => run::read_record(&runner.home, id)?.map(|attempt| (attempt.place, id.clone())),
    };
    found.ok_or_else(|| Error::not_found(id))
}
