//! A model test: holders do whatever is drawn, and the driver dies at any byte of the journal.
//! After each step the state must agree with a model, and with a reader of the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use proptest::prelude::*;
use serde_json::value::to_raw_value;

use super::round::Round;
use super::scheduler::Scheduler;
use super::state::{Attempt, Effect, Event};
use super::throttle::Throttle;
use crate::spec::BatchOptions;
use crate::status::{Outcome, Tally};
use crate::store::control::{Action, Termination};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::plan::{self, Header};
use crate::store::record::{self, Ended, Line, Started};
use crate::sys::file;

const BATCH: &str = "b-0123456789ab";
/// Of another machine, so that readers take it for alive.
const KEEPER: &str = "00000000000000000";

#[derive(Clone, Copy, Debug)]
enum Move {
    Room,
    Claim,
    /// A holder's next step with one of its tasks: it starts it, or else ends it so.
    Advance(Tally),
    Return,
    StopTask,
    Stop,
    SkipTheRest,
    Shortage,
    Timer,
}

struct World {
    home: Home,
    round: Round,
    edges: Vec<(u32, u32)>,
    /// What holders have, and whether it has started.
    held: BTreeMap<u32, (Attempt, bool)>,
    told_to_stop: BTreeSet<u32>,
    begun: BTreeSet<(u32, u32)>,
}

impl World {
    fn new(home: Home, total: u32, edges: Vec<(u32, u32)>, options: BatchOptions) -> Self {
        let directory = home.batch(BATCH);
        file::make_directory(&directory.0).unwrap();
        let task = to_raw_value(&serde_json::json!({"argv": ["true"]})).unwrap();
        let tasks = vec![&*task; total as usize];
        let header = Header::describe(Default::default(), options, &tasks);
        plan::write(&directory.plan(), &header, &tasks).unwrap();
        std::fs::write(directory.journal(), Self::opened(1)).unwrap();

        let round = Self::load(&home, &edges, &BTreeMap::new()).0;
        let (held, told_to_stop, begun) = Default::default();
        Self { home, round, edges, held, told_to_stop, begun }
    }

    fn opened(round: u32) -> Vec<u8> {
        let event = record::Event::Opened { keeper: KEEPER.into(), keeper_pid: 0 };
        record::encode(&[Line { task: None, attempt: round, event }])
    }

    fn load(home: &Home, edges: &[(u32, u32)], held: &BTreeMap<u32, u32>) -> (Round, Vec<Effect>) {
        let journal = file::private().append(true).open(home.batch(BATCH).journal()).unwrap();
        let ledger = Ledger::load(home, BATCH).unwrap();
        Round::new(home, ledger, edges.to_vec(), journal, held).unwrap()
    }

    fn ledger(&self) -> Ledger {
        Ledger::load(&self.home, BATCH).unwrap()
    }

    fn step(&mut self, event: Event) {
        let effects = self.round.step(event);
        self.obey(effects);
    }

    fn obey(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Start(attempt) => self.hold(attempt),
                Effect::Tell { task, action: Action::Stop(_), .. } => {
                    assert!(self.held.contains_key(&task));
                    self.told_to_stop.insert(task);
                }
                _ => {}
            }
        }
    }

    /// What may start is judged by the journal alone: a retry, or else the earliest that is ready.
    fn hold(&mut self, attempt: Attempt) {
        let ledger = self.ledger();
        let entry = |task: u32| ledger.entries[task as usize];
        let is_free =
            |&task: &u32| entry(task).tally == Tally::Queued && !self.held.contains_key(&task);
        let is_retry = |&task: &u32| entry(task).attempt > ledger.first_attempt(task);
        let is_ready = |&task: &u32| {
            let mut needs = self.edges.iter().filter(|edge| edge.1 == task);
            needs.all(|edge| entry(edge.0).tally == Tally::Succeeded)
        };
        let free = || (0..ledger.plan.header.total).filter(is_free);
        assert_eq!(free().find(is_retry).or(free().find(is_ready)), Some(attempt.task));
        assert_eq!(entry(attempt.task).attempt, attempt.number);
        assert!(!ledger.summary.stop_requested);
        self.held.insert(attempt.task, (attempt, false));
    }

    fn play(&mut self, action: Move, pick: u32) {
        let chosen = self.held.values().nth(pick as usize % self.held.len().max(1)).copied();
        let how = Termination::default();
        match (action, chosen) {
            (Move::Stop, _) => self.step(Event::Stop(how)),
            (Move::SkipTheRest, _) => self.step(Event::SkipTheRest),
            (Move::StopTask, _) => {
                self.step(Event::StopTask { task: pick % 12, attempt: u32::MAX, how });
            }
            (Move::Shortage, _) => {
                self.step(Event::Shortage { busy: self.held.len(), cause: "no room".into() });
            }
            (Move::Timer, _) => self.step(Event::Timer),
            (Move::Claim, _) => {
                if let Some(attempt) = self.round.state.offer_after(None) {
                    self.hold(attempt);
                    self.step(Event::Claimed { holder: 1, task: attempt.task });
                }
            }
            (Move::Room, _) | (_, None) => {
                self.step(Event::Room { holder: 1, tasks: pick as usize % 3 + 1 });
            }
            (Move::Return, Some((attempt, false))) => {
                self.held.remove(&attempt.task);
                self.step(Event::Returned(attempt.task));
            }
            (_, Some((attempt, false))) => self.start(attempt),
            (Move::Advance(tally), Some((attempt, true))) => self.end(attempt, tally, pick),
            (Move::Return, Some(_)) => {}
        }
    }

    fn start(&mut self, attempt: Attempt) {
        assert!(self.begun.insert((attempt.task, attempt.number)), "{attempt:?} ran twice");
        self.held.insert(attempt.task, (attempt, true));
        let text = r#"{"at_us": 1, "pid": 2, "runner_pid": 3, "whole_tree": true,
            "seat": {"keeper": "0", "number": 1}, "output_at": [0, 0]}"#;
        let started: Started = serde_json::from_str(text).unwrap();
        self.round.note(Some(attempt.task), attempt.number, record::Event::Started(started));
        self.round.flush().unwrap();
        self.step(Event::Started(attempt.task));
    }

    fn end(&mut self, Attempt { task, number, may_retry }: Attempt, tally: Tally, pick: u32) {
        self.held.remove(&task);
        let outcome = if tally == Tally::Lost { Outcome::Lost } else { Outcome::Exited };
        let exit_code = Some(i32::from(tally != Tally::Succeeded));
        let warnings =
            pick.is_multiple_of(3).then(|| format!("about {task}")).into_iter().collect();
        let mut ended = Ended { outcome, exit_code, warnings, ..Ended::default() };
        if tally == Tally::Lost || pick.is_multiple_of(2) {
            return self.step(Event::Ended(task, Box::new(ended)));
        }

        // As a local runner does it, which may not have heard of a stop yet.
        let again = may_retry && tally == Tally::Failed;
        ended.again = again;
        self.round.summary.warnings.note_end(task, &ended);
        self.round.note(Some(task), number, record::Event::Ended(ended));
        self.round.flush().unwrap();
        self.step(Event::Stored { task, tally, again });
    }

    /// Holders keep what they had before the step that was cut short, and will report it again.
    fn crash(&mut self, share: f64, before: BTreeMap<u32, (Attempt, bool)>) {
        let written = (self.round.unwritten.len() as f64 * share) as usize;
        self.round.journal.write_all(&self.round.unwritten[..written]).unwrap();

        let ledger = self.ledger();
        self.held = before.into_iter().chain(std::mem::take(&mut self.held)).collect();
        self.held.retain(|&task, (attempt, _)| {
            let entry = ledger.entries[task as usize];
            !entry.tally.is_final() && entry.attempt == attempt.number
        });
        self.told_to_stop.retain(|task| !self.held.contains_key(task));
        let holders = self.held.keys().map(|&task| (task, 1)).collect();
        let (round, effects) = Self::load(&self.home, &self.edges, &holders);
        self.round = round;
        self.obey(effects);
    }

    fn check(&mut self) {
        self.round.flush().unwrap();
        self.round.publish().unwrap();
        let ledger = self.ledger();
        let status = |summary: &crate::store::ledger::Summary| {
            serde_json::to_string(&summary.status(BATCH, &ledger.plan.header)).unwrap()
        };
        assert_eq!(status(&self.round.summary), status(&ledger.summary));

        let options = &ledger.plan.header.options;
        let tally = |task: u32| ledger.entries[task as usize].tally;
        for (task, entry) in (0..).zip(&ledger.entries) {
            let expected = (!entry.tally.is_final()).then_some(entry.attempt);
            assert_eq!(self.round.state.attempt(task), expected);
            let retried = entry.attempt - ledger.first_attempt(task);
            assert!(retried <= options.retries.max(options.retry_lost.into()));
            let is_due_more = entry.tally == Tally::Failed && retried < options.retries;
            assert!(!is_due_more || self.told_to_stop.contains(&task));
        }
        for &(dependency, task) in &self.edges {
            let let_down = tally(dependency).is_final() && tally(dependency) != Tally::Succeeded;
            assert!(!let_down || matches!(tally(task), Tally::Skipped | Tally::Stopped));
        }

        let counts = ledger.summary.counts;
        let is_over_limit =
            options.max_failures.is_some_and(|most| counts.failed + counts.lost >= most);
        assert!(!is_over_limit || ledger.halted_as.is_some());
        if ledger.summary.stop_requested {
            assert!(self.held.keys().all(|task| self.told_to_stop.contains(task)));
        }
    }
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
        8 => Just(Move::Claim),
        20 => Just(Move::Advance(Tally::Succeeded)),
        14 => Just(Move::Advance(Tally::Failed)),
        6 => Just(Move::Advance(Tally::Lost)),
        8 => Just(Move::Return),
        3 => Just(Move::StopTask),
        3 => Just(Move::Shortage),
        3 => Just(Move::Timer),
        1 => Just(Move::Stop),
        1 => Just(Move::SkipTheRest),
    ]
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_state_agrees_with_its_journal_after_any_event_and_a_crash_at_any_byte(
        (total, edges) in graphs(),
        (retries, retry_lost) in (0..3_u32, any::<bool>()),
        max_failures in prop::option::of(1..4_u32),
        steps in prop::collection::vec(
            (moves(), 0..60_u32, prop::option::weighted(0.15, 0.0..1.0)),
            10..40,
        ),
    ) {
        prop_assert_eq!(Scheduler::find_cycle(total, &edges), None);
        let directory = tempfile::tempdir().unwrap();
        let options = BatchOptions { retries, retry_lost, max_failures, ..Default::default() };
        let mut world = World::new(Home::new(directory.path()), total, edges, options);

        for round in 1..3 {
            for &(action, pick, crash_at) in &steps {
                let before = world.held.clone();
                world.play(action, pick);
                if let Some(share) = crash_at {
                    world.crash(share, before);
                }
                world.check();
            }

            // Nothing is stuck: a task takes at most three moves.
            for _ in 0..3 * total {
                world.play(Move::Advance(Tally::Succeeded), 0);
                world.round.flush().unwrap();
            }
            prop_assert_eq!(world.round.state.counts().unfinished(), 0);
            world.round.close().unwrap();
            world.check();

            world.round.journal.write_all(&World::opened(round + 1)).unwrap();
            world.crash(0.0, BTreeMap::new());
        }
    }

    #[test]
    fn a_reversed_edge_is_found_as_a_cycle((total, mut edges) in graphs()) {
        let (first, second) = edges.first().copied().unwrap_or((0, 0));
        edges.push((second, first));
        let task = Scheduler::find_cycle(total, &edges).unwrap();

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
