//! How a batch's tasks end: by their results, with their runners, skipped, or stopped.

use super::{Errand, Keeper};
use crate::Error;
use crate::keeper::runners::Departure;
use crate::protocol::ToRunner;
use crate::status::{Outcome, Tally, now_us};
use crate::store::control::{Action, Message, Termination};
use crate::store::plan;
use crate::store::record::{self, Ended, Event, Line};

impl Keeper {
    /// Accounts for whatever a dead runner had.
    pub(super) fn part_with(&mut self, departure: &Departure) {
        while self.hands.get(&departure.seat).is_some_and(|hand| hand.link.is_some()) {
            self.hear(departure.seat);
        }
        self.withdraw_offers();
        let errands =
            self.hands.remove(&departure.seat).map(|hand| hand.errands).unwrap_or_default();
        self.false_starts += u32::from(errands.is_empty());
        for errand in errands {
            let row = departure.row.as_ref().filter(|row| row.address.task == Some(errand.task));
            match (self.find_result(&errand), row) {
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
            }
        }
        self.runners.release(departure.seat);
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
    pub(super) fn put_back(&mut self, errand: Errand) {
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

    pub(super) fn conclude(&mut self, errand: Errand, tally: Tally, again: bool) {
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
        let plan = std::fs::File::open(self.runners.home.batch(&self.batch_id).plan()).ok();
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

    pub(super) fn record(&mut self, lines: &[Line]) {
        self.room.forget();
        // A task whose line cannot be written reads as lost once the batch is over.
        let _ = record::append(&self.round.journal, lines);
    }

    pub(super) fn obey(&mut self, Message { to, action, .. }: Message) {
        self.withdraw_offers();
        let is_this_round =
            to.id == self.batch_id && to.task.is_none() && to.attempt == self.round.summary.round;
        if action == Action::Skip && is_this_round && !self.halted {
            self.skip_the_rest(None);
        }
        let Action::Stop(how) = action else { return };
        match to.task {
            _ if to.id != self.batch_id => {}
            None if is_this_round => self.stop(&how),
            None => {}
            Some(task)
                if self
                    .round
                    .attempts
                    .get(task as usize)
                    .is_none_or(|&first| to.attempt < first) => {}
            Some(task) if self.round.scheduler.is_pending(task) => {
                let attempt = self.round.attempts[task as usize];
                let errand = Errand::new(task, attempt, Tally::Queued, 0);
                self.put_back(Errand { stop_requested: true, ..errand });
            }
            Some(task) => self.stop_errands(|errand| errand.task == task, &how),
        }
    }

    pub(super) fn stop(&mut self, how: &Termination) {
        if !std::mem::replace(&mut self.round.summary.stop_requested, true) {
            self.halt(Tally::Stopped, None);
        }
        self.stop_errands(|_| true, how);
    }

    pub(super) fn give_up(&mut self, error: &Error) {
        self.round.summary.stop_requested = true;
        self.halt(Tally::Stopped, Some(record::clip(&error.message)));
        self.stop_errands(|_| true, &Termination::default());
    }

    fn stop_errands(&mut self, chosen: impl Fn(&Errand) -> bool, how: &Termination) {
        // The queued first, or they would take the slots that the running ones leave.
        for tally in [Tally::Queued, Tally::Running] {
            self.tell(
                |errand| errand.counted_as == tally && chosen(errand),
                &Action::Stop(how.clone()),
            );
        }
        let held = self.hands.values_mut().flat_map(|hand| &mut hand.errands);
        held.filter(|errand| chosen(errand)).for_each(|errand| errand.stop_requested = true);
        let between_attempts: Vec<_> =
            self.retries.extract_if(.., |errand| chosen(errand)).collect();
        for errand in between_attempts {
            self.put_back(Errand { stop_requested: true, ..errand });
        }
    }

    pub(super) fn tell(&self, chosen: impl Fn(&Errand) -> bool, action: &Action) {
        for hand in self.hands.values() {
            // Any errand before the last is over.
            if let (Some(link), Some(errand)) =
                (&hand.link, hand.errands.back().filter(|errand| chosen(errand)))
            {
                // A runner that cannot be told is dead, and its tree is about to be killed.
                let _ = link.send(&ToRunner::Control { task: errand.task, action: action.clone() });
            }
        }
    }

    /// One line stands for all the tasks that will now never start, however many they are.
    fn halt(&mut self, tally: Tally, error: Option<String>) {
        self.withdraw_offers();
        self.halted = true;
        let errands = self.hands.values().flat_map(|hand| &hand.errands).chain(&self.retries);
        let except = errands.map(|errand| errand.task).collect();
        let event = Event::Halted { at_us: now_us(), tally, except, error: error.clone() };
        self.record(&[Line { task: None, attempt: self.round.summary.round, event }]);
        self.round.scheduler.halt(tally);
        self.round.summary.error = self.round.summary.error.take().or(error);
    }
}
