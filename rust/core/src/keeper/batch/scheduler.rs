//! Which task runs next. Pure, and one byte a task unless it has a priority or dependencies.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use crate::status::{Counts, Tally};

/// The order of the queue: the highest priority first, and then the earliest task.
pub type Rank = (Reverse<i32>, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Pending, with no priority and nothing to wait for.
    Plain,
    /// Pending, and in `ready` or `blocked`.
    Ranked,
    /// In flight, or between two attempts.
    Taken,
    Succeeded,
    Unsuccessful,
}

#[derive(Default)]
pub struct Scheduler {
    pub counts: Counts,
    stages: Vec<Stage>,
    priorities: HashMap<u32, i32>,
    /// How many dependencies have yet to succeed, for the tasks that have any.
    unmet: HashMap<u32, u32>,
    /// Pairs of a task and one that waits for it.
    edges: BTreeSet<(u32, u32)>,
    /// The first plain task, or the end.
    frontier: u32,
    ready: BTreeSet<Rank>,
    blocked: BTreeSet<Rank>,
    taken: u32,
    halted: bool,
}

impl Scheduler {
    /// Tasks that are not over begin as pending, and count as queued. Edges lead to new tasks.
    pub fn extend(&mut self, tallies: impl Iterator<Item = Tally>, edges: &[(u32, u32)]) {
        for tally in tallies {
            *self.counts.of(if tally.is_final() { tally } else { Tally::Queued }) += 1;
            self.stages.push(stage_of(tally));
        }

        for &(dependency, task) in edges {
            let waits = self.stages[dependency as usize] != Stage::Succeeded;
            if waits && self.is_pending(task) && self.edges.insert((dependency, task)) {
                *self.unmet.entry(task).or_default() += 1;
                self.stages[task as usize] = Stage::Ranked;
                self.blocked.insert(self.rank(task));
            }
        }
        self.advance_frontier();
    }

    /// A task that is on a cycle of dependencies, if there is one among `tasks`. Those before
    /// them cannot be on one, since they depend on none of these.
    pub fn find_cycle(tasks: std::ops::Range<u32>, edges: &[(u32, u32)]) -> Option<u32> {
        let first = tasks.start;
        let among = edges.iter().filter(|edge| edge.0 >= first);
        let edges: Vec<_> = among.map(|edge| (edge.0 - first, edge.1 - first)).collect();
        edges.first()?;

        let mut trial = Self::default();
        trial.extend(tasks.map(|_| Tally::Queued), &edges);
        while let Some(task) = trial.peek() {
            trial.take(task);
            trial.settle_dependants(task, Tally::Succeeded);
        }
        // Each stuck task waits for another stuck one, so walking back must come round.
        let stuck =
            trial.edges.iter().filter(|(dependency, _)| trial.unmet.contains_key(dependency));
        let waits_for: HashMap<u32, u32> =
            stuck.map(|&(dependency, task)| (task, dependency)).collect();
        let start = *waits_for.keys().min()?;
        Some(first + (0..waits_for.len()).fold(start, |task, _| waits_for[&task]))
    }

    pub fn rank(&self, task: u32) -> Rank {
        (Reverse(self.priorities.get(&task).copied().unwrap_or(0)), task)
    }

    pub fn set_priority(&mut self, task: u32, priority: i32) {
        let was_pending = self.is_pending(task);
        if was_pending {
            self.move_to(task, Stage::Ranked);
        }
        self.priorities.insert(task, priority);
        if was_pending {
            self.enqueue(task);
        }
    }

    pub fn is_pending(&self, task: u32) -> bool {
        !self.halted && matches!(self.stages.get(task as usize), Some(Stage::Plain | Stage::Ranked))
    }

    pub fn is_unsuccessful(&self, task: u32) -> bool {
        self.stages[task as usize] == Stage::Unsuccessful
    }

    /// The first in the queue whose dependencies have all succeeded.
    pub fn peek(&self) -> Option<u32> {
        self.ready_after(None).map(|(_, task)| task)
    }

    /// The next in line after `task`, if no task that still waits could come to be before it.
    pub fn follower(&self, task: Option<u32>) -> Option<u32> {
        let next = self.ready_after(task.map(|task| self.rank(task)))?;
        self.blocked.first().is_none_or(|&blocked| next < blocked).then_some(next.1)
    }

    fn ready_after(&self, rank: Option<Rank>) -> Option<Rank> {
        if self.halted {
            return None;
        }

        let rank = rank.map_or(Unbounded, Excluded);
        let ranked = self.ready.range((rank, Unbounded)).next().copied();
        let from = match rank {
            Excluded((Reverse(0), task)) => self.frontier.max(task + 1),
            Excluded((Reverse(..0), _)) => return ranked,
            _ => self.frontier,
        };
        let until = match ranked {
            Some((Reverse(1..), _)) => return ranked,
            Some((Reverse(0), task)) => task,
            _ => self.stages.len() as u32,
        };
        let plain = (from..until).find(|&task| self.stages[task as usize] == Stage::Plain);
        plain.map(|task| (Reverse(0), task)).or(ranked)
    }

    pub fn take(&mut self, task: u32) {
        self.move_to(task, Stage::Taken);
        self.taken += 1;
    }

    pub fn give_back(&mut self, task: u32) {
        self.taken -= 1;
        self.enqueue(task);
    }

    /// Ends a task, taken or pending, that counts as queued.
    pub fn finish(&mut self, task: u32, tally: Tally) {
        self.taken -= u32::from(self.stages[task as usize] == Stage::Taken);
        self.move_to(task, stage_of(tally));
        self.counts.shift(Tally::Queued, tally, 1);
    }

    /// Takes a task out of the queue, if it is in it.
    fn move_to(&mut self, task: u32, stage: Stage) {
        if std::mem::replace(&mut self.stages[task as usize], stage) == Stage::Ranked {
            let rank = self.rank(task);
            self.ready.remove(&rank);
            self.blocked.remove(&rank);
        }
        self.advance_frontier();
    }

    fn enqueue(&mut self, task: u32) {
        self.stages[task as usize] = Stage::Ranked;
        let rank = self.rank(task);
        let queue =
            if self.unmet.contains_key(&task) { &mut self.blocked } else { &mut self.ready };
        queue.insert(rank);
    }

    fn advance_frontier(&mut self) {
        let rest = &self.stages[self.frontier as usize..];
        self.frontier += rest.iter().take_while(|&&stage| stage != Stage::Plain).count() as u32;
    }

    /// Releases or skips what waits for a task that is over. Returns those that it skips, each
    /// with the dependency that let it down.
    pub fn settle_dependants(&mut self, task: u32, tally: Tally) -> Vec<(u32, u32)> {
        if self.edges.is_empty() {
            return Vec::new();
        }

        let (mut skipped, mut ended) = (Vec::new(), vec![task]);
        while let Some(dependency) = ended.pop() {
            let edges: Vec<_> =
                self.edges.range((dependency, 0)..=(dependency, u32::MAX)).copied().collect();
            for edge @ (_, dependant) in edges {
                self.edges.remove(&edge);
                if !self.is_pending(dependant) {
                    continue;
                }
                if tally != Tally::Succeeded {
                    self.finish(dependant, Tally::Skipped);
                    skipped.push((dependant, dependency));
                    ended.push(dependant);
                } else if let Some(unmet) = self.unmet.get_mut(&dependant) {
                    *unmet -= 1;
                    if *unmet == 0 {
                        self.unmet.remove(&dependant);
                        self.blocked.remove(&self.rank(dependant));
                        self.enqueue(dependant);
                    }
                }
            }
        }
        skipped
    }

    /// Ends every pending task as `tally`, in constant time.
    pub fn halt(&mut self, tally: Tally) {
        self.halted = true;
        let pending = self.counts.unfinished() - self.taken;
        self.counts.shift(Tally::Queued, tally, pending);
    }
}

fn stage_of(tally: Tally) -> Stage {
    match tally {
        Tally::Queued | Tally::Running => Stage::Plain,
        Tally::Succeeded => Stage::Succeeded,
        _ => Stage::Unsuccessful,
    }
}
