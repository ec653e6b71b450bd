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
    Processes,
    Unhealthy,
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The program is alive, or has left processes that the run waits for.
    Running,
    /// The `stop_command` has until then, and the tree has its `grace` after that.
    Commanding {
        until: Instant,
        grace: Duration,
    },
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
    CommandEnded,
    TimePassed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    RunCommand,
    Terminate,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifecycle {
    pub phase: Phase,
    pub cause: Option<Cause>,
    has_command: bool,
}

impl Lifecycle {
    pub fn new(has_command: bool) -> Self {
        Self { phase: Phase::Running, cause: None, has_command }
    }

    /// The run is over when its tree is empty, which can happen in any phase.
    pub fn next(self, event: Trigger, now: Instant) -> (Self, Option<Step>) {
        let terminate =
            |grace| (Phase::Terminating { kill_at: now + grace }, Some(Step::Terminate));
        // The first cause wins. A later one can bring the KILL forward and never put it off.
        let cause = match (self.phase, event) {
            (Phase::Running, Trigger::End { cause, .. }) => cause,
            _ => self.cause,
        };
        let (phase, step) = match (self.phase, event) {
            (Phase::Killing, _) => return (self, None),
            (_, Trigger::End { grace: Duration::ZERO, .. }) => (Phase::Killing, Some(Step::Kill)),
            (Phase::Running, Trigger::End { cause: Some(_), grace }) if self.has_command => {
                (Phase::Commanding { until: now + grace, grace }, Some(Step::RunCommand))
            }
            (Phase::Running, Trigger::End { grace, .. }) => terminate(grace),
            (Phase::Commanding { until, grace }, Trigger::End { grace: other, .. }) => {
                (Phase::Commanding { until: until.min(now + other), grace: grace.min(other) }, None)
            }
            (Phase::Commanding { grace, .. }, Trigger::CommandEnded) => terminate(grace),
            (Phase::Commanding { until, grace }, Trigger::TimePassed) if until <= now => {
                terminate(grace)
            }
            (Phase::Terminating { kill_at }, _) if kill_at <= now => {
                (Phase::Killing, Some(Step::Kill))
            }
            (Phase::Terminating { kill_at }, Trigger::End { grace, .. }) => {
                (Phase::Terminating { kill_at: kill_at.min(now + grace) }, None)
            }
            (_, Trigger::CommandEnded | Trigger::TimePassed) => return (self, None),
        };
        (Self { phase, cause, ..self }, step)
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
        play_from(Lifecycle::new(false), events)
    }

    fn play_from(
        mut lifecycle: Lifecycle,
        events: &[(u64, Trigger)],
    ) -> (Vec<(u64, Step)>, Option<Cause>) {
        let (start, mut steps) = (Instant::now(), Vec::new());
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
    fn a_stop_command_goes_first_and_has_a_grace_of_its_own() {
        let steps = |events: &[_]| play_from(Lifecycle::new(true), events).0;
        let stop = (1, end(Some(Cause::Stop), 10));
        let [command, term, kill] = [Step::RunCommand, Step::Terminate, Step::Kill];
        assert_eq!(steps(&[stop]), [(1, command), (11, term), (21, kill)]);
        assert_eq!(
            steps(&[stop, (3, Trigger::CommandEnded)]),
            [(1, command), (3, term), (13, kill)]
        );
        assert_eq!(steps(&[stop, (3, end(Some(Cause::Stop), 0))]), [(1, command), (3, kill)]);
        assert_eq!(steps(&[(1, end(None, 10))]), [(1, term), (11, kill)]);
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
