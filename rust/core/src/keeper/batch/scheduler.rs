//! Which task runs next. Pure, and a few bytes a task.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::status::{Counts, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Pending,
    /// In flight, or between two attempts.
    Taken,
    Over,
}

pub struct Scheduler {
    pub counts: Counts,
    stages: Vec<Stage>,
    /// How many dependencies have yet to succeed, for the tasks that have any.
    unmet: HashMap<u32, u32>,
    /// Pairs of a task and one that waits for it, sorted.
    edges: Vec<(u32, u32)>,
    /// Tasks before this one are pending only if they were blocked or have been given back.
    frontier: u32,
    released: BinaryHeap<Reverse<u32>>,
    taken: u32,
    halted: bool,
}

impl Scheduler {
    /// Tasks that are not over begin as pending, and count as queued.
    pub fn new(tallies: impl Iterator<Item = Tally>, mut edges: Vec<(u32, u32)>) -> Self {
        let tallies: Vec<Tally> =
            tallies.map(|tally| if tally.is_final() { tally } else { Tally::Queued }).collect();
        edges.retain(|&(dependency, task)| {
            tallies[dependency as usize] != Tally::Succeeded && !tallies[task as usize].is_final()
        });
        edges.sort_unstable();
        edges.dedup();

        let mut unmet = HashMap::new();
        edges.iter().for_each(|&(_, task)| *unmet.entry(task).or_default() += 1);
        let mut counts = Counts::default();
        tallies.iter().for_each(|&tally| *counts.of(tally) += 1);
        let stage = |tally: Tally| if tally.is_final() { Stage::Over } else { Stage::Pending };
        let stages = tallies.into_iter().map(stage).collect();

        Self {
            counts,
            stages,
            unmet,
            edges,
            frontier: 0,
            released: BinaryHeap::new(),
            taken: 0,
            halted: false,
        }
    }

    /// A task that is on a cycle of dependencies, if there is one.
    pub fn find_cycle(total: u32, edges: &[(u32, u32)]) -> Option<u32> {
        edges.first()?;
        let mut trial = Self::new((0..total).map(|_| Tally::Queued), edges.to_vec());
        while let Some(task) = trial.take() {
            trial.settle_dependants(task, Tally::Succeeded);
        }
        // Each stuck task waits for another stuck one, so walking back must come round.
        let stuck =
            trial.edges.iter().filter(|(dependency, _)| trial.unmet.contains_key(dependency));
        let waits_for: HashMap<u32, u32> =
            stuck.map(|&(dependency, task)| (task, dependency)).collect();
        let start = *waits_for.keys().min()?;
        Some((0..waits_for.len()).fold(start, |task, _| waits_for[&task]))
    }

    pub fn is_pending(&self, task: u32) -> bool {
        !self.halted && self.stages.get(task as usize) == Some(&Stage::Pending)
    }

    /// The earliest task whose dependencies have all succeeded.
    pub fn peek(&mut self) -> Option<u32> {
        if self.halted {
            return None;
        }
        while let Some(&Reverse(task)) = self.released.peek() {
            if self.is_pending(task) {
                return Some(task);
            }
            self.released.pop();
        }
        let is_ready = |task: &u32| self.is_pending(*task) && !self.unmet.contains_key(task);
        let total = self.stages.len() as u32;
        self.frontier = (self.frontier..total).find(is_ready).unwrap_or(total);
        (self.frontier < total).then_some(self.frontier)
    }

    pub fn take(&mut self) -> Option<u32> {
        let task = self.peek()?;
        self.take_this(task);
        Some(task)
    }

    /// Without taking it, the next in line after `task`, if nothing that happens can come between.
    pub fn follower(&self, task: Option<u32>) -> Option<u32> {
        let from = task.map_or(self.frontier, |task| task + 1);
        let is_certain = self.edges.is_empty() && self.released.is_empty() && !self.halted;
        is_certain.then(|| (from..self.stages.len() as u32).find(|&task| self.is_pending(task)))?
    }

    pub fn take_this(&mut self, task: u32) {
        self.stages[task as usize] = Stage::Taken;
        self.taken += 1;
    }

    pub fn give_back(&mut self, task: u32) {
        self.stages[task as usize] = Stage::Pending;
        self.taken -= 1;
        self.released.extend((task < self.frontier).then_some(Reverse(task)));
    }

    /// Ends a task, taken or pending, that counts as queued.
    pub fn finish(&mut self, task: u32, tally: Tally) {
        self.taken -= u32::from(self.stages[task as usize] == Stage::Taken);
        self.stages[task as usize] = Stage::Over;
        self.counts.shift(Tally::Queued, tally, 1);
    }

    /// Releases or skips what waits for a task that is over. Returns those that it skips, each
    /// with the dependency that let it down.
    pub fn settle_dependants(&mut self, task: u32, tally: Tally) -> Vec<(u32, u32)> {
        if self.edges.is_empty() {
            return Vec::new();
        }

        let (mut skipped, mut ended) = (Vec::new(), vec![task]);
        while let Some(dependency) = ended.pop() {
            let first = self.edges.partition_point(|edge| edge.0 < dependency);
            for &(_, dependant) in
                self.edges[first..].iter().take_while(|edge| edge.0 == dependency)
            {
                if !self.is_pending(dependant) {
                    continue;
                }
                if tally != Tally::Succeeded {
                    self.stages[dependant as usize] = Stage::Over;
                    self.counts.shift(Tally::Queued, Tally::Skipped, 1);
                    skipped.push((dependant, dependency));
                    ended.push(dependant);
                } else if let Some(unmet) = self.unmet.get_mut(&dependant) {
                    *unmet -= 1;
                    if *unmet == 0 {
                        self.unmet.remove(&dependant);
                        self.released
                            .extend((dependant < self.frontier).then_some(Reverse(dependant)));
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
