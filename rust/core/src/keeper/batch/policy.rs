//! What a batch's options make of the ends of its tasks: another attempt, or a halt.

use std::time::Duration;

use crate::spec::{BatchOptions, Halt, seconds};
use crate::status::{Counts, Tally};

/// A delay that is longer to begin with stays as it is.
const MAX_DOUBLED_DELAY_S: f64 = 30.0;

pub enum Maximum {
    Failures(u32),
    Successes(u32),
}

pub struct Policy {
    pub options: BatchOptions,
    /// The results that this round has taken over from earlier ones.
    pub carried: Counts,
}

impl Policy {
    /// Whether an attempt that ends as `tally`, after so many retries, is followed by another.
    pub fn deserves_retry(&self, retried: u32, tally: Tally) -> bool {
        let allowed = match tally {
            Tally::Failed => self.options.retries,
            // `retry_lost` alone still means one more try.
            Tally::Lost if self.options.retry_lost => self.options.retries.max(1),
            _ => 0,
        };
        retried < allowed
    }

    /// What follows an attempt that came after so many retries.
    pub fn retry_delay(&self, retried: u32) -> Option<Duration> {
        let first = self.options.retry_delay_s.filter(|&delay| delay > 0.0)?;
        let doubled = first * 2_f64.powi(retried.min(64) as i32);
        Some(seconds(doubled.min(MAX_DOUBLED_DELAY_S).max(first)))
    }

    pub fn start_delay(&self) -> Option<Duration> {
        self.options.start_delay_s.filter(|&delay| delay > 0.0).map(seconds)
    }

    /// Only this round's failures count.
    pub fn failures_left(&self, counts: Counts) -> Option<u32> {
        let failures = |counts: Counts| counts.failed + counts.lost;
        let of_this_round = failures(counts) - failures(self.carried);
        Some(self.options.max_failures?.saturating_sub(of_this_round))
    }

    pub fn reached(&self, counts: Counts) -> Option<Maximum> {
        if self.failures_left(counts) == Some(0) {
            return self.options.max_failures.map(Maximum::Failures);
        }

        // A batch that had enough, and is retried all the same, is asked for as many again.
        let (most, carried) = (self.options.max_successes?, self.carried.succeeded);
        let uncounted = if carried >= most { carried } else { 0 };
        (counts.succeeded - uncounted >= most).then_some(Maximum::Successes(most))
    }

    pub fn halts_at_once(&self) -> bool {
        self.options.halt == Some(Halt::Now)
    }

    /// Whether something must be decided before each start, even while all goes well.
    pub fn decides_each_start(&self) -> bool {
        self.options.max_successes.is_some()
            || self.options.min_free_mb.is_some()
            || self.start_delay().is_some()
    }
}
