//! The numbers that tasks see as `RUNWARD_SLOT`, each of which also picks a pool's value.
//!
//! A holder keeps its number from one task to the next that it claims.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Slots {
    /// The size of the pool, if there is one.
    most: Option<u32>,
    made: u32,
    free: BTreeSet<u32>,
    /// Each holder's number, and how many of its tasks are in flight.
    holders: BTreeMap<u32, (u32, u32)>,
    held: BTreeSet<u32>,
    /// The numbers of holders whose task is over and whose tree is not.
    kept: BTreeMap<u32, u32>,
}

impl Slots {
    pub fn new(most: Option<u32>) -> Self {
        Self { most, ..Self::default() }
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty() || self.most.is_none_or(|most| self.made < most)
    }

    /// Whether none is free, and none will ever be.
    pub fn are_exhausted(&self) -> bool {
        !self.has_free() && self.holders.is_empty() && self.kept.is_empty()
    }

    pub fn highest_held(&self) -> u32 {
        self.held.last().copied().unwrap_or(0)
    }

    /// The holder's own number, or else the lowest that is free.
    pub fn take(&mut self, holder: u32) -> u32 {
        let (number, tasks) = self.holders.entry(holder).or_insert_with(|| {
            self.made += u32::from(self.free.is_empty());
            let number = self.free.pop_first().unwrap_or(self.made);
            self.held.insert(number);
            (number, 0)
        });
        *tasks += 1;
        *number
    }

    pub fn release(&mut self, holder: u32) {
        match self.holders.get_mut(&holder) {
            Some((_, tasks @ 2..)) => *tasks -= 1,
            _ => {
                let number = self.take_from(holder);
                self.free.extend(number);
            }
        }
    }

    /// The holder's number outlasts its tasks, until [`Slots::end_keeping`].
    pub fn keep(&mut self, holder: u32) {
        if let Some(number) = self.take_from(holder) {
            self.kept.insert(holder, number);
        }
    }

    /// Returns the number if it can never be given out again.
    pub fn end_keeping(&mut self, holder: u32, is_empty: bool) -> Option<u32> {
        let number = self.kept.remove(&holder)?;
        self.free.extend(is_empty.then_some(number));
        (!is_empty).then_some(number)
    }

    fn take_from(&mut self, holder: u32) -> Option<u32> {
        let (number, _) = self.holders.remove(&holder)?;
        self.held.remove(&number);
        Some(number)
    }
}
