//! Breaking the loop of a program that writes a watched file each time that it starts. Pure.
//!
//! The kernel does not say who wrote a file. A file is suspected when it has changed at the same
//! moment of several attempts in a row, and the tree has written something besides its output.
//! Evenly spaced edits look the same, so a trial follows: the next attempt starts late. Only the
//! program's own write keeps its moment then. Files with random names count as one file.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::burst::Change;

const ATTEMPTS_IN_A_ROW: u32 = 3;
/// A program can also change a file without writing, as `touch` and `mv` do.
const ATTEMPTS_WITHOUT_WRITES: u32 = 25;
/// A user seldom changes so many files of one pattern, each once, so their moments may differ.
const ATTEMPTS_WITH_NEW_NAMES: u32 = 8;
/// Names that differ in fewer places than this are not random.
const RANDOM_PLACES: usize = 4;
/// Two moments are the same if they differ by at most this, and a twentieth.
const JITTER: Duration = Duration::from_millis(50);
/// A trial's attempt starts this much later, and a tenth of the moment. That is well over the jitter.
const TRIAL_DELAY: Duration = Duration::from_secs(1);

/// A file that has changed during the present attempt, or during the one before.
struct Suspect {
    attempt: u32,
    /// From the start of that attempt to the file's first change in it.
    moment: Duration,
    in_a_row: u32,
    /// The attempt after which its trial was held.
    tried_after: Option<u32>,
    is_own: bool,
    /// How much the tree had written at the file's last change.
    written: u64,
    /// The burst in which that count last rose. The rise stands for all the files of that burst.
    rose_in: Option<u64>,
}

impl Suspect {
    fn new(attempt: u32, moment: Duration) -> Self {
        let (tried_after, rose_in) = (None, None);
        Self { attempt, moment, in_a_row: 1, tried_after, is_own: false, written: 0, rose_in }
    }

    fn note(&mut self, attempt: u32, moment: Duration) {
        if self.attempt != attempt {
            // A program's start can be slow once, which must not clear a file that is known.
            let slack = match self.tried_after {
                _ if self.is_own => self.moment + 20 * JITTER,
                Some(_) => 4 * JITTER,
                None => JITTER,
            };
            let is_same = moment.abs_diff(self.moment) <= slack + moment / 20;
            let (in_a_row, tried_after) =
                if is_same { (self.in_a_row + 1, self.tried_after) } else { (1, None) };
            *self = Self { in_a_row, tried_after, ..Self::new(attempt, moment) };
        }
    }

    /// For a file that has changed often enough: whether the tree has made this change.
    fn convict(&mut self, change: &Change, burst: u64, written: Option<u64>) -> bool {
        let needs_no_write = change.len.is_none_or(|len| len == 0);
        if written.is_none_or(|written| written > self.written) {
            self.rose_in = Some(burst);
        }
        let has_written = self.rose_in == Some(burst);
        self.written = written.unwrap_or_default();
        let is_able = has_written || needs_no_write || self.in_a_row >= ATTEMPTS_WITHOUT_WRITES;
        // A trial compares moments, so it can tell nothing about a series whose moments differ.
        let needs_trial = self.in_a_row >= ATTEMPTS_IN_A_ROW;
        self.is_own = is_able
            && (!needs_trial || *self.tried_after.get_or_insert(self.attempt) < self.attempt);
        self.is_own
    }
}

/// Files whose paths are equally long and deep, none of which has been written in two attempts.
struct Series {
    suspect: Suspect,
    /// Their paths, with None in each place where they differ.
    pattern: Vec<Option<u8>>,
    /// The first of them in each of the latest attempts.
    firsts: Vec<PathBuf>,
}

impl Series {
    fn new(path: &Path, suspect: Suspect) -> Self {
        let pattern = path.as_os_str().as_bytes().iter().copied().map(Some).collect();
        Self { suspect, pattern, firsts: vec![path.to_owned()] }
    }

    /// Returns false if the file is not one of the series, which must then begin again.
    fn take_in(&mut self, change: &Change, attempt: u32, moment: Duration) -> bool {
        let places = || change.path.as_os_str().as_bytes().iter().copied();
        let fits = places().zip(&self.pattern).all(|(byte, it)| it.is_none_or(|it| it == byte));
        let is_first = self.suspect.attempt != attempt;
        // A program may remove the file of its last attempt.
        let is_rewritten = is_first && change.len.is_some() && self.firsts.contains(&change.path);
        if is_rewritten || (self.suspect.is_own && !fits) {
            return false;
        }

        for (byte, place) in places().zip(&mut self.pattern) {
            place.take_if(|it| *it != byte);
        }
        if is_first {
            self.firsts.push(change.path.clone());
            self.firsts.drain(..self.firsts.len().saturating_sub(ATTEMPTS_WITH_NEW_NAMES as usize));
        }
        self.suspect.note(attempt, moment);
        true
    }

    fn is_long_enough(&self) -> bool {
        let is_random = self.pattern.iter().filter(|it| it.is_none()).count() >= RANDOM_PLACES;
        is_random
            && (self.suspect.in_a_row >= ATTEMPTS_IN_A_ROW
                || self.firsts.len() >= ATTEMPTS_WITH_NEW_NAMES as usize)
    }
}

#[derive(Default)]
pub struct OwnWrites {
    attempt: u32,
    burst: u64,
    began: Option<Instant>,
    ended: Option<Instant>,
    suspects: HashMap<Vec<u8>, Suspect>,
    /// By the length and the depth of their paths.
    series: HashMap<(usize, usize), Series>,
}

impl OwnWrites {
    pub fn attempt_began(&mut self, now: Instant) {
        self.suspects.retain(|_, suspect| suspect.attempt == self.attempt);
        self.series.retain(|_, series| series.suspect.attempt == self.attempt);
        self.attempt += 1;
        (self.began, self.ended) = (Some(now), None);
    }

    pub fn attempt_ended(&mut self, now: Instant) {
        self.ended = Some(now);
    }

    /// When the next attempt may start, if the one that has ended calls for a trial.
    pub fn trial_start(&self) -> Option<Instant> {
        let ended = self.ended?;
        let all = self.suspects.values().chain(self.series.values().map(|it| &it.suspect));
        let tried = all.filter(|suspect| suspect.tried_after == Some(self.attempt));
        tried.map(|suspect| ended + TRIAL_DELAY + suspect.moment / 10).max()
    }

    /// Takes the program's own writes out of a burst's changes, and returns their paths.
    pub fn take_out(
        &mut self,
        changes: &mut Vec<Change>,
        written: impl Fn() -> Option<u64>,
    ) -> Vec<PathBuf> {
        let written = std::cell::LazyCell::new(written);
        self.burst += 1;
        let own = changes.extract_if(.., |change| self.judge(change, || *written));
        own.map(|change| change.path).collect()
    }

    fn judge(&mut self, change: &Change, written: impl Fn() -> Option<u64>) -> bool {
        let is_during = self.ended.is_none_or(|ended| change.at <= ended);
        let key = (change.path.as_os_str().len(), change.path.components().count());
        let Some(began) = self.began.filter(|_| is_during) else {
            self.suspects.remove(&likeness(&change.path));
            self.series.remove(&key);
            return false;
        };
        let (attempt, moment) = (self.attempt, change.at.saturating_duration_since(began));
        let first = || Suspect::new(attempt, moment);

        let suspect = self.suspects.entry(likeness(&change.path)).or_insert_with(first);
        suspect.note(attempt, moment);
        if suspect.in_a_row >= ATTEMPTS_IN_A_ROW && suspect.convict(change, self.burst, written()) {
            return true;
        }

        let series = self.series.entry(key).or_insert_with(|| Series::new(&change.path, first()));
        if !series.take_in(change, attempt, moment) {
            *series = Series::new(&change.path, first());
        }
        series.is_long_enough() && series.suspect.convict(change, self.burst, written())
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
    fn a_file_is_the_programs_own_from_the_fourth_time_until_it_changes_at_another_moment() {
        let found = verdicts(&[200, 230, 210, 350, 900, 9000], Some(5), 60_000);
        assert_eq!(found, [false, false, false, true, true, false]);
    }

    #[test]
    fn evenly_spaced_edits_come_early_in_the_attempt_of_a_trial() {
        let found = verdicts(&[5000, 5000, 5000, 3500].repeat(3), Some(5), 60_000);
        assert!(!found.contains(&true));
    }

    #[test]
    fn edits_at_odd_moments_or_after_the_end_are_never_the_programs() {
        assert!(!verdicts(&[2000, 2400, 1900, 3000, 2500], Some(5), 60_000).contains(&true));
        assert!(!verdicts(&[200; 40], None, 100).contains(&true));
    }

    /// The same for one file in each attempt, with these names.
    fn verdicts_on(names: &[&str], moment_of: impl Fn(u64) -> u64) -> Vec<bool> {
        let (mut own_writes, began) = (OwnWrites::default(), Instant::now());
        let judge = |(name, number): (&&str, u64)| {
            own_writes.attempt_began(began);
            let at = began + Duration::from_millis(moment_of(number));
            let mut changes = vec![Change { path: name.into(), at, len: Some(5) }];
            !own_writes.take_out(&mut changes, || Some(5)).is_empty()
        };
        names.iter().zip(0..).map(judge).collect()
    }

    #[test]
    fn random_names_count_as_one_file_and_a_name_of_another_pattern_does_not() {
        let names = ["t/abcde.db", "t/fghij.db", "t/klmno.db", "t/pqrst.db", "t/views.py"];
        assert_eq!(verdicts_on(&names, |_| 200), [false, false, false, true, false]);
    }

    #[test]
    fn at_odd_moments_only_a_long_series_of_new_names_is_the_programs() {
        let odd = |number| 1000 + number % 2 * 3000;
        let random: Vec<_> = ('a'..='j').map(|letter| letter.to_string().repeat(6)).collect();
        let random: Vec<_> = random.iter().map(String::as_str).collect();
        assert_eq!(verdicts_on(&random, odd).iter().position(|&is_own| is_own), Some(7));

        let edited = ["models.py", "routes.py", "config.py"].repeat(10);
        assert!(!verdicts_on(&edited, odd).contains(&true));
    }

    #[test]
    fn a_tree_that_has_written_nothing_is_suspected_only_after_a_long_loop() {
        let found = verdicts(&[200; 30], Some(0), 60_000);
        assert_eq!(found.iter().position(|&is_own| is_own), Some(25));
    }
}
