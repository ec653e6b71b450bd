//! KILL for all our descendants, round by round, for a runner and for a keeper alike.

use std::time::{Duration, Instant};

use super::processes::{self, Process};
use super::signal::{self, Delivery};

/// How long rounds may meet processes that they cannot reach before we report them and go.
const PATIENCE: Duration = Duration::from_millis(500);

/// What one round met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    /// Not even a zombie.
    Nobody,
    Killed,
    /// A process of another user, or a `/proc` that hides processes from us.
    Refused,
}

/// Leaves out the subtrees of the children that are `spared`.
pub fn round(spared: impl Fn(i32) -> bool, mut on_killed: impl FnMut(&Process)) -> Round {
    let mut round = Round::Nobody;
    let could_see =
        processes::visit_descendants(std::process::id() as i32, spared, |process, parent| {
            let delivery = signal::kill_descendant(process, parent);
            if delivery == Delivery::Sent {
                on_killed(process);
            }
            if delivery == Delivery::Refused {
                round = Round::Refused;
            } else if round == Round::Nobody {
                round = Round::Killed;
            }
        });
    if could_see { round } else { Round::Refused }
}

/// Tells a passing refusal, as by a `sudo` that is about to exit, from a lasting one.
#[derive(Default)]
pub struct Refusals {
    since: Option<Instant>,
}

impl Refusals {
    /// Takes note of one round, and returns whether it is time to give up.
    pub fn have_lasted(&mut self, was_refused: bool) -> bool {
        if !was_refused {
            self.since = None;
            return false;
        }
        self.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
    }
}
