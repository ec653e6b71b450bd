//! `leftovers="keep"`: what a program left goes on, under the same runner, as a run of its own.
//!
//! The order of the writes leaves no instant at which either run reads as lost. The row names
//! both, the new record appears, the old run ends, and only then does the row drop the old one.

use std::fs::File;
use std::time::Instant;

use super::context::RunnerContext;
use super::streams::Streams;
use super::tree::Tree;
use super::{Work, accept, confining, launch, supervise};
use crate::error::Context;
use crate::ids::{self, Place};
use crate::spec::{Leftovers, RunSpec};
use crate::status::now_us;
use crate::store::address::Address;
use crate::store::output::{self, OutputFile};
use crate::store::plan::Header;
use crate::store::record::{self, ATTEMPT_BYTES, Accepted, Event, Line, Request, Started};
use crate::store::roster::{Activity, Row};
use crate::store::run;
use crate::sys::file;
use crate::{Error, Result};

/// A run that has been made visible, and waits for the one before it to be recorded as ended.
pub struct Successor {
    pub run_id: String,
    log: File,
    spec: RunSpec,
    deadline_us: Option<u64>,
}

pub struct Handover {
    pub successor: Successor,
    pub tree: Tree,
    pub streams: Streams,
}

pub(super) fn publish(
    runner: &mut RunnerContext,
    work: &mut Work,
    tree: &Tree,
) -> Result<Successor> {
    let run_id = format!("r-{}", ids::random_hex()?);
    let (place, leftovers_of) = origin(runner, work)?;
    let spec = RunSpec {
        name: None,
        timeout_s: work.spec.leftovers_timeout_s,
        idle_timeout_s: None,
        leftovers: Some(Leftovers::Wait),
        restart: None,
        port: None,
        ready_output: None,
        ready_http: None,
        ready_command: None,
        health_http: None,
        health_command: None,
        ..work.spec.clone()
    };
    work.row.leftovers_id = Some(run_id.clone());
    runner.roster.write(runner.seat.number, &work.row)?;

    let at_us = now_us();
    let accepted = Accepted {
        at_us,
        place,
        seat: runner.seat.clone(),
        runner_pid: work.row.pid,
        request: Request { leftovers_of: Some(leftovers_of), ..(&spec).into() },
    };
    let deadline_us = spec.timeout().map(|timeout| at_us + timeout.as_micros() as u64);
    let started = Started { pid: tree.main_pid(), ..launch::started(runner, at_us, deadline_us) };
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
    Ok(Successor { run_id, log, spec, deadline_us })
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

impl Handover {
    /// Sees the leftovers to their end. The runner takes no other work afterwards.
    pub(super) fn complete(self, runner: &mut RunnerContext, before: Work) {
        let Self {
            successor: Successor { run_id, mut log, spec, deadline_us },
            mut tree,
            mut streams,
        } = self;
        let row = Row { activity: Activity::Leftovers, ..before.row };
        // If this fails, the row still names the new run, which merely goes on holding a slot.
        let _ = runner.roster.write(runner.seat.number, &row);
        runner.bells.state_changed();
        runner.hang_up();

        let address = Address { id: run_id, task: None, attempt: 1 };
        let mut outputs = [0, 1].map(|stream| {
            OutputFile::new(output::stream_path(&runner.home, &address, &runner.seat, stream), 0)
        });
        let mut work = Work {
            row: Row { address, ..row },
            spec: &spec,
            log: &mut log,
            attempt: 1,
            deadline_us,
            stored: Vec::new(),
            outputs: &mut outputs,
            spool: false,
            ..before
        };
        tree.become_leftovers();
        streams.redirect(runner, &mut work);
        let mut conclusion =
            supervise::until_empty(runner, &mut work, tree, streams, Instant::now());
        confining::conclude(runner, &work, &mut conclusion.ended);

        // If this fails, the run reads as lost once the seat is vacated.
        let _ = work.record(Event::Ended(conclusion.ended));
        runner.vacate();
        runner.bells.state_changed();
        for tee in conclusion.streams.into_iter().flat_map(Streams::into_unsent) {
            tee.flush(&runner.inbox);
        }
    }
}
