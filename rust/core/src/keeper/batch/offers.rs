//! Putting tasks on the [`TaskRing`], for as long as they finish in quick succession.
//!
//! A task on offer is still pending for the scheduler. So whatever takes, stops or skips pending
//! tasks withdraws the offers first.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use super::{Errand, Keeper};
use crate::protocol::Assignment;
use crate::status::Tally;
use crate::store::running_limit;
use crate::task_ring::{FIRST_NUMBER, SLOTS, TaskRing};

/// How long reports may wait while there are offers, which is how far the counts may lag.
pub const NAP: Duration = Duration::from_millis(4);
/// More than one runner gets through in a nap.
const OFFERS_EACH: usize = 32;

pub struct Offers {
    ring: TaskRing,
    memory: OwnedFd,
    /// Oldest first.
    unsettled: VecDeque<Errand>,
    oldest_number: u32,
}

impl Offers {
    pub fn new() -> Option<Self> {
        let (ring, memory) = TaskRing::create().ok()?;
        Some(Self { ring, memory, unsettled: VecDeque::new(), oldest_number: FIRST_NUMBER })
    }

    pub fn memory(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }

    fn number(&self, position: usize) -> u32 {
        self.oldest_number.wrapping_add(position as u32)
    }
}

impl Keeper {
    fn offered(&self) -> usize {
        self.offers.as_ref().map_or(0, |offers| offers.unsettled.len())
    }

    pub(super) fn has_offers(&self) -> bool {
        self.offered() > 0
    }

    pub(super) fn offers_are_plenty(&self) -> bool {
        self.offered() >= SLOTS.min(OFFERS_EACH * self.concurrency)
    }

    /// Whether the keeper has nothing to decide between one task and the next.
    fn may_offer(&self) -> bool {
        let header = &self.round.plan.header;
        self.reported[1].is_some_and(|at| at.elapsed() < NAP)
            && self.retries.is_empty()
            && header.options.max_failures.is_none()
            && running_limit::read(&self.runners.home, &header.place.workspace)
                .is_ok_and(|limit| limit.is_none())
    }

    pub(super) fn offer(&mut self) {
        if !self.may_offer() {
            return self.withdraw_offers();
        }
        let in_flight: usize = self.hands.values().map(|hand| hand.errands.len()).sum();
        while !self.offers_are_plenty()
            && let Some(offers) = &mut self.offers
            && let Some(task) =
                self.round.scheduler.follower(offers.unsettled.back().map(|errand| errand.task))
            && let Ok(journal_from) =
                self.room.take(&self.round.journal, (in_flight + offers.unsettled.len()) as u64)
        {
            let (plan, attempt) = (&self.round.plan, self.round.attempts[task as usize]);
            let may_retry = plan.header.options.retries > 0;
            let assignment =
                Assignment { task, attempt, line: plan.line(task), may_retry, limited: false };
            offers.ring.offer(offers.number(offers.unsettled.len()), &assignment);
            offers.unsettled.push_back(Errand::new(task, attempt, Tally::Queued, journal_from));
        }
    }

    /// Gives each claimed task to its runner's hand, where it counts as queued until it is first.
    pub(super) fn note_claims(&mut self) {
        self.settle_offers(false);
    }

    pub(super) fn withdraw_offers(&mut self) {
        self.settle_offers(true);
    }

    fn settle_offers(&mut self, withdraw: bool) {
        let Some(offers) = &mut self.offers else { return };
        // Newest first, so that what is claimed meanwhile is still the earliest.
        for position in (0..offers.unsettled.len()).rev().filter(|_| withdraw) {
            offers.ring.withdraw(offers.number(position));
        }
        while let Some(&errand) = offers.unsettled.front() {
            let claimant = offers.ring.claimant(offers.oldest_number);
            if claimant.is_none() && !withdraw {
                return;
            }
            if let Some(hand) = claimant.and_then(|seat| self.hands.get_mut(&seat)) {
                self.round.scheduler.take_this(errand.task);
                hand.errands.push_back(errand);
            }
            offers.unsettled.pop_front();
            offers.oldest_number = offers.number(1);
        }
    }
}
