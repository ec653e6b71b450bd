//! Every decision about how a run ends, as a pure function of events and the time.
//!
//! The supervising loop reports each [`Trigger`], and carries out the [`Step`] that it gets back.

use std::time::{Duration, Instant};

use crate::spec::{Leftovers, Restart, RunSpec};
use crate::sys::reap::Exit;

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

/// What becomes of the processes that outlive the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kill,
    Wait,
    /// They go on as another run, until this run's deadline.
    Keep,
    /// They go on as another run, which this run's deadline does not bind.
    KeepPastDeadline,
}

impl Fate {
    pub fn of(spec: &RunSpec, exit: Exit) -> Self {
        let may_restart = match spec.restart.unwrap_or_default() {
            _ if spec.watches() => true,
            Restart::Never => false,
            Restart::OnFailure => exit != Exit::Code(0),
            Restart::Always => true,
        };
        match spec.leftovers {
            None if spec.kills_leftovers_by_default() => Self::Kill,
            None => Self::Keep,
            Some(Leftovers::Kill) => Self::Kill,
            Some(Leftovers::Wait) => Self::Wait,
            // The next attempt needs an empty tree.
            Some(Leftovers::Keep) if may_restart => Self::Kill,
            Some(Leftovers::Keep) => Self::KeepPastDeadline,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The program is alive.
    Running,
    /// The program has exited. Its leftovers may finish their work before they meet their fate.
    Lingering(Fate),
    /// The program has exited, and the run lasts until its leftovers have too.
    Waiting,
    /// The leftovers are about to become another run.
    HandingOver(Fate),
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

impl Phase {
    pub fn is_ending(self) -> bool {
        matches!(self, Self::Commanding { .. } | Self::Terminating { .. } | Self::Killing)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    /// The program has exited, and other processes of its tree have not.
    ProgramExited(Fate),
    /// The leftovers are idle, or have worked for as long as they may.
    LingerOver {
        grace: Duration,
    },
    HandoverRefused,
    /// `grace` is the time from the first signal to KILL.
    End {
        cause: Cause,
        grace: Duration,
    },
    /// The first signal is itself KILL.
    KillNow,
    CommandEnded,
    TimePassed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Linger,
    RunCommand,
    Terminate,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifecycle {
    pub phase: Phase,
    /// None if only the leftovers were ended, or nothing was.
    pub cause: Option<Cause>,
    /// What ended the lingering early.
    pub cut_short_by: Option<Cause>,
    /// The program has exited before any ending began, so an ending meets only its leftovers.
    pub has_only_leftovers: bool,
    has_command: bool,
}

impl Lifecycle {
    pub fn new(has_command: bool) -> Self {
        Self {
            phase: Phase::Running,
            cause: None,
            cut_short_by: None,
            has_only_leftovers: false,
            has_command,
        }
    }

    /// The run is over when its tree is empty, which can happen in any phase.
    pub fn next(self, trigger: Trigger, now: Instant) -> (Self, Option<Step>) {
        use Cause::{Cpu, Deadline, Idle, Memory, Processes, Restart, Stop, Unhealthy};
        use Phase::{Commanding, HandingOver, Killing, Lingering, Running, Terminating, Waiting};
        use Trigger::{
            CommandEnded, End, HandoverRefused, KillNow, LingerOver, ProgramExited, TimePassed,
        };

        let unchanged = (self, None);
        match (self.phase, trigger) {
            (Killing, _) => unchanged,
            (_, KillNow) => self.signal(Duration::ZERO, now),

            (Running, ProgramExited(fate)) => {
                let after = Self { has_only_leftovers: true, ..self };
                match fate {
                    Fate::Wait => after.enter(Waiting, None),
                    _ => after.enter(Lingering(fate), Some(Step::Linger)),
                }
            }
            (Running | Waiting, End { cause, grace }) => self.begin_ending(cause, grace, now),

            (Lingering(Fate::Kill), LingerOver { grace }) => self.signal(grace, now),
            (Lingering(fate), LingerOver { .. }) => self.enter(HandingOver(fate), None),
            (HandingOver(_), HandoverRefused) => self.enter(Waiting, None),
            (Lingering(fate) | HandingOver(fate), End { cause, grace }) => match cause {
                Deadline | Idle if fate == Fate::KeepPastDeadline => {
                    self.enter(HandingOver(fate), None)
                }
                Deadline | Idle | Stop | Restart => {
                    Self { cut_short_by: Some(cause), ..self }.signal(grace, now)
                }
                // A limit applies to the whole tree.
                Memory | Cpu | Processes | Unhealthy => self.begin_ending(cause, grace, now),
            },

            // The first cause stays. A later one can bring the KILL forward, and never put it off.
            (Commanding { .. } | Terminating { .. }, End { grace: Duration::ZERO, .. }) => {
                self.signal(Duration::ZERO, now)
            }
            (Commanding { until, grace }, End { grace: other, .. }) => {
                let phase = Commanding { until: until.min(now + other), grace: grace.min(other) };
                self.enter(phase, None)
            }
            (Commanding { grace, .. }, CommandEnded) => self.signal(grace, now),
            (Commanding { until, grace }, TimePassed) if until <= now => self.signal(grace, now),
            (Terminating { kill_at }, _) if kill_at <= now => self.signal(Duration::ZERO, now),
            (Terminating { kill_at }, End { grace, .. }) => {
                self.enter(Terminating { kill_at: kill_at.min(now + grace) }, None)
            }

            (_, ProgramExited(_) | LingerOver { .. } | HandoverRefused) => unchanged,
            (_, CommandEnded | TimePassed) => unchanged,
        }
    }

    /// What decides the outcome, unless the program's exit does. A program that exited with 0 has
    /// not succeeded if we cut short the work that it left, such as compressing its output.
    pub fn deciding_cause(self, succeeded_with_work_left: bool) -> Option<Cause> {
        self.cause.or(self.cut_short_by.filter(|_| succeeded_with_work_left))
    }

    fn enter(self, phase: Phase, step: Option<Step>) -> (Self, Option<Step>) {
        (Self { phase, ..self }, step)
    }

    fn begin_ending(self, cause: Cause, grace: Duration, now: Instant) -> (Self, Option<Step>) {
        let ending = Self { cause: Some(cause), ..self };
        if self.has_command && !grace.is_zero() {
            ending.enter(Phase::Commanding { until: now + grace, grace }, Some(Step::RunCommand))
        } else {
            ending.signal(grace, now)
        }
    }

    fn signal(self, grace: Duration, now: Instant) -> (Self, Option<Step>) {
        if grace.is_zero() {
            self.enter(Phase::Killing, Some(Step::Kill))
        } else {
            self.enter(Phase::Terminating { kill_at: now + grace }, Some(Step::Terminate))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Kill, Linger, RunCommand, Terminate};
    use super::*;

    const LINGER_OVER: Trigger = Trigger::LingerOver { grace: Duration::from_secs(10) };
    const FATES: [Fate; 3] = [Fate::Kill, Fate::Keep, Fate::KeepPastDeadline];

    fn end(cause: Cause, grace_s: u64) -> Trigger {
        Trigger::End { cause, grace: Duration::from_secs(grace_s) }
    }

    /// Plays events at given seconds. Returns the steps with their times, and the last state.
    fn play(has_command: bool, events: &[(u64, Trigger)]) -> (Vec<(u64, Step)>, Lifecycle) {
        let (start, mut steps) = (Instant::now(), Vec::new());
        let mut lifecycle = Lifecycle::new(has_command);
        for second in 0..60 {
            let due = events.iter().filter(|(at, _)| *at == second).map(|(_, event)| *event);
            for event in due.chain([Trigger::TimePassed]) {
                let step;
                (lifecycle, step) = lifecycle.next(event, start + Duration::from_secs(second));
                steps.extend(step.map(|step| (second, step)));
            }
        }
        (steps, lifecycle)
    }

    /// The program exits at 0 s, and the triggers follow a second apart.
    fn after_exit(fate: Fate, triggers: &[Trigger]) -> (Vec<(u64, Step)>, Lifecycle) {
        let all = [Trigger::ProgramExited(fate)].into_iter().chain(triggers.iter().copied());
        play(false, &(0..).zip(all).collect::<Vec<_>>())
    }

    #[test]
    fn time_alone_ends_nothing() {
        assert_eq!(play(false, &[]), (vec![], Lifecycle::new(false)));
    }

    #[test]
    fn a_stop_command_goes_first_and_has_a_grace_of_its_own() {
        let steps = |events: &[_]| play(true, events).0;
        let stop = (1, end(Cause::Stop, 10));
        assert_eq!(steps(&[stop]), [(1, RunCommand), (11, Terminate), (21, Kill)]);
        assert_eq!(
            steps(&[stop, (3, Trigger::CommandEnded)]),
            [(1, RunCommand), (3, Terminate), (13, Kill)]
        );
        assert_eq!(steps(&[stop, (3, end(Cause::Stop, 0))]), [(1, RunCommand), (3, Kill)]);
        assert_eq!(
            steps(&[(0, Trigger::ProgramExited(Fate::Kill)), (1, LINGER_OVER)]),
            [(0, Linger), (1, Terminate), (11, Kill)]
        );
    }

    #[test]
    fn no_grace_skips_term() {
        let (steps, last) = play(true, &[(1, end(Cause::Stop, 0))]);
        assert_eq!((steps, last.cause), (vec![(1, Kill)], Some(Cause::Stop)));
    }

    #[test]
    fn of_any_two_endings_the_first_is_the_cause_and_the_earlier_kill_holds() {
        let causes = [Cause::Stop, Cause::Deadline, Cause::Memory];
        for (first, second) in causes.iter().flat_map(|a| causes.map(|b| (*a, b))) {
            for (at, grace) in [(2, 0), (2, 3), (2, 30), (20, 0)] {
                let (steps, last) = play(false, &[(1, end(first, 10)), (at, end(second, grace))]);
                assert_eq!(steps, [(1, Terminate), (11.min(at + grace), Kill)]);
                assert_eq!(last.cause, Some(first));
            }
        }
    }

    #[test]
    fn a_program_that_exits_during_an_ending_does_not_linger() {
        let events = [(1, end(Cause::Stop, 10)), (2, Trigger::ProgramExited(Fate::Keep))];
        let (steps, last) = play(false, &events);
        assert_eq!((steps, last.has_only_leftovers), (vec![(1, Terminate), (11, Kill)], false));
    }

    #[test]
    fn leftovers_that_are_kept_get_no_signal() {
        let (steps, last) = after_exit(Fate::Keep, &[LINGER_OVER]);
        assert_eq!((steps, last.phase), (vec![(0, Linger)], Phase::HandingOver(Fate::Keep)));
    }

    #[test]
    fn a_stop_ends_leftovers_until_the_handover_is_done() {
        for fate in FATES {
            let (steps, last) = after_exit(fate, &[end(Cause::Stop, 10)]);
            assert_eq!((steps, last.cause), (vec![(0, Linger), (1, Terminate), (11, Kill)], None));
            assert_eq!([false, true].map(|it| last.deciding_cause(it)), [None, Some(Cause::Stop)]);

            let (_, last) = after_exit(fate, &[LINGER_OVER, end(Cause::Stop, 10)]);
            assert_eq!((last.phase, last.cause), (Phase::Killing, None));
        }
    }

    #[test]
    fn only_leftovers_that_were_freed_of_the_deadline_outlast_it() {
        let phases = FATES.map(|fate| after_exit(fate, &[end(Cause::Deadline, 10)]).1.phase);
        let kept = Phase::HandingOver(Fate::KeepPastDeadline);
        assert_eq!(phases, [Phase::Killing, Phase::Killing, kept]);
    }

    #[test]
    fn a_limit_that_leftovers_pass_is_the_outcome() {
        for fate in FATES {
            assert_eq!(after_exit(fate, &[end(Cause::Memory, 10)]).1.cause, Some(Cause::Memory));
        }
    }

    #[test]
    fn leftovers_that_cannot_be_handed_over_are_waited_for_until_the_deadline() {
        let refused = [LINGER_OVER, Trigger::HandoverRefused];
        let (steps, last) = after_exit(Fate::Keep, &refused);
        assert_eq!((steps, last.phase), (vec![(0, Linger)], Phase::Waiting));

        let (_, last) = after_exit(Fate::Keep, &[refused[0], refused[1], end(Cause::Deadline, 1)]);
        assert_eq!((last.phase, last.cause), (Phase::Killing, Some(Cause::Deadline)));
    }
}
