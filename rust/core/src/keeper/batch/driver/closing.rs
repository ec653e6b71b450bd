//! The end of a round, and the keeper's care for what outlives it.

use std::time::Instant;

use super::Keeper;
use crate::keeper::batch::spools::UnreadSpools;
use crate::store::address::KEEPER_SEAT;
use crate::store::troubles;
use crate::sys::poll::{self, Poll};

impl Keeper {
    pub(super) fn close(&mut self, mut spools: UnreadSpools) {
        if let Err(cause) = self.round.close() {
            troubles::note(format!("cannot close the journal of {}: {cause}", self.batch_id));
            // The summary alone then says that it is over.
            self.round.summary.journal_bytes =
                self.round.journal.metadata().map_or(0, |file| file.len());
            let _ = self.round.publish();
        }
        let _ = self.runners.roster.clear(KEEPER_SEAT);
        self.runners.bells.progressed();
        self.runners.bells.state_changed();
        self.awaited = None;

        // Runners that have kept a task's leftovers go on, and we answer for them.
        self.slots.clear();
        loop {
            let owner_is_gone = poll::is_readable(&self.runners.owner);
            spools.look(owner_is_gone, Instant::now());
            if self.runners.inbox.told_to_quit() {
                self.runners.terminate_all();
                spools = UnreadSpools::default();
            }

            let next_look = spools.next_look();
            if self.runners.is_empty() && next_look.is_none() {
                return;
            }

            let mut poll = Poll::new();
            poll.readable((), &self.runners.inbox);
            if next_look.is_some() && !owner_is_gone {
                poll.readable((), &self.runners.owner);
            }
            poll.wait(self.runners.next_sweep().into_iter().chain(next_look).min()).for_each(drop);
            for departure in self.runners.departures() {
                self.runners.release(departure.seat);
            }
        }
    }
}
