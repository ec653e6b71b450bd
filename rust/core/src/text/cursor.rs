//! How far a reader has got in a run's output.

use std::fmt;
use std::str::FromStr;

use crate::ids::checksum;
use crate::store::index::bad_cursor;
use crate::{Error, Result};

/// Written `ATTEMPT.STDOUT.STDERR.RUN`. One without the last part is taken for any run's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    attempt: u32,
    pub positions: [u64; 2],
    /// A name passes from one run to the next, so the cursor says which it came from.
    run: Option<u64>,
}

/// Short, since a model copies it into each call, and decimal, which every client can parse.
fn tag(run_id: &str) -> u64 {
    checksum(run_id.as_bytes()) % 1_000_000
}

/// The attempts of a single run share their output, and so their cursors.
fn output_attempt(run_id: &str, attempt: u32) -> u32 {
    if crate::ids::is_id('r', run_id) { 1 } else { attempt }
}

impl Cursor {
    pub fn new(run_id: Option<&str>, attempt: u32, positions: [u64; 2]) -> Self {
        let attempt = output_attempt(run_id.unwrap_or_default(), attempt);
        Self { attempt, positions, run: run_id.map(tag) }
    }

    pub fn is_of(&self, run_id: &str) -> bool {
        self.run.is_none_or(|run| run == tag(run_id))
    }

    /// Where to read on. Another run, or a later attempt of a task, is read from its start.
    pub fn positions_in(&self, run_id: &str, attempt: u32) -> Result<[u64; 2]> {
        let attempt = output_attempt(run_id, attempt);
        if !self.is_of(run_id) || self.attempt < attempt {
            Ok([0, 0])
        } else if self.attempt == attempt {
            Ok(self.positions)
        } else {
            Err(bad_cursor(&self.to_string()))
        }
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Option<Vec<u64>> = text.split('.').map(|part| part.parse().ok()).collect();
        match numbers.as_deref() {
            Some(&[attempt, stdout, stderr, ref run @ ..]) if run.len() <= 1 => Ok(Self {
                attempt: attempt.try_into().map_err(|_| bad_cursor(text))?,
                positions: [stdout, stderr],
                run: run.first().copied(),
            }),
            _ => Err(bad_cursor(text)),
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [stdout, stderr] = self.positions;
        write!(formatter, "{}.{stdout}.{stderr}", self.attempt)?;
        self.run.map_or(Ok(()), |run| write!(formatter, ".{run}"))
    }
}
