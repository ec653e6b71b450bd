//! After the program has exited: whether what it left is still working, and what to say of it.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use super::tree::Tree;
use crate::spec::{Leftovers, RunSpec};
use crate::store::record::clip;
use crate::sys::process_details::{self as details, PipeId};
use crate::sys::processes::Process;

const INTERVAL: Duration = Duration::from_millis(25);
/// CPU time comes in ticks of 10 ms. A tree that goes this long without one uses less than a fifth
/// of a CPU, as a timer or a poll loop does.
const IDLE_AFTER: Duration = Duration::from_millis(50);
const MAX_NAMES: usize = 4;

pub struct Linger {
    /// When [`Linger::is_over`] wants to be called.
    pub due: Instant,
    until: Instant,
    worked_at: Instant,
    /// The run's own input, which every descendant inherits whether or not it reads it.
    own_input: Option<PipeId>,
    tree_cpu_s: Option<f64>,
    members: Vec<Process>,
    working: Vec<Process>,
}

/// The processes that were ended for having outlived the program.
pub struct Ending {
    pub count: u32,
    names: String,
    /// Empty if all were idle.
    working: String,
    was_cut_short: bool,
}

impl Linger {
    pub fn new(own_input: Option<PipeId>) -> Self {
        let now = Instant::now();
        Self {
            due: now,
            until: now,
            worked_at: now,
            own_input,
            tree_cpu_s: None,
            members: Vec::new(),
            working: Vec::new(),
        }
    }

    pub fn begin(&mut self, longest: Duration) {
        let now = Instant::now();
        (self.due, self.until, self.worked_at) = (now, now + longest, now);
    }

    pub fn is_over(&mut self, tree: &Tree) -> bool {
        let began = Instant::now();
        self.look(tree);

        let now = Instant::now();
        // On a crowded machine, looking must not take the CPU from the work that we wait for.
        self.due = self.until.min(began + INTERVAL.max((now - began) * 2));
        if began >= self.worked_at + IDLE_AFTER {
            self.working.clear();
            return true;
        }
        now >= self.until
    }

    fn look(&mut self, tree: &Tree) {
        let began = Instant::now();
        let members = tree.members();
        let tree_cpu_s = tree.cpu.as_secs_f64() + members.iter().map(|one| one.cpu_s).sum::<f64>();
        let has_used_cpu = |member: &Process| {
            self.members.iter().any(|then| then.pid == member.pid && then.cpu_s < member.cpu_s)
        };
        let is_at_work = |member: &&Process| has_used_cpu(member) || details::is_busy(member.pid);
        let mut working: Vec<Process> = members.iter().filter(is_at_work).copied().collect();
        if working.is_empty() {
            working = self.with_finished_input(&members);
        }

        if !working.is_empty() || self.tree_cpu_s.is_some_and(|then| then < tree_cpu_s) {
            self.worked_at = began;
        }
        if !working.is_empty() {
            self.working = working;
        }
        self.tree_cpu_s = Some(tree_cpu_s);
        self.members = members;
    }

    /// The members that read a pipe whose writers have gone. They are about to end by themselves.
    fn with_finished_input(&self, members: &[Process]) -> Vec<Process> {
        let mut readers: Vec<(Process, PipeId)> = members
            .iter()
            .filter_map(|member| Some((*member, details::input_pipe(member.pid)?)))
            .filter(|(_, pipe)| Some(*pipe) != self.own_input)
            .collect();
        if !readers.is_empty() {
            let written: HashSet<PipeId> =
                members.iter().flat_map(|member| details::written_pipes(member.pid)).collect();
            readers.retain(|(_, pipe)| !written.contains(pipe));
        }
        readers.into_iter().map(|(reader, _)| reader).collect()
    }

    /// Describes the leftovers. Call it just before they are signalled.
    pub fn ending(&mut self, tree: &Tree, was_cut_short: bool) -> Ending {
        if was_cut_short {
            self.look(tree);
        }
        self.working.retain(Process::still_exists);
        Ending {
            count: self.members.len() as u32,
            names: names(&self.members),
            working: names(&self.working),
            was_cut_short,
        }
    }
}

fn names(processes: &[Process]) -> String {
    let mut distinct: BTreeSet<String> =
        processes.iter().map(|process| details::name(process.pid)).collect();
    distinct.remove("");
    let mut shown: Vec<&str> = distinct.iter().take(MAX_NAMES).map(String::as_str).collect();
    if distinct.len() > MAX_NAMES {
        shown.push("...");
    }
    clip(&shown.join(", "))
}

impl Ending {
    pub fn has_interrupted_work(&self) -> bool {
        !self.working.is_empty()
    }

    pub fn warning(&self, count: u32, spec: &RunSpec) -> String {
        let (noun, pronoun) = if count == 1 { ("process", "it") } else { ("processes", "them") };
        let mut warning = format!("Ended {count} leftover {noun}");
        if !self.names.is_empty() {
            warning += &format!(" ({})", self.names);
        }
        warning += " after the program exited";
        if !self.working.is_empty() {
            warning += &format!(", with {} still working", self.working);
        }

        warning += &if self.was_cut_short {
            "; a stop or a time-out cut linger_s short.".to_owned()
        } else if spec.leftovers != Some(Leftovers::Kill) && spec.restarts() {
            "; not kept, since restart needs an empty tree.".to_owned()
        } else if self.working.is_empty() {
            format!("; leftovers=\"keep\" would have kept {pronoun} running.")
        } else {
            format!("; a longer linger_s, or leftovers=\"keep\", would have spared {pronoun}.")
        };
        warning
    }
}
