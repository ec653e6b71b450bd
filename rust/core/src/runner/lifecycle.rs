//! When to send TERM and when KILL, and why. A pure function of events and the time.

use std::time::{Duration, Instant};

/// Why we ended a run. How its program then ended is a separate matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Stop,
    Deadline,
    Idle,
    Memory,
    Cpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The program is alive, or has left processes that the run waits for.
    Running,
    Terminating {
        kill_at: Instant,
    },
    Killing,
}

#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    /// With no cause, the program has exited by itself and its leftovers are to go.
    End {
        cause: Option<Cause>,
        grace: Duration,
    },
    TimePassed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Terminate,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifecycle {
    pub phase: Phase,
    pub cause: Option<Cause>,
}

impl Lifecycle {
    pub const START: Self = Self { phase: Phase::Running, cause: None };

    /// The run is over when its tree is empty, which can happen in any phase.
    pub fn next(self, event: Trigger, now: Instant) -> (Self, Option<Step>) {
        let (cause, kill_at, first) = match (self.phase, event) {
            (Phase::Killing, _) | (Phase::Running, Trigger::TimePassed) => return (self, None),
            (Phase::Running, Trigger::End { cause, grace }) => (cause, now + grace, true),
            // The first cause wins. A later one can bring the KILL forward and never put it off.
            (Phase::Terminating { kill_at }, Trigger::End { grace, .. }) => {
                (self.cause, kill_at.min(now + grace), false)
            }
            (Phase::Terminating { kill_at }, Trigger::TimePassed) => (self.cause, kill_at, false),
        };
        if kill_at <= now {
            (Self { phase: Phase::Killing, cause }, Some(Step::Kill))
        } else {
            (
                Self { phase: Phase::Terminating { kill_at }, cause },
                first.then_some(Step::Terminate),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(cause: Option<Cause>, grace_s: u64) -> Trigger {
        Trigger::End { cause, grace: Duration::from_secs(grace_s) }
    }

    /// Plays events at given seconds, and returns the steps with their times, and the cause.
    fn play(events: &[(u64, Trigger)]) -> (Vec<(u64, Step)>, Option<Cause>) {
        let (start, mut lifecycle, mut steps) = (Instant::now(), Lifecycle::START, Vec::new());
        for second in 0..60 {
            let due = events.iter().filter(|(at, _)| *at == second).map(|(_, event)| *event);
            for event in due.chain([Trigger::TimePassed]) {
                let step;
                (lifecycle, step) = lifecycle.next(event, start + Duration::from_secs(second));
                steps.extend(step.map(|step| (second, step)));
            }
        }
        (steps, lifecycle.cause)
    }

    #[test]
    fn time_alone_ends_nothing() {
        assert_eq!(play(&[]), (vec![], None));
    }

    #[test]
    fn no_grace_skips_term() {
        assert_eq!(
            play(&[(1, end(Some(Cause::Stop), 0))]),
            (vec![(1, Step::Kill)], Some(Cause::Stop))
        );
    }

    #[test]
    fn of_any_two_endings_the_first_is_the_cause_and_the_earlier_kill_holds() {
        let causes = [None, Some(Cause::Stop), Some(Cause::Deadline), Some(Cause::Memory)];
        for (first, second) in causes.iter().flat_map(|a| causes.map(|b| (*a, b))) {
            for (at, grace) in [(2, 0), (2, 3), (2, 30), (20, 0)] {
                let steps = vec![(1, Step::Terminate), (11.min(at + grace), Step::Kill)];
                assert_eq!(play(&[(1, end(first, 10)), (at, end(second, grace))]), (steps, first));
            }
        }
    }
}
