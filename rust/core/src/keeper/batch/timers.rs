//! The timers that a batch's state has asked its keeper for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::events::Timer;

#[derive(Default)]
pub struct Timers {
    times: BTreeMap<Timer, Instant>,
    in_order: BTreeSet<(Instant, Timer)>,
}

impl Timers {
    /// It replaces an earlier setting of the same timer.
    pub fn set(&mut self, timer: Timer, delay: Duration) {
        let at = Instant::now() + delay;
        if let Some(earlier) = self.times.insert(timer, at) {
            self.in_order.remove(&(earlier, timer));
        }
        self.in_order.insert((at, timer));
    }

    pub fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|&(at, _)| at)
    }

    pub fn take_due(&mut self) -> Option<Timer> {
        self.next().filter(|&at| at <= Instant::now())?;
        let (_, timer) = self.in_order.pop_first()?;
        self.times.remove(&timer);
        Some(timer)
    }
}
