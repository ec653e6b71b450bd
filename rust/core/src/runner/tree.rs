//! The processes of one run: reaping them, signalling them, and knowing when none is left.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::sys::processes::{self, Process};
use crate::sys::reap::{self, Exit, Reaped};
use crate::sys::signal::{self, Child, Delivery, Recipient};

/// Signalling the group usually empties the tree within this time. Only if it has not do we scan
/// the process table, whose cost grows with everything else on the machine.
const FIRST_SWEEP: Duration = Duration::from_millis(10);
const SLOWEST_SWEEP: Duration = Duration::from_millis(200);
/// How long KILL may find only processes that it cannot reach before we report them and go.
const PATIENCE: Duration = Duration::from_millis(500);
const TERM_AND_CONT: [i32; 2] = [libc::SIGTERM, libc::SIGCONT];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    Some,
    None,
    /// Only processes that we may not signal.
    Unreachable,
}

pub struct Tree {
    pub leader: Child,
    /// Present until the leader is reaped, where the kernel has them.
    pub pidfd: Option<OwnedFd>,
    /// False where the leader's group is all that we can see.
    whole: bool,
    pub exit: Option<Exit>,
    pub remains: Remains,
    pub cpu: Duration,
    pub max_rss_bytes: u64,
    /// When [`Tree::sweep`] wants to be called.
    pub sweep_at: Option<Instant>,
    sweep_interval: Duration,
    /// The signal that the tree is being ended with.
    ending: Option<i32>,
    group_terminated: bool,
    swept: bool,
    signalled: HashSet<(i32, u64)>,
    ending_leftovers: bool,
    refused_since: Option<Instant>,
}

impl Tree {
    pub fn new(leader: Child, pidfd: Option<OwnedFd>, whole: bool) -> Self {
        Self {
            leader,
            pidfd,
            whole,
            exit: None,
            remains: Remains::Some,
            cpu: Duration::ZERO,
            max_rss_bytes: 0,
            sweep_at: None,
            sweep_interval: FIRST_SWEEP,
            ending: None,
            group_terminated: false,
            swept: false,
            signalled: HashSet::new(),
            ending_leftovers: false,
            refused_since: None,
        }
    }

    pub fn is_proven_empty(&self) -> bool {
        self.whole && self.remains == Remains::None
    }

    pub fn leftovers_killed(&self) -> u32 {
        if self.ending_leftovers { self.signalled.len() as u32 } else { 0 }
    }

    pub fn members(&self) -> Vec<Process> {
        processes::of_run(std::process::id() as i32, self.leader.pid(), self.whole)
    }

    /// The group's id is ours only while its leader is unreaped.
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
            // For anything that forked its way past the scan.
            signal::send(&Recipient::Group(self.leader), libc::SIGKILL);
        }
        loop {
            match reap::reap_one() {
                Reaped::Child { pid, exit, cpu, max_rss_bytes } => {
                    self.cpu += cpu;
                    self.max_rss_bytes = self.max_rss_bytes.max(max_rss_bytes);
                    if pid == self.leader.pid() && self.exit.is_none() {
                        (self.exit, self.pidfd) = (Some(exit), None);
                    }
                    // Its children are ours now, and may not have been signalled.
                    if self.ending.is_some() {
                        self.sweep_interval = FIRST_SWEEP;
                        self.sweep_at =
                            self.sweep_at.map(|at| at.min(Instant::now() + FIRST_SWEEP));
                        self.sweep_soon();
                    }
                }
                Reaped::NotYet => return,
                Reaped::NoChildren => return self.remains = Remains::None,
            }
        }
    }

    fn sweep_soon(&mut self) {
        self.sweep_at.get_or_insert_with(|| Instant::now() + self.sweep_interval);
    }

    /// Begins or hardens the ending, with SIGTERM or SIGKILL.
    pub fn end(&mut self, with: i32) {
        if self.ending.replace(with).is_none() {
            self.ending_leftovers = self.exit.is_some();
        }
        (self.sweep_at, self.sweep_interval) = (None, FIRST_SWEEP);
        let Some(group) = self.group() else { return self.sweep() };
        if self.ending_leftovers {
            let members = self.members();
            self.signalled.extend(members.iter().map(|member| (member.pid, member.started)));
        }
        signal::send(&group, with);
        if with == libc::SIGTERM {
            signal::send(&group, libc::SIGCONT);
            self.group_terminated = true;
        }
        self.sweep_soon();
    }

    /// Reaches what the group's signal did not.
    pub fn sweep(&mut self) {
        self.sweep_at = None;
        self.sweep_interval = SLOWEST_SWEEP.min(self.sweep_interval * 3 / 2);
        match (self.ending, self.whole) {
            (Some(libc::SIGKILL), _) => self.kill_each(),
            (Some(_), true) => self.terminate_each(),
            _ => {}
        }
        self.collect();
    }

    fn terminate_each(&mut self) {
        if std::mem::replace(&mut self.swept, true) {
            // Only orphans now: a new process that still has a parent may be its clean-up.
            return visit_descendants(|process, parent| {
                if parent.is_none() {
                    self.terminate_once(process, None);
                }
            });
        }
        // Listed in full before any is signalled, so that what a handler starts is left alone.
        let mut found = Vec::new();
        visit_descendants(|process, parent| found.push((*process, parent.copied())));
        found.iter().for_each(|(process, parent)| self.terminate_once(process, parent.as_ref()));
    }

    fn terminate_once(&mut self, process: &Process, parent: Option<&Process>) {
        let identity = (process.pid, process.started);
        let had_it = self.group_terminated && process.group == self.leader.pid()
            || self.signalled.contains(&identity);
        if process.alive
            && !had_it
            && signal::send_to_descendant(process, parent, &TERM_AND_CONT) == Delivery::Sent
        {
            self.signalled.insert(identity);
        }
    }

    fn kill_each(&mut self) {
        let (mut seen, mut refused) = (false, false);
        if self.whole {
            visit_descendants(|process, parent| {
                seen = true;
                match signal::kill_descendant(process, parent) {
                    Delivery::Sent => _ = self.signalled.insert((process.pid, process.started)),
                    Delivery::Refused => refused = true,
                    Delivery::Gone => {}
                }
            });
        } else {
            self.group().map(|group| signal::send(&group, libc::SIGKILL));
            // The group's answer says nothing of its members, so a survivor counts as a refusal.
            refused = true;
        }
        // Seeing nobody while children remain means that `/proc` hides them from us.
        if !refused && seen {
            self.refused_since = None;
        } else if self.refused_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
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
                if pid.map_or(process.group == group, |pid| process.pid == pid) {
                    signal::send_to_descendant(process, parent, &[signal]);
                }
            }),
            _ => {}
        }
    }
}

fn visit_descendants(visit: impl FnMut(&Process, Option<&Process>)) {
    processes::visit_descendants(std::process::id() as i32, |_| false, visit);
}
