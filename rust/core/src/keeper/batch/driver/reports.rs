//! What a batch's keeper makes of its runners' reports, and of their deaths.

use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::time::Instant;

use super::Keeper;
use crate::keeper::batch::events::Event;
use crate::keeper::runners::Departure;
use crate::protocol::{Remains, Report};
use crate::status::Tally;
use crate::store::record::{self, Ended};
use crate::sys::channel::Channel;

impl Keeper {
    /// Counts the seat's tasks that need no report, up to the first that does.
    pub(super) fn count_successes(&mut self, seat: u32) {
        while let Some(slot) = self.slots.get_mut(&seat).filter(|slot| slot.has_first_succeeded())
            && let Some(task) = slot.succeeded.pop_front()
        {
            slot.tasks.pop_front();
            self.false_starts = 0;
            self.reported = [Some(Instant::now()), self.reported[0]];
            self.round.sync_soon();
            self.count_first_as_running(seat);
            self.step(Event::Stored { task, tally: Tally::Succeeded, again: false });
        }
    }

    pub(super) fn hear(&mut self, seat: u32) {
        let Some(slot) = self.slots.get(&seat) else { return };
        let report = slot.link.as_ref().and_then(Channel::receive).map(|frame| frame.message);
        self.has_heard = true;

        // The report is about the task that follows those.
        self.note_claims();
        self.count_successes(seat);
        let Some(slot) = self.slots.get_mut(&seat) else { return };
        if matches!(report, None | Some(Report::Refused(_) | Report::Done { retiring: true, .. })) {
            slot.link = None;
        }

        match report {
            Some(Report::Admitted) => self.count_first_as_running(seat),
            Some(Report::Done { tally, again, warning, remains, cold, .. }) => {
                let Some((task, _)) = slot.tasks.pop_front() else { return };
                self.false_starts = 0;
                self.reported = [Some(Instant::now()), self.reported[0]];
                self.count_first_as_running(seat);
                if let Some(warning) = warning.filter(|_| !again) {
                    self.round.summary.warnings.note(task, tally, &warning);
                }
                if let Some(reason) = cold.filter(|_| !again) {
                    self.round.summary.warnings.note_cold(task, &reason);
                }
                if tally != Tally::Succeeded && self.counts_failures {
                    self.last_hold = Some(Instant::now());
                    self.withdraw_offers();
                    self.offers.end_hold(seat);
                }

                if let Some(Remains::Leftovers | Remains::EndingLeftovers) = remains {
                    self.note_kept(seat, task, remains == Some(Remains::EndingLeftovers));
                }
                if remains.is_some() {
                    self.step(Event::Remains { holder: seat });
                }
                self.step(Event::Stored { task, tally, again });
                if remains == Some(Remains::Unkillable) {
                    self.step(Event::Departed { holder: seat, is_empty: false });
                }
            }
            Some(Report::Planned { has_template }) => self.note_plan(has_template),
            Some(Report::ImportFailed(error)) => {
                let Some((task, _)) = slot.tasks.pop_front() else { return };
                self.fail_import(task, error);
            }
            Some(Report::Refused(error)) => {
                let Some((task, _)) = slot.tasks.pop_front() else { return };
                self.step(Event::Returned(task));
                self.step(Event::Shortage { busy: self.busy(), cause: error.message });
            }
            None => self.false_starts += u32::from(slot.tasks.is_empty()),
            Some(_) => {}
        }
    }

    fn count_first_as_running(&mut self, seat: u32) {
        if let Some(&(task, _)) = self.slots.get(&seat).and_then(|slot| slot.tasks.front()) {
            self.step(Event::Started(task));
        }
    }

    /// Accounts for whatever a dead runner had.
    pub(super) fn account_for(&mut self, departure: &Departure) {
        let seat = departure.seat;
        while self.slots.get(&seat).is_some_and(|slot| slot.link.is_some()) {
            self.hear(seat);
        }
        self.kept.remove(&seat);
        self.withdraw_offers();
        self.offers.end_hold(seat);
        if !departure.tree_clean {
            self.step(Event::Remains { holder: seat });
        }

        let at_work_on = departure.row.as_ref().and_then(|row| row.address.task);
        for (task, journal_from) in self.slots.remove(&seat).into_iter().flat_map(|slot| slot.tasks)
        {
            let event = match self.find_result(task, journal_from) {
                Some(ended) => {
                    self.round.summary.warnings.note_end(task, &ended);
                    self.round.summary.leftovers_kept +=
                        u32::from(ended.leftovers_run_id.is_some());
                    Event::Stored { task, tally: ended.tally(), again: ended.again }
                }
                None if at_work_on.map_or(departure.was_at_work, |at| at == task) => {
                    Event::Ended(task, Box::new(Ended::lost(departure.tree_clean)))
                }
                // A runner fills in its row before it does anything else.
                None => {
                    self.false_starts += 1;
                    Event::Returned(task)
                }
            };
            self.step(event);
        }
        self.step(Event::Departed { holder: seat, is_empty: departure.tree_clean });
        self.runners.release(seat);
    }

    /// A runner can die between storing a result and reporting it.
    fn find_result(&self, task: u32, journal_from: u64) -> Option<Ended> {
        let wanted = (Some(task), self.round.state.attempt(task)?);
        let mut journal = &self.round.journal;
        journal.seek(SeekFrom::Start(journal_from)).ok()?;

        let lines = BufReader::new(journal).split(b'\n').map_while(std::io::Result::ok);
        lines.filter_map(|line| record::parse(&line)).find_map(|line| match line.event {
            record::Event::Ended(ended) if (line.task, line.attempt) == wanted => Some(ended),
            _ => None,
        })
    }
}
