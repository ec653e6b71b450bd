//! Ending what the earlier attempts of a task have kept, which could overwrite this one's results.

use std::time::Instant;

use super::gate;
use crate::Result;
use crate::runner::context::RunnerContext;
use crate::runner::work::Work;
use crate::status::Outcome;
use crate::store::address::{Address, Seat};
use crate::store::control::{self, Action, Fifo, Termination};
use crate::store::record::{self, Ended};
use crate::store::roster::{self, Origin};

/// Returns None when the work may start, or else how it ended without starting.
/// Each run that it stops is named in `warnings`.
pub fn end_leftovers(
    runner: &mut RunnerContext,
    work: &Work,
    warnings: &mut Vec<String>,
) -> Option<Ended> {
    if work.attempt == 1 {
        return None;
    }
    stop_and_wait(runner, work, warnings).unwrap_or_else(|error| {
        Some(Ended::unstarted(Outcome::ExecFailed, Some(record::clip(&error.message))))
    })
}

fn stop_and_wait(
    runner: &mut RunnerContext,
    work: &Work,
    warnings: &mut Vec<String>,
) -> Result<Option<Ended>> {
    loop {
        let kept = find_kept(runner, work)?;
        if kept.is_empty() {
            return Ok(None);
        }

        let (mut bells, mut may_miss_the_end) = (Vec::new(), false);
        for (seat, run_id) in &kept {
            bells.extend(control::subscribe(&runner.home, seat, &[Fifo::StateBell]));
            may_miss_the_end |= !ask_to_stop(runner, seat, run_id);

            let warning = format!("Stopped {run_id}, which an earlier attempt had left running.");
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        // One may have ended before we listened.
        if find_kept(runner, work)? != kept {
            continue;
        }

        may_miss_the_end |= bells.iter().any(Option::is_none);
        let until = may_miss_the_end.then(|| Instant::now() + gate::RETRY);
        let bells: Vec<_> = bells.into_iter().flatten().collect();
        if let Some(ended) = gate::sleep(runner, work, &bells, until) {
            return Ok(Some(ended));
        }
    }
}

/// Returns whether the runner at `seat` has been told to stop the leftovers that are `run_id`.
pub fn ask_to_stop(runner: &RunnerContext, seat: &Seat, run_id: &str) -> bool {
    let address = Address { id: run_id.to_owned(), task: None, attempt: 1 };
    let fifo = Fifo::Control.connect(&runner.home, seat);
    fifo.and_then(|it| control::post(&it, &address, Action::Stop(Termination::default()))).is_ok()
}

/// Leaves out those of another machine that shares the state directory, which no stop can reach.
fn find_kept(runner: &RunnerContext, work: &Work) -> Result<Vec<(Seat, String)>> {
    let Address { id, task, .. } = &work.row.address;
    let mut kept = roster::seats_kept_by(&runner.home, work.workspace, id, *task)?;
    kept.retain(|(seat, _)| roster::origin(&seat.keeper) == Origin::ThisBoot);
    Ok(kept)
}
