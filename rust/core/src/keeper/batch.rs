//! The keeper of one batch: it hands tasks to runners until none is left.
//!
//! Runners write their own results to the journal, so that those outlive the keeper.

use std::collections::BTreeMap;

use super::crew::{Crew, Departure};
use super::opening::{self, Opened, Round};
use super::room::Room;
use crate::error::Context;
use crate::protocol::{Assignment, Opening, Report, Shift, ToRunner};
use crate::runner::gate;
use crate::status::{Outcome, Tally, now_us};
use crate::store::control::{Action, Message};
use crate::store::record::{self, Ended, Event, Line};
use crate::store::{plan, sealed};
use crate::sys::channel::Channel;
use crate::sys::file;
use crate::sys::poll::Poll;
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Wake {
    Signals,
    Owner,
    Control,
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

struct Hand {
    /// None once the runner has hung up or is about to.
    link: Option<Channel>,
    errand: Option<Errand>,
}

struct Keeper {
    crew: Crew,
    round: Round,
    shift: ToRunner,
    batch_id: String,
    environment: Vec<u8>,
    hands: BTreeMap<u32, Hand>,
    /// Tasks between two attempts, which come before any other.
    retries: Vec<Errand>,
    concurrency: usize,
    room: Room,
    watching_owner: bool,
    halted: bool,
    /// Runners in a row that died before they had begun anything.
    false_starts: u32,
}

pub fn keep(crew: Crew, client: Channel, opening: &Opening, environment: Vec<u8>) -> Result<()> {
    let round = match opening::open(&crew, opening) {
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
        shift: ToRunner::Join(Box::new(Shift {
            batch_id: opening.batch_id.clone(),
            workspace: header.place.workspace.clone(),
            defaults,
            spool: opening.spool,
        })),
        concurrency: header.concurrency as usize,
        batch_id: opening.batch_id.clone(),
        crew,
        round,
        environment,
        hands: BTreeMap::new(),
        retries: Vec::new(),
        room: Room::default(),
        halted: false,
        false_starts: 0,
    };
    keeper.dispatch();
    keeper.crew.prune_if_due();
    while keeper.round.scheduler.counts.unfinished() > 0 {
        keeper.publish();
        keeper.turn();
        keeper.dispatch();
    }
    keeper.close();
    Ok(())
}

impl Keeper {
    fn turn(&mut self) {
        let mut poll = Poll::new();
        if self.watching_owner {
            poll.readable(Wake::Owner, &self.crew.owner);
        }
        poll.readable(Wake::Control, &self.crew.control);
        for (&seat, hand) in &self.hands {
            hand.link.iter().for_each(|link| poll.readable(Wake::Runner(seat), link));
        }
        poll.readable(Wake::Signals, &self.crew.inbox);
        let sweep = self.crew.next_sweep();
        let mut must_reap = sweep.is_some();
        for wake in poll.wait(sweep) {
            match wake {
                Wake::Owner => {
                    self.watching_owner = false;
                    self.stop(None);
                }
                Wake::Control => {
                    self.crew.control.collect().into_iter().for_each(|message| self.obey(message))
                }
                Wake::Runner(seat) => self.hear(seat),
                Wake::Signals => must_reap = true,
            }
        }
        if must_reap {
            self.crew.departures().into_iter().for_each(|departure| self.part_with(&departure));
        }
        if self.crew.inbox.told_to_quit() && !self.round.summary.stop_requested {
            self.stop(None);
        }
    }

    fn dispatch(&mut self) {
        while !self.retries.is_empty() || self.round.scheduler.has_ready() {
            let busy = self.hands.values().filter(|hand| hand.errand.is_some()).count();
            if busy >= self.concurrency {
                return;
            }
            match self.hand_out(busy) {
                Ok(()) => {}
                // Out of processes, descriptors or space: go on with those that we have.
                Err(_) if busy > 0 => self.concurrency = busy,
                Err(error) => self.give_up(&error),
            }
        }
    }

    fn hand_out(&mut self, busy: usize) -> Result<()> {
        let journal_from = self.room.take(&self.round.journal, busy as u64)?;
        let idle = self.hands.iter().find(|(_, hand)| hand.errand.is_none() && hand.link.is_some());
        let seat = match idle {
            Some((&seat, _)) => seat,
            None => self.hire()?,
        };
        let Round { scheduler, attempts, plan, .. } = &mut self.round;
        let limited = gate::limit(&self.crew.home, &plan.header.place.workspace)?.is_some();
        let tally = if limited { Tally::Queued } else { Tally::Running };
        let first_attempt = || {
            let task = scheduler.take()?;
            let attempt = attempts[task as usize];
            Some(Errand {
                task,
                attempt,
                counted_as: Tally::Running,
                journal_from,
                stop_requested: false,
            })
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
            self.put_back(errand);
        } else {
            hand.errand = Some(errand);
            if limited && self.halted {
                self.tell(|errand| errand.counted_as == Tally::Queued, &Action::Skip);
            }
        }
        Ok(())
    }

    fn hire(&mut self) -> Result<u32> {
        if self.false_starts > 20 + self.concurrency as u32 {
            return Err(Error::system(
                "start a runner",
                &std::io::Error::other("each dies at once"),
            ));
        }
        let (link, far_end) = Channel::pair().doing("start a runner")?;
        let seat = self.crew.hire(&far_end, true)?;
        drop(far_end);
        // If it is dead already, handing it a task will show that.
        let _ = link.send_with(&self.shift, &self.environment, &[]);
        self.hands.insert(seat, Hand { link: Some(link), errand: None });
        Ok(seat)
    }

    fn hear(&mut self, seat: u32) {
        let Some(hand) = self.hands.get_mut(&seat) else { return };
        let report = hand.link.as_ref().and_then(Channel::receive).map(|frame| frame.message);
        if matches!(report, None | Some(Report::Refused(_) | Report::Done { retiring: true, .. })) {
            hand.link = None;
        }
        let Some(errand) = &mut hand.errand else { return };

        match report {
            Some(Report::Admitted) => {
                let earlier = std::mem::replace(&mut errand.counted_as, Tally::Running);
                self.round.scheduler.counts.shift(earlier, Tally::Running, 1);
            }
            Some(Report::Done { tally, again, .. }) => {
                self.false_starts = 0;
                hand.errand
                    .take()
                    .into_iter()
                    .for_each(|errand| self.conclude(errand, tally, again));
            }
            Some(Report::Refused(error)) => {
                hand.errand.take().into_iter().for_each(|errand| self.put_back(errand));
                match self.hands.values().filter(|hand| hand.errand.is_some()).count() {
                    0 => self.give_up(&error),
                    busy => self.concurrency = busy,
                }
            }
            Some(Report::Taken(_) | Report::Accepted(_) | Report::Idle) | None => {}
        }
    }

    /// Accounts for whatever a dead runner had.
    fn part_with(&mut self, departure: &Departure) {
        while self.hands.get(&departure.seat).is_some_and(|hand| hand.link.is_some()) {
            self.hear(departure.seat);
        }
        match self.hands.remove(&departure.seat).and_then(|hand| hand.errand) {
            None => self.false_starts += 1,
            Some(errand) => match (self.find_result(&errand), &departure.row) {
                (Some(ended), _) => self.conclude(errand, ended.tally(), ended.again),
                // A runner fills in its row before it does anything else.
                (None, None) => {
                    self.false_starts += 1;
                    self.put_back(errand);
                }
                (None, Some(_)) => {
                    let options = &self.round.plan.header.options;
                    let used = errand.attempt - self.round.attempts[errand.task as usize];
                    // `retry_lost` alone still means one more try.
                    let again = options.retry_lost
                        && used < options.retries.max(1)
                        && !errand.stop_requested;
                    self.record_ends([(
                        errand.task,
                        errand.attempt,
                        Ended { again, ..Ended::lost(departure.tree_clean) },
                    )]);
                    self.conclude(errand, Tally::Lost, again);
                }
            },
        }
        self.crew.release(departure.seat);
    }

    /// A runner can die between storing a result and reporting it.
    fn find_result(&self, errand: &Errand) -> Option<Ended> {
        use std::io::{BufRead, BufReader, Seek, SeekFrom};
        let mut journal = &self.round.journal;
        journal.seek(SeekFrom::Start(errand.journal_from)).ok()?;
        let lines = BufReader::new(journal).split(b'\n').map_while(std::io::Result::ok);
        lines.filter_map(|line| record::parse(&line)).find_map(|line| match line.event {
            Event::Ended(ended)
                if (line.task, line.attempt) == (Some(errand.task), errand.attempt) =>
            {
                Some(ended)
            }
            _ => None,
        })
    }

    /// Queues an attempt that has not begun, unless it has been stopped meanwhile.
    fn put_back(&mut self, errand: Errand) {
        if errand.stop_requested {
            let error = self.round.summary.error.clone();
            self.record_ends([(
                errand.task,
                errand.attempt,
                Ended::unstarted(Outcome::Stopped, error),
            )]);
            self.conclude(errand, Tally::Stopped, false);
        } else {
            self.round.scheduler.counts.shift(errand.counted_as, Tally::Queued, 1);
            self.retries.push(Errand { counted_as: Tally::Queued, ..errand });
        }
    }

    fn conclude(&mut self, errand: Errand, tally: Tally, again: bool) {
        if again {
            return self.put_back(Errand { attempt: errand.attempt + 1, ..errand });
        }
        let skipped = self.round.scheduler.finish(errand.task, errand.counted_as, tally);
        self.record_skips(&skipped);
        let counts = self.round.scheduler.counts;
        let limit = self.round.plan.header.options.max_failures;
        if !self.halted && limit.is_some_and(|limit| counts.failed + counts.lost >= limit) {
            let reason = format!("the batch reached max_failures ({})", limit.unwrap_or_default());
            self.skip_the_rest(Some(reason));
        }
    }

    /// Running tasks go on, and no other starts.
    fn skip_the_rest(&mut self, reason: Option<String>) {
        self.halt(Tally::Skipped, reason);
        self.tell(|errand| errand.counted_as == Tally::Queued, &Action::Skip);
    }

    fn record_skips(&mut self, skipped: &[(u32, u32)]) {
        if skipped.is_empty() {
            return;
        }
        let plan = std::fs::File::open(self.crew.home.batch(&self.batch_id).plan()).ok();
        for some in skipped.chunks(256) {
            let name =
                |task| plan::read_task(plan.as_ref()?, task, self.round.plan.line(task)).ok()?.name;
            let ends: Vec<_> = some
                .iter()
                .map(|&(task, dependency)| {
                    let reason = name(dependency)
                        .map(|name| format!("its dependency {name:?} did not succeed"));
                    (
                        task,
                        self.round.attempts[task as usize],
                        Ended::unstarted(Outcome::Skipped, reason),
                    )
                })
                .collect();
            self.record_ends(ends);
        }
    }

    fn record_ends(&mut self, ends: impl IntoIterator<Item = (u32, u32, Ended)>) {
        let line =
            |(task, attempt, ended)| Line { task: Some(task), attempt, event: Event::Ended(ended) };
        self.record(&ends.into_iter().map(line).collect::<Vec<_>>());
    }

    fn record(&mut self, lines: &[Line]) {
        self.room.forget();
        // A task whose line cannot be written reads as lost once the batch is over.
        let _ = record::append(&self.round.journal, lines);
    }

    fn obey(&mut self, Message { to, action, .. }: Message) {
        let is_this_round =
            to.id == self.batch_id && to.task.is_none() && to.attempt == self.round.summary.round;
        if action == Action::Skip && is_this_round && !self.halted {
            self.skip_the_rest(None);
        }
        let Action::Stop { kill_after_s } = action else { return };
        match to.task {
            _ if to.id != self.batch_id => {}
            None if is_this_round => self.stop(kill_after_s),
            None => {}
            Some(task)
                if self
                    .round
                    .attempts
                    .get(task as usize)
                    .is_none_or(|&first| to.attempt < first) => {}
            Some(task) if self.round.scheduler.is_pending(task) => {
                let attempt = self.round.attempts[task as usize];
                self.put_back(Errand {
                    task,
                    attempt,
                    counted_as: Tally::Queued,
                    journal_from: 0,
                    stop_requested: true,
                });
            }
            Some(task) => self.stop_errands(|errand| errand.task == task, kill_after_s),
        }
    }

    fn stop(&mut self, kill_after_s: Option<f64>) {
        if !std::mem::replace(&mut self.round.summary.stop_requested, true) {
            self.halt(Tally::Stopped, None);
        }
        self.stop_errands(|_| true, kill_after_s);
    }

    fn give_up(&mut self, error: &Error) {
        self.round.summary.stop_requested = true;
        self.halt(Tally::Stopped, Some(record::clip(&error.message)));
        self.stop_errands(|_| true, None);
    }

    fn stop_errands(&mut self, chosen: impl Fn(&Errand) -> bool, kill_after_s: Option<f64>) {
        self.tell(&chosen, &Action::Stop { kill_after_s });
        let held = self.hands.values_mut().filter_map(|hand| hand.errand.as_mut());
        held.filter(|errand| chosen(errand)).for_each(|errand| errand.stop_requested = true);
        let between_attempts: Vec<_> =
            self.retries.extract_if(.., |errand| chosen(errand)).collect();
        for errand in between_attempts {
            self.put_back(Errand { stop_requested: true, ..errand });
        }
    }

    fn tell(&self, chosen: impl Fn(&Errand) -> bool, action: &Action) {
        for hand in self.hands.values().filter(|hand| hand.errand.as_ref().is_some_and(&chosen)) {
            // A runner that cannot be told is dead, and its tree is about to be killed.
            let _ = hand.link.as_ref().map(|link| link.send(&ToRunner::Control(action.clone())));
        }
    }

    /// One line stands for all the tasks that will now never start, however many they are.
    fn halt(&mut self, tally: Tally, error: Option<String>) {
        self.halted = true;
        let errands =
            self.hands.values().filter_map(|hand| hand.errand.as_ref()).chain(&self.retries);
        let except = errands.map(|errand| errand.task).collect();
        let event = Event::Halted { at_us: now_us(), tally, except, error: error.clone() };
        self.record(&[Line { task: None, attempt: self.round.summary.round, event }]);
        self.round.scheduler.halt(tally);
        self.round.summary.error = self.round.summary.error.take().or(error);
    }

    fn publish(&mut self) {
        self.round.summary.counts = self.round.scheduler.counts;
        // A summary that is torn or stale sends readers to the journal.
        let _ = sealed::write(&self.round.summary_file, &self.round.summary);
        self.crew.bells.progressed();
    }

    fn close(&mut self) {
        // Without this lock, a retry could begin before our last summary lands on top of its own.
        let lock = file::private()
            .open(self.crew.home.batch(&self.batch_id).plan())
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
        let _ = self.crew.roster.clear(crate::store::roster::KEEPER_SEAT);
        self.crew.bells.state_changed();
        self.hands.clear();
        while !self.crew.is_empty() {
            let mut poll = Poll::new();
            poll.readable((), &self.crew.inbox);
            poll.wait(self.crew.next_sweep()).for_each(drop);
            self.crew.departures();
        }
    }
}
