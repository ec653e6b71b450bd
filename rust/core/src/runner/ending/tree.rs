//! The processes of one run: reaping them, signalling them, and knowing when none is left.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::first_signal::FirstSignal;
use crate::sys::kill::{self, Refusals, Round};
use crate::sys::memory::Inheritance;
use crate::sys::process_details::{Reaction, StatusFile};
use crate::sys::processes::{self, Process};
use crate::sys::reap::{self, Exit, Reaped};
use crate::sys::signal::{self, Child, Recipient};
use crate::sys::{aside, host};

/// The first signal usually empties the tree within this time. Only after it do we scan the process
/// table, whose cost grows with everything else on the machine.
const FIRST_SWEEP: Duration = Duration::from_millis(10);
const MAX_SWEEP_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    Some,
    None,
    /// Only processes that we may not signal.
    Unreachable,
}

pub struct Tree {
    pub leader: Child,
    /// The leader's, if it has been opened ahead of a stop.
    status_file: Option<StatusFile>,
    /// False where the leader's group is all that we can see.
    whole: bool,
    pub exit: Option<Exit>,
    pub remains: Remains,
    pub cpu: Duration,
    pub max_rss_bytes: u64,
    /// For a warm task: the memory that it began with.
    pub inheritance: Option<Inheritance>,
    /// When [`Tree::sweep`] wants to be called.
    pub sweep_at: Option<Instant>,
    sweep_interval: Duration,
    /// The tree is a run of leftovers, which has no program of its own.
    is_leftovers: bool,
    first_signal: Option<FirstSignal>,
    /// Present once KILL has been sent.
    killing: Option<Refusals>,
    killed: HashSet<(i32, u64)>,
}

impl Tree {
    pub fn new(leader: Child, whole: bool) -> Self {
        Self {
            leader,
            status_file: None,
            whole,
            exit: None,
            remains: Remains::Some,
            cpu: Duration::ZERO,
            max_rss_bytes: 0,
            inheritance: None,
            sweep_at: None,
            sweep_interval: FIRST_SWEEP,
            is_leftovers: false,
            first_signal: None,
            killing: None,
            killed: HashSet::new(),
        }
    }

    /// Does the slow part of a stop's first look now, while nobody waits for us.
    pub fn prepare_for_stop(&mut self) {
        if self.exit.is_none() && self.reaches_deep() {
            self.status_file = Some(StatusFile::open(self.leader.pid()));
        }
    }

    /// Whether a process below our own children can be signalled by itself.
    fn reaches_deep(&self) -> bool {
        static HAS_PIDFDS: LazyLock<bool> = LazyLock::new(host::has_pidfds);
        self.whole && *HAS_PIDFDS
    }

    /// From here on, `exit` is that of the last process to end.
    pub fn become_leftovers(&mut self) {
        self.is_leftovers = true;
        self.max_rss_bytes = 0;
    }

    /// The pid that the leftovers' status shows. It is the oldest process, or the group's leader
    /// where only the group can be seen.
    pub fn main_pid(&self) -> i32 {
        let oldest = self.members().into_iter().min_by_key(|member| member.started);
        oldest.filter(|_| self.whole).map_or(self.leader.pid(), |oldest| oldest.pid)
    }

    pub fn is_proven_empty(&self) -> bool {
        self.whole && self.remains == Remains::None
    }

    /// How many processes have been signalled one by one.
    pub fn signalled(&self) -> u32 {
        let reached = self.first_signal.iter().flat_map(|first| &first.reached);
        (self.killed.len() + reached.filter(|one| !self.killed.contains(one)).count()) as u32
    }

    pub fn members(&self) -> Vec<Process> {
        processes::of_run(std::process::id() as i32, self.leader.pid(), self.whole)
    }

    /// The program's group, until its leader is reaped and its id can be reused.
    fn group(&self) -> Option<Recipient<'static>> {
        (self.exit.is_none() || !self.whole && self.remains == Remains::Some)
            .then_some(Recipient::Group(self.leader))
    }

    /// Takes note of whatever has exited.
    pub fn collect(&mut self) {
        if self.remains != Remains::Some {
            return;
        }
        if !self.whole {
            // The leader stays a zombie until its group is empty, so that the id stays ours.
            self.exit = reap::peek(self.leader.pid());
            if self.exit.is_none() {
                return;
            }
            if !self.members().is_empty() {
                return self.sweep_soon();
            }
            // This catches a process that forked during the scan and was overlooked.
            signal::send(&Recipient::Group(self.leader), libc::SIGKILL);
        }
        loop {
            match reap::reap_one() {
                Reaped::Child { pid, exit, cpu, max_rss_bytes } => {
                    self.cpu += cpu;
                    self.max_rss_bytes = self.max_rss_bytes.max(max_rss_bytes);
                    if pid == self.leader.pid() && self.exit.is_none() || self.is_leftovers {
                        (self.exit, self.status_file) = (Some(exit), None);
                    }
                    // Its children are ours now, and may not have been signalled.
                    if self.first_signal.is_some() || self.killing.is_some() {
                        self.sweep_interval = FIRST_SWEEP;
                        self.sweep_at =
                            self.sweep_at.map(|at| at.min(Instant::now() + FIRST_SWEEP));
                        self.sweep_soon();
                    }
                }
                Reaped::NotYet if self.exit.is_some() && aside::are_all_that_is_left() => {
                    return self.remains = Remains::None;
                }
                Reaped::NotYet => return self.signal_orphans_of_program(),
                Reaped::NoChildren => return self.remains = Remains::None,
            }
        }
    }

    /// When the program has gone, its children are next in order, and need not wait for a sweep.
    fn signal_orphans_of_program(&mut self) {
        if self.exit.is_some()
            && self.killing.is_none()
            && let Some(first) = &mut self.first_signal
            && first.forget_program()
            && !first.has_reached_own_children()
        {
            first.quick_pass();
        }
    }

    fn sweep_soon(&mut self) {
        self.sweep_at.get_or_insert_with(|| Instant::now() + self.sweep_interval);
    }

    /// Begins the ending, or begins it anew with another signal.
    pub fn terminate(&mut self, mut first: FirstSignal) {
        (self.sweep_at, self.sweep_interval) = (None, FIRST_SWEEP);
        let is_ordered = first.hold_until.is_some();
        let one_by_one = is_ordered
            && (self.reaches_deep()
                || self.exit.is_none() && first.is_passed_on_by(self.leader.pid()));
        match self.group() {
            Some(group) if is_ordered && self.reaches_deep() => {
                self.signal_program(&mut first, &group);
            }
            Some(group) if !one_by_one => {
                first.note_group(self.leader.pid());
                signal_and_wake(&group, first.number);
            }
            Some(_) if !self.whole => signal_and_wake(&Recipient::Child(self.leader), first.number),
            _ => {
                self.first_signal = Some(first);
                return self.sweep();
            }
        }
        self.first_signal = Some(first);
        self.sweep_soon();
    }

    /// The program is first in any order, so its signal needs no look at the tree. If it is the
    /// whole tree, the ending then costs no more than a signal to the group.
    fn signal_program(&mut self, first: &mut FirstSignal, group: &Recipient) {
        let pid = self.leader.pid();
        let traits = self.status_file.get_or_insert_with(|| StatusFile::open(pid)).read();
        let reaction = traits.reaction(first.number);
        first.note_program(pid, reaction);
        signal::send(&Recipient::Child(self.leader), first.number);
        signal::send(group, libc::SIGCONT);

        // A program that catches SIGCHLD, as a shell does, is likely to have children. If it is
        // already dying, they need not wait until it has gone.
        let is_dying = reaction == Reaction::Default && first.number == libc::SIGTERM;
        if is_dying && traits.reaction(libc::SIGCHLD) == Reaction::Catches {
            first.quick_pass();
        }
    }

    pub fn kill(&mut self) {
        self.killing = Some(Refusals::default());
        (self.sweep_at, self.sweep_interval) = (None, FIRST_SWEEP);
        let Some(group) = self.group() else { return self.sweep() };
        signal::send(&group, libc::SIGKILL);
        self.sweep_soon();
    }

    /// Signals the processes that have not been reached yet.
    pub fn sweep(&mut self) {
        self.sweep_at = None;
        self.sweep_interval = MAX_SWEEP_INTERVAL.min(self.sweep_interval * 3 / 2);
        if self.killing.is_some() {
            self.kill_each();
        } else {
            self.signal_those_due();
        }
        self.collect();
    }

    fn signal_those_due(&mut self) {
        let group = self.group().filter(|_| !self.reaches_deep());
        let Some(first) = &mut self.first_signal else { return };
        let mut look_again = self.whole && first.pass();

        // Where the leader's children cannot be reached one by one, the group is signalled.
        if let Some(group) = group.filter(|_| !first.has_reached_group()) {
            if first.is_holding() && self.exit.is_none() {
                look_again = true;
            } else {
                first.note_group(self.leader.pid());
                signal_and_wake(&group, first.number);
            }
        }
        if look_again {
            let next = Instant::now() + self.sweep_interval;
            let release = first.hold_until.filter(|_| first.is_holding());
            self.sweep_at = Some(release.map_or(next, |release| release.min(next)));
        }
    }

    fn kill_each(&mut self) {
        let was_refused = if self.whole {
            let note = |process: &Process| _ = self.killed.insert((process.pid, process.started));
            // Seeing nobody while children remain means that `/proc` hides them from us.
            kill::round(|_| false, note) != Round::Killed
        } else {
            if let Some(group) = self.group() {
                signal::send(&group, libc::SIGKILL);
            }
            // A signal to a group does not say which members refused it, so any survivor counts.
            true
        };
        if self.killing.get_or_insert_default().have_lasted(was_refused) {
            self.collect();
            if self.remains == Remains::Some {
                self.remains = Remains::Unreachable;
            }
        }
        self.sweep_soon();
    }

    /// Passes a user's signal to one process of the tree, or to one group of it.
    pub fn relay(&self, signal: i32, pid: Option<i32>, group: Option<i32>) {
        let group = group.unwrap_or(self.leader.pid());
        match (pid, self.group()) {
            (None, Some(own)) if group == self.leader.pid() || !self.whole => {
                _ = signal::send(&own, signal)
            }
            (Some(pid), Some(_)) if pid == self.leader.pid() => {
                _ = signal::send(&Recipient::Child(self.leader), signal)
            }
            _ if self.whole => visit_descendants(|process, parent| {
                // Leftovers have no group in common, so the runner's own children get the signal.
                let is_program =
                    if self.is_leftovers { parent.is_none() } else { process.group == group };
                if pid.map_or(is_program, |pid| process.pid == pid) {
                    signal::send_to_descendant(process, parent, &[signal]);
                }
            }),
            _ => {}
        }
    }
}

/// CONT follows, because a stopped process would not act on the signal.
fn signal_and_wake(recipient: &Recipient, number: i32) {
    signal::send(recipient, number);
    signal::send(recipient, libc::SIGCONT);
}

fn visit_descendants(visit: impl FnMut(&Process, Option<&Process>)) {
    processes::visit_descendants(std::process::id() as i32, |_| false, visit);
}
