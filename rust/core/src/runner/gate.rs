//! A workspace's running limit. There is no scheduler and no mutex: a queued run's own runner
//! reads the rosters, and sleeps on the bells of whoever is in its way.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use super::station::{Source, Station};
use super::{Milestone, Work};
use crate::error::{Context, if_present};
use crate::status::Outcome;
use crate::store::control::{self, Action, Fifo};
use crate::store::home::{Home, open_creating};
use crate::store::record::{self, Ended};
use crate::store::roster::{self, Origin, Phase, Row, Seat};
use crate::sys::file;
use crate::sys::poll::Poll;
use crate::{Result, ids};

const LIMIT: &str = "max_running";
const LIMIT_BELL: &str = "max_running.bell";
/// How soon to look again when a bell could not be subscribed to.
const RETRY: Duration = Duration::from_millis(50);

pub fn limit(home: &Home, workspace: &str) -> Result<Option<u32>> {
    let path = home.workspace_file(workspace, LIMIT);
    let text = if_present(std::fs::read_to_string(&path)).at("read", &path)?;
    Ok(text.and_then(|text| text.trim().parse().ok()))
}

pub fn set_limit(home: &Home, workspace: &str, limit: Option<u32>) -> Result<()> {
    let path = home.workspace_file(workspace, LIMIT);
    if let Some(limit) = limit {
        let draft = path.with_extension(ids::random_hex()?);
        let mut opened = open_creating(file::private().create_new(true), &draft)?;
        let written = writeln!(opened, "{limit}").and_then(|()| std::fs::rename(&draft, &path));
        written.inspect_err(|_| _ = std::fs::remove_file(&draft)).at("write", &path)?;
    } else {
        if_present(std::fs::remove_file(&path)).at("remove", &path)?;
    }
    control::ring(&home.workspace_file(workspace, LIMIT_BELL));
    Ok(())
}

/// A descriptor that turns ready when the limit is next set or lifted.
pub fn listen_for_change(home: &Home, workspace: &str) -> Option<File> {
    control::listen(&home.workspace_file(workspace, LIMIT_BELL)).ok()
}

/// Returns None when the work may start, or else how it ended without starting.
pub(super) fn wait_turn(
    station: &mut Station,
    work: &mut Work,
    reached: &mut dyn FnMut(&Station, Milestone),
) -> Option<Ended> {
    let mut announced = false;
    loop {
        let (bells, until) = match try_to_enter(station, work) {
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
        let has_entered = work.row.phase == Phase::Running;
        if !has_entered && !std::mem::replace(&mut announced, true) {
            reached(station, Milestone::Queued);
        }
        let mut poll = Poll::new();
        station.watch(&mut poll, Some, work.spec.ends_with_owner());
        bells.iter().for_each(|bell| poll.readable(None::<Source>, bell));
        for source in poll.wait(until).flatten() {
            for order in station.orders(source, &work.row.address) {
                match order {
                    Action::Stop { .. } => return Some(Ended::unstarted(Outcome::Stopped, None)),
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
fn try_to_enter(station: &Station, work: &mut Work) -> Result<Option<(Vec<File>, bool)>> {
    let (home, seat) = (&station.home, &station.seat);
    loop {
        let Some(blockers) = blockers(station, work)? else {
            // Take the slot first and count again second. Of two that race, at least one then
            // sees the other and steps back.
            work.row.phase = Phase::Running;
            station.roster.write(seat.number, &work.row)?;
            if blockers(station, work)?.is_none() {
                return Ok(None);
            }
            work.row.phase = Phase::Queued;
            station.roster.write(seat.number, &work.row)?;
            station.bells.state_changed();
            continue;
        };
        let mut bells = vec![listen_for_change(home, work.workspace)];
        for (other, _) in &blockers {
            bells.extend(control::subscribe(home, other, &[Fifo::StateBell]));
        }
        if self::blockers(station, work)?.is_some_and(|now| now == blockers) {
            let complete = bells.iter().all(Option::is_some);
            return Ok(Some((bells.into_iter().flatten().collect(), complete)));
        }
    }
}

/// None if the way is clear. Otherwise the one just ahead in the queue, so that a free slot wakes
/// one runner and not all of them, or at the head of the queue, everything that is running.
fn blockers(station: &Station, work: &Work) -> Result<Option<Vec<(Seat, Row)>>> {
    let Some(limit) = limit(&station.home, work.workspace)? else { return Ok(None) };
    let mut others = roster::unfinished(&station.home, work.workspace)?;
    others.retain(|(seat, _)| {
        *seat != station.seat && roster::origin(&seat.keeper) == Origin::ThisBoot
    });
    let place = |row: &Row| (row.ticket, row.pid);
    let ahead = others
        .iter()
        .filter(|(_, row)| row.phase == Phase::Queued && place(row) < place(&work.row))
        .max_by_key(|(_, row)| place(row));
    if let Some(ahead) = ahead {
        return Ok(Some(vec![ahead.clone()]));
    }
    others.retain(|(_, row)| row.phase == Phase::Running);
    Ok((others.len() >= limit as usize).then_some(others))
}
