//! A workspace's running limit. There is no scheduler and no mutex: a queued run's own runner
//! reads the rosters, and sleeps on the bells of whoever is in its way.

use std::fs::File;
use std::time::{Duration, Instant};

use super::context::{OrderSource, RunnerContext};
use super::{Milestone, Work};
use crate::Result;
use crate::status::Outcome;
use crate::store::address::Seat;
use crate::store::control::{self, Action, Fifo};
use crate::store::record::{self, Ended};
use crate::store::roster::{self, Activity, Origin, Row};
use crate::store::running_limit;
use crate::sys::poll::Poll;

/// How soon to look again when a bell could not be subscribed to.
const RETRY: Duration = Duration::from_millis(50);

/// Returns None when the work may start, or else how it ended without starting.
pub(super) fn wait_turn(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Option<Ended> {
    let mut announced = false;
    loop {
        let (bells, until) = match try_to_enter(runner, work) {
            Ok(Some((bells, complete))) => (bells, (!complete).then(|| Instant::now() + RETRY)),
            // The slot may have been freed by the very stop that is waiting for us too.
            Ok(None) => (Vec::new(), Some(Instant::now())),
            Err(error) => {
                return Some(Ended::unstarted(
                    Outcome::ExecFailed,
                    Some(record::clip(&error.message)),
                ));
            }
        };
        let has_entered = work.row.activity == Activity::Running;
        if !has_entered && !std::mem::replace(&mut announced, true) {
            reached(runner, Milestone::Queued);
        }
        let mut poll = Poll::new();
        runner.watch(&mut poll, Some, work.spec.ends_with_owner());
        bells.iter().for_each(|bell| poll.readable(None::<OrderSource>, bell));
        for source in poll.wait(until).flatten() {
            for order in runner.orders(source, &work.row.address) {
                match order {
                    Action::Stop(_) => return Some(Ended::unstarted(Outcome::Stopped, None)),
                    Action::Skip => return Some(Ended::unstarted(Outcome::Skipped, None)),
                    _ => {}
                }
            }
        }
        if has_entered {
            return None;
        }
    }
}

/// Takes a slot, or returns what to sleep on and whether that covers every event.
fn try_to_enter(runner: &RunnerContext, work: &mut Work) -> Result<Option<(Vec<File>, bool)>> {
    let (home, seat) = (&runner.home, &runner.seat);
    loop {
        let Some(blockers) = blockers(runner, work)? else {
            // Take the slot first and count again second. Of two that race, at least one then
            // sees the other and steps back.
            work.row.activity = Activity::Running;
            runner.roster.write(seat.number, &work.row)?;
            if blockers(runner, work)?.is_none() {
                return Ok(None);
            }
            work.row.activity = Activity::Queued;
            runner.roster.write(seat.number, &work.row)?;
            runner.bells.state_changed();
            continue;
        };
        let mut bells = vec![running_limit::listen_for_change(home, work.workspace)];
        for (other, _) in &blockers {
            bells.extend(control::subscribe(home, other, &[Fifo::StateBell]));
        }
        if self::blockers(runner, work)?.is_some_and(|now| now == blockers) {
            let complete = bells.iter().all(Option::is_some);
            return Ok(Some((bells.into_iter().flatten().collect(), complete)));
        }
    }
}

/// None if the way is clear. Otherwise the one just ahead in the queue, so that a free slot wakes
/// one runner and not all of them, or at the head of the queue, everything that is running.
fn blockers(runner: &RunnerContext, work: &Work) -> Result<Option<Vec<(Seat, Row)>>> {
    let Some(limit) = running_limit::read(&runner.home, work.workspace)? else { return Ok(None) };
    let mut others = roster::unfinished(&runner.home, work.workspace)?;
    others.retain(|(seat, _)| {
        *seat != runner.seat && roster::origin(&seat.keeper) == Origin::ThisBoot
    });
    let place = |row: &Row| (row.ticket, row.pid);
    let ahead = others
        .iter()
        .filter(|(_, row)| row.activity == Activity::Queued && place(row) < place(&work.row))
        .max_by_key(|(_, row)| place(row));
    if let Some(ahead) = ahead {
        return Ok(Some(vec![ahead.clone()]));
    }
    others.retain(|(_, row)| row.activity == Activity::Running);
    Ok((others.len() >= limit as usize).then_some(others))
}
