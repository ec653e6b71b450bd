//! Who gets the first signal of an ending, and when. Each process gets it at most once.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use crate::sys::daemon;
use crate::sys::process_details::{self as details, Moment, Reaction, Traits};
use crate::sys::processes::{self, Process};
use crate::sys::signal::{self, Delivery};

/// A larger tree, or one that grows as fast as it is walked, is left to the full pass.
const MAX_QUICK_PASS: usize = 4096;

/// A process with its parent, or with None if it is the runner's own child.
type Member = (Process, Option<Process>);

/// Why the children of a process are, or are not, signalled in this pass.
#[derive(Clone, Copy, PartialEq)]
enum Children {
    /// Their parent gets the signal in this pass, so none of them can be its clean-up.
    All,
    /// Those that began after the signal are someone's clean-up, and are left until KILL.
    OlderOnly,
    /// Their parent handles the signal, and gets time to end them itself.
    Held,
    /// They are the work of a runward inside this run, which stops them itself.
    Supervised,
}

pub struct FirstSignal {
    pub number: i32,
    /// When the first process that can outlive the signal got it. Until then no process can be a
    /// clean-up, so one that was forked just as its parent died is signalled like any other.
    clean_up_from: Option<Moment>,
    /// Until then, a process that handles the signal is left to end its own children.
    pub hold_until: Option<Instant>,
    /// The process group that was signalled as a whole, if one was.
    group: Option<i32>,
    /// The program, if it has had the signal before any pass, with its reaction at that time.
    program: Option<(i32, Reaction)>,
    on_terminal: bool,
    pub reached: HashSet<(i32, u64)>,
}

impl FirstSignal {
    pub fn new(number: i32, hold_until: Option<Instant>, on_terminal: bool) -> Self {
        let reached = HashSet::new();
        Self {
            number,
            clean_up_from: None,
            hold_until,
            group: None,
            program: None,
            on_terminal,
            reached,
        }
    }

    pub fn is_holding(&self) -> bool {
        self.hold_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn is_passed_on_by(&self, pid: i32) -> bool {
        may_forward(pid, Traits::of(pid).reaction(self.number))
    }

    pub fn has_reached_group(&self) -> bool {
        self.group.is_some()
    }

    /// Call it just before the program's group is signalled as a whole.
    pub fn note_group(&mut self, leader: i32) {
        self.group = Some(leader);
        self.expect_clean_up();
    }

    /// Call it just before the program alone is signalled.
    pub fn note_program(&mut self, pid: i32, reaction: Reaction) {
        self.program = Some((pid, reaction));
        if may_outlive(pid, reaction) {
            self.expect_clean_up();
        }
    }

    /// Call it once the program has been reaped. Returns whether it had been signalled alone.
    pub fn forget_program(&mut self) -> bool {
        self.program.take().is_some()
    }

    /// Whether each of our own children has had the signal in a pass.
    pub fn has_reached_own_children(&self) -> bool {
        let is_reached = |child: &i32| self.reached.iter().any(|(pid, _)| pid == child);
        !self.reached.is_empty()
            && details::children(std::process::id() as i32).iter().all(is_reached)
    }

    fn expect_clean_up(&mut self) {
        self.clean_up_from.get_or_insert_with(Moment::now);
    }

    /// Signals each process whose turn has come. Returns whether another pass is needed even if
    /// none of our children ends before then.
    pub fn pass(&mut self) -> bool {
        // The whole tree is read first, because a signal would change it.
        let mut found = Vec::new();
        processes::visit_descendants(
            std::process::id() as i32,
            |_| false,
            |process, parent| found.push((*process, parent.copied())),
        );
        self.signal_those_due(&found)
    }

    /// A pass whose cost does not grow with the other processes of the machine. It can overlook a
    /// process, so a full pass must follow.
    pub fn quick_pass(&mut self) {
        let children_of = |parent: i32| {
            let listed = details::children(parent).into_iter().filter_map(processes::look_up);
            listed.filter(move |child| child.parent == parent)
        };
        let own = children_of(std::process::id() as i32)
            .filter(|it| !crate::sys::aside::contains(it.pid));
        let mut found: Vec<Member> = own.map(|child| (child, None)).collect();

        let mut next = 0;
        while let Some(&(parent, _)) = found.get(next).filter(|_| next < MAX_QUICK_PASS) {
            let children = children_of(parent.pid);
            // If the pid has been reused, those are the children of a stranger.
            let children: Vec<Member> = children.map(|child| (child, Some(parent))).collect();
            if children.is_empty() || parent.still_exists() {
                found.extend(children);
            }
            next += 1;
        }
        self.signal_those_due(&found);
    }

    /// In `found`, a parent comes before its children.
    fn signal_those_due(&mut self, found: &[Member]) -> bool {
        let has_children = |pid| found.iter().any(|(other, _)| other.parent == pid);

        let mut rules: HashMap<i32, Children> = HashMap::new();
        let mut due = Vec::new();
        let mut look_again = false;
        let mut may_clean_up = false;
        for (process, parent) in found.iter().filter(|(process, _)| process.alive) {
            let rule = rules.get(&process.parent).copied().unwrap_or(Children::OlderOnly);
            let is_clean_up = rule == Children::OlderOnly
                && self.clean_up_from.is_some_and(|from| from.precedes(process));
            if is_clean_up || matches!(rule, Children::Held | Children::Supervised) {
                look_again |= rule == Children::Held;
                rules.insert(process.pid, rule);
                continue;
            }

            let traits = Traits::of(process.pid);
            let is_supervisor = traits.name == daemon::PROCESS_NAME;
            let is_new = !self.has_reached(process);
            if is_new {
                due.push((
                    process,
                    parent,
                    if is_supervisor { libc::SIGTERM } else { self.number },
                ));
            } else if self.on_terminal && is_interactive_shell(process.pid, &traits) {
                // It ignores TERM, so it needs HUP. It would forward HUP, so its jobs end first.
                if has_children(process.pid) {
                    look_again = true;
                } else {
                    due.push((process, parent, libc::SIGHUP));
                }
            }

            let reaction = match self.program {
                // A handler that acts once has been removed by now.
                Some((pid, reaction)) if pid == process.pid => reaction,
                _ => traits.reaction(self.number),
            };
            may_clean_up |= is_new && may_outlive(process.pid, reaction);
            let rule = if is_supervisor {
                Children::Supervised
            } else if self.is_holding() && may_forward(process.pid, reaction) {
                Children::Held
            } else if is_new {
                Children::All
            } else {
                Children::OlderOnly
            };
            rules.insert(process.pid, rule);
        }

        if may_clean_up {
            self.expect_clean_up();
        }
        for (process, parent, number) in due {
            let signals = [number, libc::SIGCONT];
            if signal::send_to_descendant(process, parent.as_ref(), &signals) == Delivery::Sent {
                let is_first = self.reached.insert((process.pid, process.started));
                look_again |= is_first && self.on_terminal;
            }
        }
        look_again
    }

    fn has_reached(&self, process: &Process) -> bool {
        self.reached.contains(&(process.pid, process.started))
            || self.program.is_some_and(|(pid, _)| pid == process.pid)
            || self.group == Some(process.group)
    }
}

/// A shell does not forward a signal. It runs its trap only after its child has ended.
fn may_forward(pid: i32, reaction: Reaction) -> bool {
    matches!(reaction, Reaction::Catches | Reaction::Blocks) && !details::is_shell(pid)
}

fn may_outlive(pid: i32, reaction: Reaction) -> bool {
    match reaction {
        Reaction::Default => false,
        // A shell blocks signals only while it forks.
        Reaction::Blocks => !details::is_shell(pid),
        Reaction::Ignores | Reaction::Catches | Reaction::Unknown => true,
    }
}

/// A shell ignores the terminal's stop signals only if it does job control.
fn is_interactive_shell(pid: i32, traits: &Traits) -> bool {
    details::is_shell(pid)
        && [libc::SIGTSTP, libc::SIGTTOU]
            .into_iter()
            .any(|number| traits.reaction(number) == Reaction::Ignores)
}
