//! Every decision about one round of a batch, with no I/O and no clock.
//!
//! A driver, which is a local keeper or a Ray coordinator, feeds it [`Event`]s and carries out the
//! [`Effect`]s in their order. A *holder* is the driver's own number for whatever runs a task.

use std::collections::BTreeMap;
use std::time::Duration;

use super::scheduler::Scheduler;
use super::throttle::Throttle;
use crate::spec::BatchOptions;
use crate::status::{Counts, Outcome, Tally};
use crate::store::control::{Action, Termination};
use crate::store::ledger::Ledger;
use crate::store::record::{Ended, clip};

#[derive(Clone, Debug)]
pub enum Event {
    /// The holder has room for so many tasks.
    Room {
        holder: u32,
        tasks: usize,
    },
    /// The holder has helped itself to a task that [`BatchState::offer_after`] named.
    Claimed {
        holder: u32,
        task: u32,
    },
    Started(u32),
    /// The attempt's end is in the journal, with `again` as its `may_retry` allowed.
    Stored {
        task: u32,
        tally: Tally,
        again: bool,
    },
    /// The attempt is over, and its end is not in the journal.
    Ended(u32, Box<Ended>),
    /// The attempt has certainly not begun, and its holder will not begin it.
    Returned(u32),
    Stop(Termination),
    /// An `attempt` of an earlier round means nothing.
    StopTask {
        task: u32,
        attempt: u32,
        how: Termination,
    },
    /// Running tasks go on, and no other starts.
    SkipTheRest,
    /// No more than the `busy` tasks could be started, for want of processes, memory or space.
    Shortage {
        busy: usize,
        cause: String,
    },
    /// The time of the latest [`Effect::SetTimer`] has passed.
    Timer,
    /// Nothing can run, for this reason.
    GiveUp(String),
}

#[derive(Clone, Debug)]
pub enum Effect {
    Start(Attempt),
    Tell { holder: u32, task: u32, action: Action },
    SetTimer(Duration),
    Record(Record),
}

/// What goes into the journal.
#[derive(Clone, Debug)]
pub enum Record {
    Ended {
        task: u32,
        attempt: u32,
        ended: Box<Ended>,
    },
    /// Each task with the dependency that let it down.
    Skipped(Vec<(u32, u32)>),
    /// One line stands for all the tasks that will never start, however many they are.
    Halted {
        tally: Tally,
        except: Vec<u32>,
        error: Option<String>,
    },
    Warning(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub task: u32,
    pub number: u32,
    /// Whether another attempt follows if this one fails and nobody has stopped it.
    pub may_retry: bool,
}

/// A task that a holder has.
#[derive(Clone, Copy, Debug)]
pub struct InFlight {
    pub holder: u32,
    pub attempt: u32,
    /// Queued until it has started, and then running.
    pub tally: Tally,
    stop_requested: bool,
}

pub struct BatchState {
    scheduler: Scheduler,
    throttle: Throttle,
    options: BatchOptions,
    /// The attempt with which each task begins this round.
    first_attempts: Vec<u32>,
    in_flight: BTreeMap<u32, InFlight>,
    /// Tasks between two attempts, each with its next. They come before any other.
    retries: BTreeMap<u32, u32>,
    halted_as: Option<Tally>,
    error: Option<String>,
    effects: Vec<Effect>,
}

impl BatchState {
    /// The state that a journal describes, given the holder of each task that has one. A driver
    /// can die between a decision and what follows from it, so the effects make up for that.
    pub fn new(
        ledger: &Ledger,
        edges: Vec<(u32, u32)>,
        holders: &BTreeMap<u32, u32>,
    ) -> (Self, Vec<Effect>) {
        let header = &ledger.plan.header;
        let mut state = Self {
            scheduler: Scheduler::new(ledger.entries.iter().map(|entry| entry.tally), edges),
            throttle: Throttle::new(header.concurrency as usize),
            options: header.options.clone(),
            first_attempts: (0..header.total).map(|task| ledger.first_attempt(task)).collect(),
            in_flight: BTreeMap::new(),
            retries: BTreeMap::new(),
            halted_as: ledger.halted_as,
            error: ledger.summary.error.clone(),
            effects: Vec::new(),
        };

        let entries = || (0..).zip(&ledger.entries);
        for (task, entry) in entries().filter(|(_, entry)| !entry.tally.is_final()) {
            if let Some(&holder) = holders.get(&task) {
                state.scheduler.take_this(task);
                state.hold(holder, task, entry.attempt);
                state.count_as(task, entry.tally);
            } else if state.is_retry(task, entry.attempt) {
                state.scheduler.take_this(task);
                state.retries.insert(task, entry.attempt);
            }
        }

        if let Some(tally) = state.halted_as {
            state.scheduler.halt(tally);
            state.tell_unstarted_to_skip();
        }
        for (task, entry) in entries().filter(|(_, entry)| entry.tally.is_final()) {
            state.pass_on(task, entry.tally);
        }
        let is_stopped = state.is_stopped();
        state.stop_tasks(
            |task| is_stopped || ledger.entries[task as usize].stopping,
            &Termination::default(),
        );

        let effects = std::mem::take(&mut state.effects);
        (state, effects)
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        match event {
            Event::Room { holder, tasks } => self.hand_out(holder, tasks),
            Event::Claimed { holder, task } => {
                self.scheduler.take_this(task);
                self.hold(holder, task, self.first_attempt(task));
            }
            Event::Started(task) => self.count_as(task, Tally::Running),
            Event::Stored { task, tally, again } => self.conclude(task, tally, again),
            Event::Ended(task, ended) => self.end(task, ended),
            Event::Returned(task) => {
                if let Some(held) = self.release(task) {
                    self.requeue(task, held.attempt, held.stop_requested);
                }
            }
            Event::Stop(how) => self.stop(&how, None),
            Event::StopTask { task, attempt, how } => self.stop_task(task, attempt, &how),
            Event::SkipTheRest => self.skip_the_rest(None),
            Event::Shortage { busy, cause } => self.slow_down(busy, &cause),
            Event::Timer => self.effects.extend(self.throttle.raise().map(Effect::SetTimer)),
            Event::GiveUp(reason) => self.stop(&Termination::default(), Some(clip(&reason))),
        }
        std::mem::take(&mut self.effects)
    }

    pub fn counts(&self) -> Counts {
        self.scheduler.counts
    }

    pub fn is_stopped(&self) -> bool {
        self.halted_as == Some(Tally::Stopped)
    }

    pub fn error(&self) -> Option<&String> {
        self.error.as_ref()
    }

    /// How many tasks may run at once, at present.
    pub fn concurrency(&self) -> usize {
        self.throttle.allowed
    }

    /// Whether an [`Event::Room`] would start anything.
    pub fn has_ready(&mut self) -> bool {
        !self.retries.is_empty() || self.scheduler.peek().is_some()
    }

    pub fn in_flight(&self) -> &BTreeMap<u32, InFlight> {
        &self.in_flight
    }

    pub fn first_attempt(&self, task: u32) -> u32 {
        self.first_attempts[task as usize]
    }

    /// The attempt that a task is at. None once it is over.
    pub fn attempt(&self, task: u32) -> Option<u32> {
        let held = self.in_flight.get(&task).map(|held| held.attempt);
        let first = || self.scheduler.is_pending(task).then(|| self.first_attempt(task));
        held.or(self.retries.get(&task).copied()).or_else(first)
    }

    /// How many more failures halt the batch, if any number does.
    pub fn failures_left(&self) -> Option<u32> {
        let limit = self.options.max_failures.filter(|_| self.halted_as.is_none())?;
        Some(limit.saturating_sub(self.counts().failed + self.counts().lost))
    }

    /// The next in line after `task`, if there is nothing to decide between one and the next.
    /// It stays pending until it is [`Event::Claimed`], so offers must be withdrawn before any
    /// event but that one, `Started` and `Stored`.
    pub fn offer_after(&self, task: Option<u32>) -> Option<Attempt> {
        let next = self.may_offer().then(|| self.scheduler.follower(task))??;
        Some(self.describe(next, self.first_attempt(next)))
    }

    pub fn may_offer(&self) -> bool {
        self.retries.is_empty()
            && self.options.max_failures.is_none()
            && !self.throttle.is_lowered()
    }

    /// The retry policy: whether an attempt that ends as `tally` is followed by another.
    fn deserves_retry(&self, task: u32, attempt: u32, tally: Tally) -> bool {
        let allowed = match tally {
            Tally::Failed => self.options.retries,
            // `retry_lost` alone still means one more try.
            Tally::Lost if self.options.retry_lost => self.options.retries.max(1),
            _ => 0,
        };
        attempt - self.first_attempt(task) < allowed
    }

    fn is_retry(&self, task: u32, attempt: u32) -> bool {
        attempt > self.first_attempt(task)
    }

    fn describe(&self, task: u32, number: u32) -> Attempt {
        Attempt { task, number, may_retry: self.deserves_retry(task, number, Tally::Failed) }
    }

    fn hand_out(&mut self, holder: u32, tasks: usize) {
        for _ in 0..tasks {
            let retry = self.retries.pop_first();
            let first = || self.scheduler.take().map(|task| (task, self.first_attempt(task)));
            let Some((task, attempt)) = retry.or_else(first) else { return };
            self.hold(holder, task, attempt);
            self.effects.push(Effect::Start(self.describe(task, attempt)));
        }
    }

    fn hold(&mut self, holder: u32, task: u32, attempt: u32) {
        let held = InFlight { holder, attempt, tally: Tally::Queued, stop_requested: false };
        self.in_flight.insert(task, held);
    }

    fn count_as(&mut self, task: u32, tally: Tally) {
        if let Some(held) = self.in_flight.get_mut(&task) {
            self.scheduler.counts.shift(held.tally, tally, 1);
            held.tally = tally;
        }
    }

    /// Takes a task from its holder. It counts as queued.
    fn release(&mut self, task: u32) -> Option<InFlight> {
        self.count_as(task, Tally::Queued);
        self.in_flight.remove(&task)
    }

    fn end(&mut self, task: u32, mut ended: Box<Ended>) {
        let Some(&InFlight { attempt, stop_requested, .. }) = self.in_flight.get(&task) else {
            return;
        };
        let tally = ended.tally();
        let again = !stop_requested && self.deserves_retry(task, attempt, tally);
        ended.again = again;
        self.effects.push(Effect::Record(Record::Ended { task, attempt, ended }));
        self.conclude(task, tally, again);
    }

    fn conclude(&mut self, task: u32, tally: Tally, again: bool) {
        let Some(held) = self.release(task) else { return };
        self.throttle.note_progress();
        match again {
            true => self.requeue(task, held.attempt + 1, held.stop_requested),
            false => self.finish(task, tally),
        }
    }

    /// Queues an attempt that has not begun, unless it is too late for it.
    fn requeue(&mut self, task: u32, attempt: u32, stop_requested: bool) {
        if stop_requested {
            self.end_unstarted(task, attempt, Outcome::Stopped);
        } else if self.is_retry(task, attempt) {
            self.retries.insert(task, attempt);
        } else if self.halted_as.is_some() {
            self.end_unstarted(task, attempt, Outcome::Skipped);
        } else {
            self.scheduler.give_back(task);
        }
    }

    fn end_unstarted(&mut self, task: u32, attempt: u32, outcome: Outcome) {
        let error = self.error.clone();
        let ended = Box::new(Ended { outcome, error, tree_clean: true, ..Ended::default() });
        let tally = ended.tally();
        self.effects.push(Effect::Record(Record::Ended { task, attempt, ended }));
        self.finish(task, tally);
    }

    fn finish(&mut self, task: u32, tally: Tally) {
        self.scheduler.finish(task, tally);
        self.pass_on(task, tally);
    }

    /// Draws the consequences of a task's end for the others.
    fn pass_on(&mut self, task: u32, tally: Tally) {
        let skipped = self.scheduler.settle_dependants(task, tally);
        if !skipped.is_empty() {
            self.effects.push(Effect::Record(Record::Skipped(skipped)));
        }

        if let (Some(0), Some(limit)) = (self.failures_left(), self.options.max_failures) {
            self.skip_the_rest(Some(format!("the batch reached max_failures ({limit})")));
        }
    }

    fn skip_the_rest(&mut self, reason: Option<String>) {
        if self.halted_as.is_none() {
            self.halt(Tally::Skipped, reason);
            self.tell_unstarted_to_skip();
        }
    }

    fn tell_unstarted_to_skip(&mut self) {
        for (&task, &InFlight { holder, attempt, tally, .. }) in &self.in_flight {
            if tally == Tally::Queued && !self.is_retry(task, attempt) && !self.is_stopped() {
                self.effects.push(Effect::Tell { holder, task, action: Action::Skip });
            }
        }
    }

    fn halt(&mut self, tally: Tally, error: Option<String>) {
        self.halted_as = Some(tally);
        self.error = self.error.take().or(error.clone());
        self.scheduler.halt(tally);

        let except = self.in_flight.keys().chain(self.retries.keys()).copied().collect();
        self.effects.push(Effect::Record(Record::Halted { tally, except, error }));
    }

    fn stop(&mut self, how: &Termination, error: Option<String>) {
        if !self.is_stopped() {
            self.halt(Tally::Stopped, error);
        }
        self.stop_tasks(|_| true, how);
    }

    fn stop_task(&mut self, task: u32, attempt: u32, how: &Termination) {
        match self.first_attempts.get(task as usize) {
            Some(&first) if attempt >= first && self.scheduler.is_pending(task) => {
                self.end_unstarted(task, first, Outcome::Stopped);
            }
            Some(&first) if attempt >= first => self.stop_tasks(|other| other == task, how),
            _ => {}
        }
    }

    /// Stops those of the chosen tasks that are in flight or between attempts.
    fn stop_tasks(&mut self, is_chosen: impl Fn(u32) -> bool, how: &Termination) {
        // The queued first, or they would take the slots that the running ones leave.
        for tally in [Tally::Queued, Tally::Running] {
            for (&task, held) in &mut self.in_flight {
                if held.tally == tally && is_chosen(task) {
                    held.stop_requested = true;
                    let (holder, action) = (held.holder, Action::Stop(how.clone()));
                    self.effects.push(Effect::Tell { holder, task, action });
                }
            }
        }

        let waiting = std::mem::take(&mut self.retries);
        for (task, attempt) in waiting {
            self.requeue(task, attempt, is_chosen(task));
        }
    }

    fn slow_down(&mut self, busy: usize, cause: &str) {
        if busy > 0 && !self.throttle.has_held_back {
            let warning = format!("fewer tasks ran at once than were asked for: {}", clip(cause));
            self.effects.push(Effect::Record(Record::Warning(warning)));
        }

        match self.throttle.lower(busy) {
            Some(delay) => self.effects.push(Effect::SetTimer(delay)),
            None => self.stop(&Termination::default(), Some(clip(cause))),
        }
    }
}
