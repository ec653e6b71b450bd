//! Whether another attempt follows, and when. Pure.

use std::time::Duration;

use crate::spec::{self, Restart, RunSpec};

const MAX_DELAY: Duration = Duration::from_secs(30);
/// Long enough that a crash after it is a new trouble, and not a slow crash loop.
const RECOVERED_AFTER: Duration = Duration::from_secs(60);

/// How an attempt ended, as far as it matters here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    /// A stop, the deadline, or a tree that is not proven empty.
    pub is_final: bool,
    pub by_hand: bool,
    /// It was ended because a watched file had changed.
    pub by_change: bool,
    pub succeeded: bool,
    pub ready_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Finish,
    GiveUp,
    /// What a watched run does in place of either of those.
    AwaitChange {
        is_given_up: bool,
    },
    /// `in_a_row` counts this restart too, unless it is by hand, for a change or after a success.
    Restart {
        delay: Duration,
        in_a_row: u32,
    },
}

pub fn decide(spec: &RunSpec, facts: Facts, in_a_row: u32) -> Next {
    let in_a_row = if facts.ready_for >= RECOVERED_AFTER { 0 } else { in_a_row };
    match by_restart_field(spec, facts, in_a_row) {
        _ if facts.is_final => Next::Finish,
        _ if facts.by_change => Next::Restart { delay: Duration::ZERO, in_a_row: 0 },
        _ if facts.by_hand => Next::Restart { delay: Duration::ZERO, in_a_row },
        Next::Finish if spec.watches() => Next::AwaitChange { is_given_up: false },
        Next::GiveUp if spec.watches() => Next::AwaitChange { is_given_up: true },
        next => next,
    }
}

fn by_restart_field(spec: &RunSpec, facts: Facts, in_a_row: u32) -> Next {
    match spec.restart.unwrap_or_default() {
        Restart::Never => Next::Finish,
        Restart::OnFailure if facts.succeeded => Next::Finish,
        Restart::Always if facts.succeeded => {
            Next::Restart { delay: spec::seconds(spec.restart_delay_s()), in_a_row: 0 }
        }
        _ if in_a_row >= spec.max_restarts() => Next::GiveUp,
        Restart::OnFailure | Restart::Always => {
            let first = spec::seconds(spec.restart_delay_s());
            let doubled = first.saturating_mul(2_u32.saturating_pow(in_a_row));
            Next::Restart { delay: doubled.min(MAX_DELAY.max(first)), in_a_row: in_a_row + 1 }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(restart: Restart, max_restarts: u32) -> RunSpec {
        RunSpec { restart: Some(restart), max_restarts: Some(max_restarts), ..RunSpec::default() }
    }

    /// The delays of the restarts that follow attempts which all end alike, for 100 at most.
    fn delays(spec: &RunSpec, facts: Facts) -> Vec<f64> {
        let (mut count, mut delays) = (0, Vec::new());
        while let Next::Restart { delay, in_a_row } = decide(spec, facts, count)
            && delays.len() < 100
        {
            count = in_a_row;
            delays.push(delay.as_secs_f64());
        }
        delays
    }

    #[test]
    fn the_delay_doubles_up_to_its_ceiling_until_the_restarts_are_used_up() {
        let expected = [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0];
        assert_eq!(delays(&spec(Restart::OnFailure, 8), Facts::default()), expected);
        assert_eq!(delays(&spec(Restart::OnFailure, 90), Facts::default())[89], 30.0);
    }

    #[test]
    fn a_minute_of_being_ready_resets_the_count() {
        let after = |seconds| Facts { ready_for: Duration::from_secs(seconds), ..Facts::default() };
        assert_eq!(delays(&spec(Restart::Always, 2), after(59)), [0.5, 1.0]);
        assert_eq!(delays(&spec(Restart::Always, 2), after(60)), [0.5; 100]);
    }

    #[test]
    fn a_restart_by_hand_is_at_once_and_free_but_a_stop_wins() {
        let by_hand = Facts { by_hand: true, ..Facts::default() };
        assert_eq!(delays(&spec(Restart::Never, 0), by_hand), [0.0; 100]);
        let stopped = Facts { is_final: true, ..by_hand };
        assert_eq!(decide(&spec(Restart::Always, 5), stopped, 0), Next::Finish);
    }

    #[test]
    fn a_watched_run_finishes_only_for_good_and_a_change_clears_its_failures() {
        let watched = RunSpec { watch: Some(vec![".".into()]), ..spec(Restart::OnFailure, 2) };
        let next = |facts| decide(&watched, facts, 2);
        let failed = Facts::default();
        assert_eq!(next(failed), Next::AwaitChange { is_given_up: true });
        assert_eq!(
            next(Facts { succeeded: true, ..failed }),
            Next::AwaitChange { is_given_up: false }
        );

        let changed = Facts { by_change: true, ..failed };
        assert_eq!(next(changed), Next::Restart { delay: Duration::ZERO, in_a_row: 0 });
        assert_eq!(next(Facts { is_final: true, ..changed }), Next::Finish);
    }

    #[test]
    fn success_is_restarted_only_by_always_and_is_no_failure() {
        let succeeded = Facts { succeeded: true, ..Facts::default() };
        assert_eq!(decide(&spec(Restart::OnFailure, 5), succeeded, 0), Next::Finish);
        assert_eq!(delays(&spec(Restart::Always, 1), succeeded), [0.5; 100]);
        let next = decide(&spec(Restart::Always, 5), succeeded, 5);
        assert_eq!(next, Next::Restart { delay: Duration::from_millis(500), in_a_row: 0 });
    }
}
