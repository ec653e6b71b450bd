//! Space in a journal, set aside so that tasks in flight can store their results on a full disk.

use super::round::Round;
use crate::Result;
use crate::error::Context;
use crate::store::record::ATTEMPT_BYTES;
use crate::sys::file;

/// How many attempts one reservation provides for.
const STEP: u64 = 64;

#[derive(Default)]
pub struct JournalReserve {
    attempts_left: u64,
    /// The journal's length at the last reservation.
    mark: u64,
}

impl JournalReserve {
    /// Provides for one more attempt. Returns a point of the journal that its lines will follow.
    pub fn take(&mut self, round: &Round, offered: usize) -> Result<u64> {
        if self.attempts_left == 0 {
            let (journal, in_flight) = (&round.journal, round.state.in_flight().len() + offered);
            self.mark = journal.metadata().doing("read the journal")?.len();
            // One more, for the keeper's own last lines.
            let bytes = (in_flight as u64 + STEP + 1) * ATTEMPT_BYTES;
            file::reserve(journal, self.mark, bytes).doing("extend the journal")?;
            self.attempts_left = STEP;
        }
        self.attempts_left -= 1;
        Ok(self.mark)
    }

    /// For when the keeper has written lines that no reservation counted.
    pub fn forget(&mut self) {
        self.attempts_left = 0;
    }
}
