//! A model test: holders do whatever is drawn, and the driver dies at any byte of the journal.
//! After each step the state must agree with a model, and with a reader of the journal.

mod world;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::Write;

use proptest::prelude::*;
use serde_json::value::to_raw_value;

use self::world::World;
use super::events::{Attempt, Effect, Event, Timer};
use super::round::Round;
use super::scheduler::Scheduler;
use super::throttle::Throttle;
use crate::error::Code;
use crate::os_text::OsText;
use crate::spec::{BatchOptions, Halt};
use crate::status::{Outcome, Tally};
use crate::store::change::{Addition, Change};
use crate::store::control::{Action, Termination};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::plan::{self, Header};
use crate::store::record::{self, Ended, Line, Opened, Started, Tuning};
use crate::sys::file;

const BATCH: &str = "b-0123456789ab";
/// Of another machine, so that readers take it for alive.
const KEEPER: &str = "00000000000000000";

#[derive(Clone, Copy, Debug)]
enum Move {
    Room,
    /// The ring is filled, with offers that stand until the keeper would withdraw them.
    Offer,
    Claim,
    /// A holder's next step with one of its tasks: it starts it, or else ends it so.
    Advance(Tally),
    Return,
    StopTask,
    Stop,
    SkipTheRest,
    Shortage,
    Timer,
    Add,
    RepeatAdd,
    Close,
    SetConcurrency,
    SetPriority,
}

/// Acyclic by construction: an edge leads from a lower rank to a higher one.
fn graphs() -> impl Strategy<Value = (u32, Vec<(u32, u32)>)> {
    (1..12_u32).prop_flat_map(|total| {
        let ranking = Just((0..total).collect::<Vec<_>>()).prop_shuffle();
        let pairs = prop::collection::vec((0..total as usize, 0..total as usize), 0..20);
        (ranking, prop::option::weighted(0.6, pairs)).prop_map(move |(ranking, pairs)| {
            let edges = pairs.into_iter().flatten().filter(|(a, b)| a != b);
            (total, edges.map(|(a, b)| (ranking[a.min(b)], ranking[a.max(b)])).collect())
        })
    })
}

fn moves() -> impl Strategy<Value = Move> {
    prop_oneof![
        10 => Just(Move::Room),
        10 => Just(Move::Offer),
        14 => Just(Move::Claim),
        8 => Just(Move::Add),
        2 => Just(Move::RepeatAdd),
        1 => Just(Move::Close),
        2 => Just(Move::SetConcurrency),
        3 => Just(Move::SetPriority),
        20 => Just(Move::Advance(Tally::Succeeded)),
        14 => Just(Move::Advance(Tally::Failed)),
        6 => Just(Move::Advance(Tally::Lost)),
        8 => Just(Move::Return),
        3 => Just(Move::StopTask),
        1 => Just(Move::Shortage),
        6 => Just(Move::Timer),
        1 => Just(Move::Stop),
        1 => Just(Move::SkipTheRest),
    ]
}

fn options() -> impl Strategy<Value = BatchOptions> {
    fn seldom<T: Strategy>(values: T) -> impl Strategy<Value = Option<T::Value>> {
        prop::option::weighted(0.2, values)
    }
    let retrying = (0..3_u32, any::<bool>(), seldom(Just(1.0)));
    let halting = (prop::option::of(1..4_u32), seldom(1..6_u32), seldom(Just(Halt::Now)));
    let starting = (any::<bool>(), seldom(Just(1.0)), seldom(1..4_usize));
    (retrying, halting, starting).prop_map(|(retrying, halting, starting)| {
        let (retries, retry_lost, retry_delay_s) = retrying;
        let (max_failures, max_successes, halt) = halting;
        let (open, start_delay_s, pool) = starting;
        let pool =
            BTreeMap::from_iter(pool.map(|size| ("GPU".into(), vec![OsText::default(); size])));
        BatchOptions {
            concurrency: Some(8),
            retries,
            retry_lost,
            retry_delay_s,
            max_failures,
            max_successes,
            halt,
            open,
            start_delay_s,
            pool,
            ..BatchOptions::default()
        }
    })
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_state_agrees_with_its_journal_after_any_event_and_a_crash_at_any_byte(
        (total, edges) in graphs(),
        options in options(),
        only in prop::option::of(prop::collection::btree_set(0..12_u32, 0..8)),
        steps in prop::collection::vec(
            (moves(), 0..60_u32, prop::option::weighted(0.15, 0.0..1.0)),
            10..60,
        ),
    ) {
        prop_assert_eq!(Scheduler::find_cycle(0..total, &edges), None);
        let directory = tempfile::tempdir().unwrap();
        let mut world = World::new(Home::new(directory.path()), total, edges, options);

        for round in 1..3 {
            for &(action, pick, crash_at) in &steps {
                let before = world.held.clone();
                let length = world.round.journal.metadata().unwrap().len();
                world.play(action, pick);
                if let Some(share) = crash_at {
                    if matches!(action, Move::Add | Move::Close) && pick % 2 == 0 {
                        world.tear(share, length);
                    }
                    world.crash(share, before);
                }
                world.check();
            }

            // Nothing is stuck: a task takes at most three moves.
            world.play(Move::Close, 0);
            world.play(Move::SetConcurrency, 5);
            while let Some(&timer) = world.timers.first() {
                world.fire(timer);
            }
            for _ in 0..3 * world.round.plan.header.total {
                world.fire(Timer::Gap);
                world.play(Move::Advance(Tally::Succeeded), 0);
                world.round.flush().unwrap();
            }
            prop_assert!(world.round.state.is_over());
            world.round.close().unwrap();
            world.check();

            world.round.journal.write_all(&World::opened(round + 1, true, only.clone())).unwrap();
            world.crash(0.0, BTreeMap::new());
        }
    }

    #[test]
    fn a_reversed_edge_is_found_as_a_cycle((total, mut edges) in graphs()) {
        let (first, second) = edges.first().copied().unwrap_or((0, 0));
        edges.push((second, first));
        let task = Scheduler::find_cycle(0..total, &edges).unwrap();

        let mut reached = BTreeSet::new();
        for _ in 0..total {
            let from = |edge: &&(u32, u32)| edge.0 == task || reached.contains(&edge.0);
            reached = edges.iter().filter(from).map(|edge| edge.1).collect();
        }
        prop_assert!(reached.contains(&task), "task {} is on no cycle", task);
    }
}

#[test]
fn concurrency_comes_back_after_a_shortage_and_a_hopeless_one_is_given_up() {
    let mut throttle = Throttle::new(30);
    assert!(throttle.lower(4).is_some());
    assert_eq!(throttle.allowed, 4);
    while throttle.raise().is_some() {}
    assert_eq!(throttle.allowed, 30);

    assert_eq!((0..100).map_while(|_| throttle.lower(0)).count(), 5);
}
