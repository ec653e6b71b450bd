//! The family of calls that send a signal, that have a file send one, or that change how a process
//! is scheduled.
//!
//! Each names its target in a register, which the caller cannot change while it waits. So the
//! broker only judges, and the kernel makes the call. From Landlock 6 the kernel judges signals
//! too, and of those calls the broker sees only `kill`, to say in the status what was refused.

use rustix::io::Errno;

use super::serving::{Answer, Caller};
use crate::status::DenialKind;
use crate::sys::processes::{self, Process};
use crate::sys::seccomp::{SCHEDULING_CALLS, SIGNAL_CALLS};
use crate::sys::{aside, process_details, sibling};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    /// A process or one of its threads.
    Thread(i32),
    Group(i32),
    Everyone,
}

/// None if the call can reach only the caller's own group, or if the kernel rejects it.
fn target_of(number: libc::c_long, [first, second, third]: [i32; 3]) -> Option<(Target, i32)> {
    let (pid, signal) = match number {
        libc::SYS_setpriority => return Some((scheduled(first, second)?, 0)),
        libc::SYS_ioprio_set => return Some((scheduled(first.wrapping_sub(1), second)?, 0)),
        _ if SCHEDULING_CALLS.contains(&number) => (first.max(0), 0),
        libc::SYS_kill if first == -1 => return Some((Target::Everyone, second)),
        libc::SYS_kill => (first, second),
        libc::SYS_tkill | libc::SYS_rt_sigqueueinfo => (first.max(0), second),
        // The kernel checks that the thread is one of this process.
        libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => (first.max(0), third),
        _ => (third, libc::SIGIO),
    };
    match pid {
        0 => None,
        1.. => Some((Target::Thread(pid), signal)),
        _ => Some((Target::Group(pid.checked_neg()?), signal)),
    }
}

/// From the first two arguments of `setpriority`.
fn scheduled(which: i32, who: i32) -> Option<Target> {
    match (which, who) {
        (0 | 1, ..=0) => None,
        (0, _) => Some(Target::Thread(who)),
        (1, _) => Some(Target::Group(who)),
        _ => Some(Target::Everyone),
    }
}

/// None for a call of another family.
pub fn answer(caller: &Caller, kernel_judges_signals: bool) -> Option<Answer> {
    let call = caller.call;
    let schedules = SCHEDULING_CALLS.contains(&call.number);
    let kernel_judges = kernel_judges_signals && !schedules;
    let sets_owner = (call.number, call.int(1)) == (libc::SYS_fcntl, libc::F_SETOWN);
    if !SIGNAL_CALLS.contains(&call.number) && !sets_owner && !schedules {
        return None;
    }
    let Some((target, signal)) = target_of(call.number, [0, 1, 2].map(|it| call.int(it))) else {
        return Some(Answer::LetThrough);
    };

    let is_ours = |process| is_in_tree(process, call.thread);
    let refusal = match target {
        Target::Everyone => Some("every process".to_owned()),
        Target::Thread(thread) => {
            match processes::process_of(thread).and_then(processes::look_up) {
                None if !kernel_judges => return Some(Answer::Done(Err(Errno::SRCH))),
                found => found
                    .filter(|&process| !is_ours(process))
                    .map(|it| format!("process {} ({})", it.pid, process_details::name(it.pid))),
            }
        }
        // A group lies within one session, and the tree shares no session with anything else.
        Target::Group(group) => match member_of(group) {
            None if !kernel_judges => return Some(Answer::Done(Err(Errno::SRCH))),
            found => found.filter(|&it| !is_ours(it)).map(|_| format!("process group {group}")),
        },
    };

    // Signal 0 only asks whether the process exists. It also stands for a change of schedule.
    if let Some(what) = refusal.as_ref().filter(|_| signal != 0) {
        caller.denials.note(DenialKind::Signal, what);
    }
    Some(match refusal {
        Some(_) if !kernel_judges => Answer::Done(Err(Errno::PERM)),
        _ => Answer::LetThrough,
    })
}

fn member_of(group: i32) -> Option<Process> {
    let is_member = |process: &Process| process.group == group;
    processes::look_up(group).filter(is_member).or_else(|| processes::all().find(is_member))
}

/// Where the runner adopts no orphans, those that are still in the caller's session count too.
fn is_in_tree(process: Process, caller: i32) -> bool {
    if aside::contains(process.pid) {
        return false;
    }

    let session = sibling::session_of(process.pid);
    if session > 0 && session == sibling::session_of(caller) {
        return true;
    }

    // A "parent" younger than its child is a stranger that has reused the pid.
    let parent_of =
        |child: &Process| processes::look_up(child.parent).filter(|it| it.started <= child.started);
    let runner = std::process::id() as i32;
    let descends = |from| std::iter::successors(from, parent_of).any(|it| it.parent == runner);
    // An ancestor that exits during the walk breaks it, so a failed walk is made once more.
    descends(Some(process)) || descends(processes::look_up(process.pid))
}

#[cfg(test)]
mod tests {
    use super::Target::{Everyone, Group, Thread};
    use super::*;

    #[test]
    fn each_call_names_its_target_as_the_kernel_reads_it() {
        for (number, arguments, expected) in [
            (libc::SYS_kill, [7, 9, 0], Some((Thread(7), 9))),
            (libc::SYS_kill, [-7, 9, 0], Some((Group(7), 9))),
            (libc::SYS_kill, [-1, 9, 0], Some((Everyone, 9))),
            (libc::SYS_kill, [0, 9, 0], None),
            (libc::SYS_kill, [i32::MIN, 9, 0], None),
            (libc::SYS_tkill, [-1, 9, 0], None),
            (libc::SYS_tgkill, [7, 8, 9], Some((Thread(7), 9))),
            (libc::SYS_setpriority, [0, 0, 19], None),
            (libc::SYS_setpriority, [1, 7, 19], Some((Group(7), 0))),
            (libc::SYS_setpriority, [2, 0, 19], Some((Everyone, 0))),
            (libc::SYS_ioprio_set, [1, 7, 0], Some((Thread(7), 0))),
            (libc::SYS_ioprio_set, [3, 0, 0], Some((Everyone, 0))),
            (libc::SYS_sched_setaffinity, [7, 8, 9], Some((Thread(7), 0))),
            (libc::SYS_fcntl, [3, libc::F_SETOWN, -1], Some((Group(1), libc::SIGIO))),
        ] {
            assert_eq!(target_of(number, arguments), expected);
        }
    }
}
