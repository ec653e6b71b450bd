//! Supervising a program's leftovers once they have been handed over to a run of their own.

use std::time::Instant;

use super::handover::{Handover, Successor};
use super::supervise;
use crate::runner::context::RunnerContext;
use crate::runner::io::streams::Streams;
use crate::runner::start::{confining, scratch};
use crate::runner::work::Work;
use crate::store::address::Address;
use crate::store::output::{self, OutputFile};
use crate::store::record::Event;
use crate::store::roster::{Activity, Row};

/// Sees the leftovers of `before` to their end. The runner takes no other work afterwards.
#[inline(never)]
pub fn see_through(runner: &mut RunnerContext, handover: Handover, before: Work) {
    let Handover { successor, mut tree, mut streams } = handover;
    let Successor { run_id, mut log, spec, deadline_us } = successor;
    let row = Row { activity: Activity::Leftovers, ..before.row };
    // If this fails, the row still names the new run, which merely goes on holding a slot.
    let _ = runner.roster.write(runner.seat.number, &row);
    runner.bells.state_changed();
    let link = runner.retire_with_leftovers_of(row.address.clone());
    if let Some(link) = link.filter(|_| runner.serves_shell) {
        // A host takes the shell's exit to mean that it has been given all of the program's output.
        streams.hold_until_sent(link);
    }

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
    let mut conclusion = supervise::until_empty(runner, &mut work, tree, streams, Instant::now());
    scratch::conclude(runner, &work, &mut conclusion.ended);
    confining::conclude(runner, &work, &mut conclusion.ended);

    // If this fails, the run reads as lost once the seat is vacated.
    let _ = work.record(Event::Ended(conclusion.ended));
    runner.vacate();
    runner.bells.state_changed();
    for tee in conclusion.streams.into_iter().flat_map(Streams::into_unsent) {
        tee.flush(&runner.inbox);
    }
}
