//! The keeper's side of the [`TaskRing`]: which offers are out, and who has claimed them.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use crate::protocol::Assignment;
use crate::task_ring::{Claimant, FIRST_NUMBER, SLOTS, TaskRing};

/// How long the keeper sleeps while there are offers, which is how far the counts may lag.
pub const NAP: Duration = Duration::from_millis(10);
/// For so long of a nap it hears no reports, if there have just been some and offers are plenty.
pub const DEAF_NAP: Duration = Duration::from_millis(4);
/// More than one runner gets through in a nap.
const OFFERS_EACH: usize = 64;

pub struct Offers {
    /// None where there is no shared memory.
    ring: Option<(TaskRing, OwnedFd)>,
    /// Oldest first, each with a point of the journal that its lines will follow.
    unsettled: VecDeque<(u32, u64)>,
    oldest_number: u32,
}

impl Offers {
    pub fn new() -> Self {
        let ring = TaskRing::create().ok();
        Self { ring, unsettled: VecDeque::new(), oldest_number: FIRST_NUMBER }
    }

    pub fn memory(&self) -> Option<BorrowedFd<'_>> {
        self.ring.as_ref().map(|(_, memory)| memory.as_fd())
    }

    pub fn len(&self) -> usize {
        self.unsettled.len()
    }

    pub fn newest(&self) -> Option<u32> {
        self.unsettled.back().map(|&(task, _)| task)
    }

    pub fn are_plenty(&self, concurrency: usize) -> bool {
        self.len() >= (OFFERS_EACH * concurrency).clamp(1, SLOTS)
    }

    pub fn has_room(&self, concurrency: usize) -> bool {
        self.ring.is_some() && !self.are_plenty(concurrency)
    }

    fn number(&self, position: usize) -> u32 {
        self.oldest_number.wrapping_add(position as u32)
    }

    pub fn add(&mut self, assignment: &Assignment, journal_from: u64) {
        let Some((ring, _)) = &self.ring else { return };
        ring.offer(self.number(self.len()), assignment);
        self.unsettled.push_back((assignment.task, journal_from));
    }

    /// After this, [`Offers::next_claim`] settles them all.
    pub fn withdraw(&self) {
        let Some((ring, _)) = &self.ring else { return };
        // Newest first, so that what is claimed meanwhile is still the earliest.
        for position in (0..self.len()).rev() {
            ring.withdraw(self.number(position));
        }
    }

    pub fn end_hold(&self, seat: u32) {
        self.ring.iter().for_each(|(ring, _)| ring.end_hold(seat));
    }

    /// Settles offers up to the first that is claimed: by whom, its task and its point of the journal.
    pub fn next_claim(&mut self) -> Option<(Claimant, u32, u64)> {
        let (ring, _) = self.ring.as_ref()?;
        loop {
            let &(task, journal_from) = self.unsettled.front()?;
            if ring.is_open(self.oldest_number) {
                return None;
            }

            let claimant = ring.settle(self.oldest_number);
            self.unsettled.pop_front();
            self.oldest_number = self.number(1);
            if let Some(claimant) = claimant {
                return Some((claimant, task, journal_from));
            }
        }
    }
}
