//! The keeper of one batch: it hands tasks to runners until none is left.
//!
//! Runners write their own results to the journal, so that those outlive the keeper.

mod endings;
mod offers;
mod room;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use self::offers::{NAP, Offers};
use self::room::Room;
use super::opening::{self, Opened, Round};
use super::runners::Runners;
use crate::error::Context;
use crate::protocol::{Assignment, BatchContext, Opening, Report, ToRunner};
use crate::status::{Tally, now_us};
use crate::store::control::Action;
use crate::store::record::{Event, Line};
use crate::store::running_limit;
use crate::store::sealed;
use crate::sys::channel::Channel;
use crate::sys::file;
use crate::sys::poll::{self, Poll};
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Wake {
    Signals,
    Owner,
    Control,
    Limit,
    Runner(u32),
}

/// A task that a runner has.
#[derive(Clone, Copy)]
struct Errand {
    task: u32,
    attempt: u32,
    /// Queued while it waits for the workspace's limit, and otherwise running.
    counted_as: Tally,
    /// None of its lines lie before this point of the journal.
    journal_from: u64,
    stop_requested: bool,
}

impl Errand {
    fn new(task: u32, attempt: u32, counted_as: Tally, journal_from: u64) -> Self {
        Self { task, attempt, counted_as, journal_from, stop_requested: false }
    }
}

struct Hand {
    /// None once the runner has hung up or is about to.
    link: Option<Channel>,
    /// The first is the one that it reports next. Any others it has claimed since, one by one.
    errands: VecDeque<Errand>,
}

struct Keeper {
    runners: Runners,
    round: Round,
    context: ToRunner,
    batch_id: String,
    environment: Vec<u8>,
    hands: BTreeMap<u32, Hand>,
    /// Tasks between two attempts, which come before any other.
    retries: Vec<Errand>,
    concurrency: usize,
    room: Room,
    limit_bell: Option<std::fs::File>,
    offers: Option<Offers>,
    /// When the last two tasks were reported, the later one first.
    reported: [Option<Instant>; 2],
    watching_owner: bool,
    halted: bool,
    /// Runners in a row that died before they had begun anything.
    false_starts: u32,
}

pub fn keep(
    runners: Runners,
    client: Channel,
    opening: &Opening,
    environment: Vec<u8>,
) -> Result<()> {
    let round = match opening::open(&runners, opening) {
        Ok(Opened::Round(round)) => *round,
        Ok(Opened::Already(batch_id)) => {
            return client.send(&Report::Accepted(batch_id)).doing("reply");
        }
        Err(error) => return client.send(&Report::Refused(error)).doing("reply"),
    };
    // The batch goes on whether or not its caller is still there.
    let _ = client.send(&Report::Accepted(opening.batch_id.clone()));
    drop(client);
    let header = &round.plan.header;
    let mut defaults = header.options.defaults.clone();
    defaults.lifetime = opening.lifetime.or(defaults.lifetime);
    let mut keeper = Keeper {
        watching_owner: defaults.ends_with_owner(),
        context: ToRunner::Join(Box::new(BatchContext {
            batch_id: opening.batch_id.clone(),
            workspace: header.place.workspace.clone(),
            defaults,
            spool: opening.spool,
        })),
        concurrency: header.concurrency as usize,
        batch_id: opening.batch_id.clone(),
        runners,
        round,
        environment,
        hands: BTreeMap::new(),
        retries: Vec::new(),
        room: Room::default(),
        limit_bell: None,
        offers: Offers::new(),
        reported: [None; 2],
        halted: false,
        false_starts: 0,
    };
    keeper.dispatch();
    keeper.runners.prune_if_due();
    while keeper.round.scheduler.counts.unfinished() > 0 {
        keeper.publish();
        keeper.turn();
        keeper.dispatch();
        keeper.offer();
    }
    keeper.close();
    Ok(())
}

impl Keeper {
    fn turn(&mut self) {
        let nap_until = self.has_offers().then(|| Instant::now() + NAP);
        if self.offers_are_plenty() {
            // Reports gather meanwhile, and one wake-up serves them all.
            self.listen(false, nap_until);
        }
        self.listen(true, nap_until);
    }

    fn listen(&mut self, to_runners: bool, until: Option<Instant>) {
        let mut poll = Poll::new();
        if self.watching_owner {
            poll.readable(Wake::Owner, &self.runners.owner);
        }
        poll.readable(Wake::Control, &self.runners.control);
        self.limit_bell.iter().for_each(|bell| poll.readable(Wake::Limit, bell));
        for (&seat, hand) in self.hands.iter().filter(|_| to_runners) {
            hand.link.iter().for_each(|link| poll.readable(Wake::Runner(seat), link));
        }
        poll.readable(Wake::Signals, &self.runners.inbox);
        let sweep = self.runners.next_sweep();
        let mut must_reap = sweep.is_some();
        for wake in poll.wait(sweep.into_iter().chain(until).min()) {
            match wake {
                Wake::Owner => {
                    self.watching_owner = false;
                    self.stop(&Default::default());
                }
                Wake::Control => self
                    .runners
                    .control
                    .collect()
                    .into_iter()
                    .for_each(|message| self.obey(message)),
                Wake::Runner(seat) => {
                    self.hear(seat);
                    while self.has_offers()
                        && self.hands[&seat].link.as_ref().is_some_and(poll::is_readable)
                    {
                        self.hear(seat);
                    }
                }
                Wake::Limit => self.limit_bell = None,
                Wake::Signals => must_reap = true,
            }
        }
        if must_reap {
            self.runners.departures().into_iter().for_each(|departure| self.part_with(&departure));
        }
        if self.runners.inbox.told_to_quit() && !self.round.summary.stop_requested {
            self.stop(&Default::default());
        }
    }

    fn busy(&self) -> usize {
        self.hands.values().filter(|hand| !hand.errands.is_empty()).count()
    }

    fn dispatch(&mut self) {
        while !self.retries.is_empty() || self.round.scheduler.has_ready() {
            let busy = self.busy();
            if busy >= self.concurrency || self.waits_for_limit(busy) {
                return;
            }
            self.withdraw_offers();
            match self.hand_out(busy) {
                Ok(()) => {}
                // Out of processes, descriptors or space: go on with those that we have.
                Err(_) if busy > 0 => self.concurrency = busy,
                Err(error) => self.give_up(&error),
            }
        }
    }

    /// Only one task at a time queues for the workspace's limit, which keeps them in order.
    fn waits_for_limit(&mut self, busy: usize) -> bool {
        let mut firsts = self.hands.values().filter_map(|hand| hand.errands.front());
        if firsts.any(|errand| errand.counted_as == Tally::Queued) {
            return true;
        }
        // Nor may it take the slot of a task that fails before we have counted that failure.
        let (home, header) = (&self.runners.home, &self.round.plan.header);
        let is_full = || {
            header.options.max_failures.is_some()
                && running_limit::read(home, &header.place.workspace)
                    .ok()
                    .flatten()
                    .is_some_and(|limit| busy >= limit as usize)
        };
        if !is_full() {
            self.limit_bell = None;
            return false;
        }
        self.limit_bell = running_limit::listen_for_change(home, &header.place.workspace);
        // The limit may have changed before we listened.
        is_full()
    }

    fn hand_out(&mut self, busy: usize) -> Result<()> {
        let journal_from = self.room.take(&self.round.journal, busy as u64)?;
        let idle =
            self.hands.iter().find(|(_, hand)| hand.errands.is_empty() && hand.link.is_some());
        let seat = match idle {
            Some((&seat, _)) => seat,
            None => self.start_runner()?,
        };
        let Round { scheduler, attempts, plan, .. } = &mut self.round;
        let limited =
            running_limit::read(&self.runners.home, &plan.header.place.workspace)?.is_some();
        let tally = if limited { Tally::Queued } else { Tally::Running };
        let first_attempt = || {
            let task = scheduler.take()?;
            Some(Errand::new(task, attempts[task as usize], Tally::Running, journal_from))
        };
        let Some(mut errand) = self.retries.pop().or_else(first_attempt) else { return Ok(()) };
        scheduler.counts.shift(errand.counted_as, tally, 1);
        (errand.counted_as, errand.journal_from) = (tally, journal_from);
        let Errand { task, attempt, .. } = errand;
        let may_retry = attempt - attempts[task as usize] < plan.header.options.retries;
        let order =
            ToRunner::Task(Assignment { task, attempt, line: plan.line(task), may_retry, limited });
        let hand = self.hands.get_mut(&seat).expect("the seat was just found");
        if hand.link.take_if(|link| link.send(&order).is_err()).is_some() {
            // The runner died while idle, so the task has certainly not begun.
            self.false_starts += 1;
            self.put_back(errand);
        } else {
            hand.errands.push_back(errand);
            if limited && self.halted {
                self.tell(|errand| errand.counted_as == Tally::Queued, &Action::Skip);
            }
        }
        Ok(())
    }

    fn start_runner(&mut self) -> Result<u32> {
        if self.false_starts > 20 + self.concurrency as u32 {
            return Err(Error::system(
                "start a runner",
                &std::io::Error::other("each dies at once"),
            ));
        }
        let (link, far_end) = Channel::pair().doing("start a runner")?;
        let seat = self.runners.start_runner(&far_end, true)?;
        drop(far_end);
        // If it is dead already, handing it a task will show that.
        let ring = self.offers.as_ref().map(Offers::memory);
        let _ = link.send_with(&self.context, &self.environment, ring.as_slice());
        self.hands.insert(seat, Hand { link: Some(link), errands: VecDeque::new() });
        Ok(seat)
    }

    fn hear(&mut self, seat: u32) {
        let Some(hand) = self.hands.get_mut(&seat) else { return };
        let report = hand.link.as_ref().and_then(Channel::receive).map(|frame| frame.message);
        if matches!(report, None | Some(Report::Refused(_) | Report::Done { retiring: true, .. })) {
            hand.link = None;
        }
        match report {
            Some(Report::Admitted) => self.count_as_running(seat),
            Some(Report::Done { tally, again, .. }) => {
                let errand = hand.errands.pop_front();
                (self.false_starts, self.reported) = (0, [Some(Instant::now()), self.reported[0]]);
                self.note_claims();
                self.count_as_running(seat);
                errand.into_iter().for_each(|errand| self.conclude(errand, tally, again));
            }
            Some(Report::Refused(error)) => {
                let Some(errand) = hand.errands.pop_front() else { return };
                self.put_back(errand);
                match self.busy() {
                    0 => self.give_up(&error),
                    busy => self.concurrency = busy,
                }
            }
            Some(Report::Taken(_) | Report::Accepted(_) | Report::Idle) | None => {}
        }
    }

    fn count_as_running(&mut self, seat: u32) {
        if let Some(errand) = self.hands.get_mut(&seat).and_then(|hand| hand.errands.front_mut()) {
            let earlier = std::mem::replace(&mut errand.counted_as, Tally::Running);
            self.round.scheduler.counts.shift(earlier, Tally::Running, 1);
        }
    }

    fn publish(&mut self) {
        self.round.summary.counts = self.round.scheduler.counts;
        // A summary that is torn or stale sends readers to the journal.
        let _ = sealed::write(&self.round.summary_file, &self.round.summary);
        self.runners.bells.progressed();
    }

    fn close(&mut self) {
        // Without this lock, a retry could begin before our last summary lands on top of its own.
        let lock = file::private()
            .open(self.runners.home.batch(&self.batch_id).plan())
            .and_then(file::Exclusive::wait_for);
        let at_us = now_us();
        self.record(&[Line {
            task: None,
            attempt: self.round.summary.round,
            event: Event::Closed { at_us },
        }]);
        let summary = &mut self.round.summary;
        summary.journal_bytes = self.round.journal.metadata().map_or(0, |journal| journal.len());
        (summary.finished, summary.ended_us) = (true, Some(at_us));
        self.publish();
        drop(lock);
        let _ = self.runners.roster.clear(crate::store::address::KEEPER_SEAT);
        self.runners.bells.state_changed();
        self.hands.clear();
        while !self.runners.is_empty() {
            let mut poll = Poll::new();
            poll.readable((), &self.runners.inbox);
            poll.wait(self.runners.next_sweep()).for_each(drop);
            self.runners.departures();
        }
    }
}
