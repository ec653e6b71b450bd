//! A ring in shared memory, where a batch's keeper offers tasks and its runners help themselves.
//!
//! It spares quick tasks a round trip to the keeper. One compare-and-swap both claims an offer and
//! names the claimant, so tasks are taken in order, and a runner may die at any instant.
//!
//! The same swap can say that the runner's last task has succeeded, which spares it a report.
//!
//! A runner whose task fails can *hold* the ring, so that none is claimed until the keeper has
//! counted the failure.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::protocol::Assignment;
use crate::sys::shared;

pub const SLOTS: usize = 256;
/// Only the seats below this can hold the ring.
pub const HOLDING_SEATS: u32 = 64 * HOLD_WORDS as u32;
const HOLD_WORDS: usize = 8;
/// Not 0, which is what a slot holds before any offer.
pub const FIRST_NUMBER: u32 = 1;
/// What a slot's holder is, when it is no runner's seat.
const OPEN: u32 = u32::MAX;
const WITHDRAWN: u32 = 0;
/// Set beside a seat, for [`Claimant::has_succeeded`].
const SUCCEEDED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claimant {
    pub seat: u32,
    /// Its last task has succeeded with nothing to remark, and it sends no report of that.
    pub has_succeeded: bool,
}

/// Offers are numbered in order. A slot has the number of its offer with the holder, then the task.
#[derive(Clone, Copy)]
pub struct TaskRing {
    /// No offer before this one is open.
    oldest: &'static AtomicU64,
    /// A bit for each seat.
    holds: &'static [AtomicU64; HOLD_WORDS],
    slots: &'static [[AtomicU64; 5]],
}

fn state(number: u32, holder: u32) -> u64 {
    u64::from(number) << 32 | u64::from(holder)
}

impl TaskRing {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let memory = shared::create(1 + HOLD_WORDS + 5 * SLOTS)?;
        let ring = Self::open(&memory)?;
        ring.oldest.store(FIRST_NUMBER.into(), SeqCst);
        Ok((ring, memory))
    }

    pub fn open(memory: &OwnedFd) -> io::Result<Self> {
        let (oldest, rest) =
            shared::map(memory)?.split_first().ok_or(io::ErrorKind::InvalidData)?;
        let (holds, rest) = rest.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { oldest, holds, slots: rest.as_chunks().0 })
    }

    pub fn hold(&self, seat: u32) {
        if let Some(word) = self.holds.get(seat as usize / 64) {
            word.fetch_or(1 << (seat % 64), SeqCst);
        }
    }

    pub fn end_hold(&self, seat: u32) {
        if let Some(word) = self.holds.get(seat as usize / 64) {
            word.fetch_and(!(1 << (seat % 64)), SeqCst);
        }
    }

    fn slot(&self, number: u32) -> &[AtomicU64; 5] {
        &self.slots[number as usize % SLOTS]
    }

    /// Its slot's earlier offer must have been settled.
    pub fn offer(&self, number: u32, assignment: &Assignment) {
        let Assignment { task, attempt, line, may_retry, .. } = *assignment;
        let [holder, rest @ ..] = self.slot(number);
        let words = [state(task, attempt), line.0, line.1, may_retry.into()];
        rest.iter().zip(words).for_each(|(cell, word)| cell.store(word, SeqCst));
        holder.store(state(number, OPEN), SeqCst);
    }

    /// Takes the oldest open offer. It has no slot, since a runner keeps its own.
    pub fn claim(&self, Claimant { seat, has_succeeded }: Claimant) -> Option<Assignment> {
        let ours = if has_succeeded { seat | SUCCEEDED } else { seat };
        let mut number = self.oldest.load(SeqCst) as u32;
        loop {
            let [holder, rest @ ..] = self.slot(number);
            let seen = holder.load(SeqCst);
            // Passing over a slot that is about to be filled would take offers out of order.
            ((seen >> 32) as u32 == number).then_some(())?;
            // Read first: once it is claimed, the keeper may reuse the slot.
            let [which, start, end, may_retry] = rest.each_ref().map(|cell| cell.load(SeqCst));
            // Last, and after the offer was seen: a hold ends only once all offers are withdrawn.
            self.holds.iter().all(|word| word.load(SeqCst) == 0).then_some(())?;
            if holder
                .compare_exchange(state(number, OPEN), state(number, ours), SeqCst, SeqCst)
                .is_ok()
            {
                let (task, attempt) = ((which >> 32) as u32, which as u32);
                return Some(Assignment {
                    task,
                    attempt,
                    line: (start, end),
                    may_retry: may_retry != 0,
                    limited: false,
                    slot: 0,
                });
            }
            number = number.wrapping_add(1);
        }
    }

    pub fn is_open(&self, number: u32) -> bool {
        self.slot(number)[0].load(SeqCst) as u32 == OPEN
    }

    /// Settles the oldest offer, which must not be open. Returns who has claimed it.
    pub fn settle(&self, number: u32) -> Option<Claimant> {
        let holder = self.slot(number)[0].load(SeqCst) as u32;
        self.oldest.store(number.wrapping_add(1).into(), SeqCst);
        let (seat, has_succeeded) = (holder & !SUCCEEDED, holder & SUCCEEDED != 0);
        (holder != WITHDRAWN).then_some(Claimant { seat, has_succeeded })
    }

    /// Has no effect on an offer that has been claimed.
    pub fn withdraw(&self, number: u32) {
        let (open, withdrawn) = (state(number, OPEN), state(number, WITHDRAWN));
        let _ = self.slot(number)[0].compare_exchange(open, withdrawn, SeqCst, SeqCst);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::collections::VecDeque;
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn nothing_is_claimed_until_every_hold_has_ended() {
        let (ring, _memory) = TaskRing::create().unwrap();
        let offer = Assignment {
            task: 7,
            attempt: 1,
            line: (0, 1),
            may_retry: false,
            limited: false,
            slot: 0,
        };
        ring.offer(FIRST_NUMBER, &offer);
        ring.hold(1);
        ring.hold(HOLDING_SEATS - 1);

        let claimant = Claimant { seat: 2, has_succeeded: false };
        ring.end_hold(1);
        assert!(ring.claim(claimant).is_none());
        ring.end_hold(HOLDING_SEATS - 1);
        assert_eq!(ring.claim(claimant).map(|claimed| claimed.task), Some(7));
    }

    #[test]
    fn each_offer_is_withdrawn_or_goes_whole_to_the_one_seat_that_the_keeper_sees() {
        let (ring, _memory) = TaskRing::create().unwrap();
        let is_over = AtomicBool::new(false);
        let claim_all = |who| {
            let attempts = std::iter::from_fn(|| (!is_over.load(SeqCst)).then(|| ring.claim(who)));
            let whole = |got: &Assignment| {
                assert_eq!(got.line, (got.task.into(), u64::from(got.attempt) * 2))
            };
            attempts.flatten().inspect(whole).map(|got| (got.task, who)).collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let claimants = [1, 2].map(|seat| Claimant { seat, has_succeeded: seat == 1 });
            let runners = claimants.map(|who| scope.spawn(move || claim_all(who)));
            let (mut open, mut seen, mut next) = (VecDeque::new(), Vec::new(), FIRST_NUMBER);
            while seen.len() < 5000 {
                for task in next..next + 100 {
                    let line = (task.into(), u64::from(task) * 2);
                    ring.offer(
                        task,
                        &Assignment {
                            task,
                            attempt: task,
                            line,
                            may_retry: false,
                            limited: false,
                            slot: 0,
                        },
                    );
                    open.push_back(task);
                }
                next += 100;
                open.iter().rev().for_each(|&number| ring.withdraw(number));
                seen.extend(
                    open.drain(..).filter_map(|number| Some((number, ring.settle(number)?))),
                );
            }
            is_over.store(true, SeqCst);
            let mut claimed = runners.map(|runner| runner.join().unwrap()).concat();
            claimed.sort_unstable();
            assert_eq!(claimed, seen);
        });
    }
}
