//! Breaking the loop of a program that writes a watched file each time that it starts. Pure.
//!
//! The kernel does not say who wrote a file. A file is taken for the program's own only on two
//! pieces of evidence. It has changed at the same moment of several attempts in a row, and the tree
//! has written something besides its output.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::burst::Change;

const ATTEMPTS_IN_A_ROW: u32 = 3;
/// A program can also change a file without writing, as `touch` and `mv` do.
const ATTEMPTS_WITHOUT_WRITES: u32 = 25;
/// Two moments are the same if they differ by at most this, and a twentieth.
const JITTER: Duration = Duration::from_millis(50);

/// A file that has changed during the present attempt, or during the one before.
struct Suspect {
    attempt: u32,
    /// From the start of that attempt to the file's first change in it.
    moment: Duration,
    in_a_row: u32,
    is_own: bool,
    /// How much the tree had written at the file's last change.
    written: u64,
}

#[derive(Default)]
pub struct OwnWrites {
    attempt: u32,
    began: Option<Instant>,
    ended: Option<Instant>,
    suspects: HashMap<Vec<u8>, Suspect>,
}

impl OwnWrites {
    pub fn attempt_began(&mut self, now: Instant) {
        self.suspects.retain(|_, suspect| suspect.attempt == self.attempt);
        self.attempt += 1;
        (self.began, self.ended) = (Some(now), None);
    }

    pub fn attempt_ended(&mut self, now: Instant) {
        self.ended = Some(now);
    }

    /// Takes the program's own writes out of a burst's changes, and returns their paths.
    pub fn take_out(
        &mut self,
        changes: &mut Vec<Change>,
        written: impl Fn() -> Option<u64>,
    ) -> Vec<PathBuf> {
        let written = std::cell::LazyCell::new(written);
        let own = changes.extract_if(.., |change| self.judge(change, || *written));
        own.map(|change| change.path).collect()
    }

    fn judge(&mut self, change: &Change, written: impl Fn() -> Option<u64>) -> bool {
        let is_during = self.ended.is_none_or(|ended| change.at <= ended);
        let Some(began) = self.began.filter(|_| is_during) else { return false };
        let (attempt, moment) = (self.attempt, change.at.saturating_duration_since(began));
        let first = Suspect { attempt, moment, in_a_row: 1, is_own: false, written: 0 };
        let suspect = self.suspects.entry(likeness(&change.path)).or_insert(first);

        if suspect.attempt != attempt {
            // A program's start can be slow once, which must not clear a file that is known.
            let slack = if suspect.is_own { suspect.moment + 20 * JITTER } else { JITTER };
            let is_same = moment.abs_diff(suspect.moment) <= slack + moment / 20;
            let in_a_row = if is_same { suspect.in_a_row + 1 } else { 1 };
            *suspect = Suspect { attempt, moment, in_a_row, is_own: false, written: 0 };
        }
        if suspect.in_a_row < ATTEMPTS_IN_A_ROW {
            return false;
        }

        let needs_no_write = change.len.is_none_or(|len| len == 0);
        let written = written();
        let has_written = written.is_none_or(|written| written > suspect.written);
        suspect.written = written.unwrap_or_default();
        suspect.is_own =
            has_written || needs_no_write || suspect.in_a_row >= ATTEMPTS_WITHOUT_WRITES;
        suspect.is_own
    }
}

/// A program may put its pid or the time in the name.
fn likeness(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().iter().copied().filter(|byte| !byte.is_ascii_digit()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One attempt for each moment, in milliseconds. Returns whether each change was the program's.
    fn verdicts(moments: &[u64], written: Option<u64>, lasts_ms: u64) -> Vec<bool> {
        let (mut own_writes, began) = (OwnWrites::default(), Instant::now());
        let after = |ms| began + Duration::from_millis(ms);
        let judge = |&moment: &u64| {
            own_writes.attempt_began(began);
            own_writes.attempt_ended(after(lasts_ms));
            let path = format!("out-{moment}.txt").into();
            let mut changes = vec![Change { path, at: after(moment), len: Some(5) }];
            !own_writes.take_out(&mut changes, || written).is_empty()
        };
        moments.iter().map(judge).collect()
    }

    #[test]
    fn a_file_is_the_programs_own_from_the_third_time_until_it_changes_at_another_moment() {
        let found = verdicts(&[200, 230, 210, 900, 9000], Some(5), 60_000);
        assert_eq!(found, [false, false, true, true, false]);
    }

    #[test]
    fn edits_at_odd_moments_or_after_the_end_are_never_the_programs() {
        assert!(!verdicts(&[2000, 2400, 1900, 3000, 2500], Some(5), 60_000).contains(&true));
        assert!(!verdicts(&[200; 40], None, 100).contains(&true));
    }

    #[test]
    fn a_tree_that_has_written_nothing_is_suspected_only_after_a_long_loop() {
        let found = verdicts(&[200; 30], Some(0), 60_000);
        assert_eq!(found.iter().position(|&is_own| is_own), Some(24));
    }
}
