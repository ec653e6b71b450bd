//! Which task runs next. Pure, and a few bytes a task.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::status::{Counts, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Pending,
    /// With a runner.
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
    /// Tasks before this one are pending only if they were blocked or are being retried.
    frontier: u32,
    released: BinaryHeap<Reverse<u32>>,
    taken: u32,
    halted: bool,
}

impl Scheduler {
    /// `succeeded` tells which tasks an earlier round has done.
    pub fn new(total: u32, mut edges: Vec<(u32, u32)>, succeeded: impl Fn(u32) -> bool) -> Self {
        edges.retain(|&(dependency, task)| !succeeded(dependency) && !succeeded(task));
        edges.sort_unstable();
        edges.dedup();
        let mut unmet = HashMap::new();
        edges.iter().for_each(|&(_, task)| *unmet.entry(task).or_default() += 1);
        let stage = |task| if succeeded(task) { Stage::Over } else { Stage::Pending };
        let stages: Vec<Stage> = (0..total).map(stage).collect();
        let queued = stages.iter().filter(|&&stage| stage == Stage::Pending).count() as u32;
        let counts = Counts { queued, succeeded: total - queued, ..Counts::default() };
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
        let mut trial = Self::new(total, edges.to_vec(), |_| false);
        while let Some(task) = trial.take() {
            trial.finish(task, Tally::Running, Tally::Succeeded);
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

    pub fn has_ready(&mut self) -> bool {
        self.peek().is_some()
    }

    fn peek(&mut self) -> Option<u32> {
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

    /// The earliest task whose dependencies have all succeeded. It now counts as running.
    pub fn take(&mut self) -> Option<u32> {
        let task = self.peek()?;
        self.take_this(task);
        self.counts.shift(Tally::Queued, Tally::Running, 1);
        Some(task)
    }

    /// Without taking it, the next in line after `task`, if nothing that happens can come between.
    pub fn follower(&self, task: Option<u32>) -> Option<u32> {
        let from = task.map_or(self.frontier, |task| task + 1);
        let is_certain = self.edges.is_empty() && !self.halted;
        is_certain.then(|| (from..self.stages.len() as u32).find(|&task| self.is_pending(task)))?
    }

    /// It still counts as queued.
    pub fn take_this(&mut self, task: u32) {
        self.stages[task as usize] = Stage::Taken;
        self.taken += 1;
    }

    /// Ends a task, taken or pending, that counted as `was`. Returns those skipped because of it,
    /// each with the dependency that let it down.
    pub fn finish(&mut self, task: u32, was: Tally, tally: Tally) -> Vec<(u32, u32)> {
        if std::mem::replace(&mut self.stages[task as usize], Stage::Over) == Stage::Taken {
            self.taken -= 1;
        }
        self.counts.shift(was, tally, 1);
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Acyclic by construction: an edge leads from a lower rank to a higher one.
    fn graphs() -> impl Strategy<Value = (u32, Vec<(u32, u32)>)> {
        (1..40_u32).prop_flat_map(|total| {
            let ranking = Just((0..total).collect::<Vec<_>>()).prop_shuffle();
            let pairs = prop::collection::vec((0..total as usize, 0..total as usize), 0..80);
            (ranking, pairs).prop_map(move |(ranking, pairs)| {
                let edges = pairs.into_iter().filter(|(a, b)| a != b);
                (total, edges.map(|(a, b)| (ranking[a.min(b)], ranking[a.max(b)])).collect())
            })
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn tasks_run_once_in_order_and_a_failure_skips_its_dependants_alone(
            (total, edges) in graphs(),
            fails in prop::collection::vec(prop::bool::weighted(0.2), 40),
            picks in prop::collection::vec(any::<prop::sample::Index>(), 40),
            concurrency in 1..5_usize,
            halt_after in 0..80_usize,
        ) {
            prop_assert_eq!(Scheduler::find_cycle(total, &edges), None);
            let mut scheduler = Scheduler::new(total, edges.clone(), |_| false);
            let mut model = vec![Tally::Queued; total as usize];
            let mut running = Vec::new();
            let needs = |task| edges.iter().filter(move |edge| edge.1 == task).map(|edge| edge.0 as usize);
            for (step, pick) in picks.iter().enumerate() {
                if step == halt_after {
                    scheduler.halt(Tally::Stopped);
                    model.iter_mut().filter(|tally| **tally == Tally::Queued).for_each(|tally| *tally = Tally::Stopped);
                }
                while running.len() < concurrency {
                    let expected = (0..total).find(|&task| {
                        model[task as usize] == Tally::Queued && needs(task).all(|other| model[other] == Tally::Succeeded)
                    });
                    prop_assert_eq!(scheduler.take(), expected);
                    let Some(task) = expected else { break };
                    model[task as usize] = Tally::Running;
                    running.push(task);
                }
                if running.is_empty() {
                    break;
                }
                let task = running.swap_remove(pick.index(running.len()));
                model[task as usize] = if fails[task as usize] { Tally::Failed } else { Tally::Succeeded };
                for (skipped, cause) in scheduler.finish(task, Tally::Running, model[task as usize]) {
                    prop_assert!(edges.contains(&(cause, skipped)));
                    prop_assert!(matches!(model[cause as usize], Tally::Failed | Tally::Skipped));
                    model[skipped as usize] = Tally::Skipped;
                }
                let mut counted = Counts::default();
                model.iter().for_each(|&tally| *counted.of(tally) += 1);
                prop_assert_eq!(scheduler.counts, counted);
            }
            prop_assert!(model.iter().all(|tally| tally.is_final()));
        }

        #[test]
        fn a_reversed_edge_is_found_as_a_cycle((total, mut edges) in graphs()) {
            prop_assume!(!edges.is_empty());
            edges.push((edges[0].1, edges[0].0));
            let task = Scheduler::find_cycle(total, &edges).unwrap();
            let mut reached = vec![task];
            for _ in 0..total {
                let next: Vec<_> = edges.iter().filter(|edge| reached.contains(&edge.0)).map(|edge| edge.1).collect();
                reached = next;
                if reached.contains(&task) {
                    return Ok(());
                }
            }
            prop_assert!(false, "task {} is on no cycle", task);
        }
    }
}
