//! The children of a runner that belong to no run's tree. They are the templates of warm starts.
//!
//! Scans of the tree pass over them, and `reap_one` does not report their ends.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{fs, io};

use super::signal::{self, Child, Recipient};

/// How many children can be set aside at once.
pub const MAX_CHILDREN: usize = 4;

/// Each is 0, or the pid of a child that has not been reaped.
static PIDS: [AtomicI32; MAX_CHILDREN] = [const { AtomicI32::new(0) }; MAX_CHILDREN];

/// Returns false if there is no room.
pub fn add(pid: i32) -> bool {
    PIDS.iter().any(|place| place.compare_exchange(0, pid, Relaxed, Relaxed).is_ok())
}

/// Returns whether it was set aside.
pub fn remove(pid: i32) -> bool {
    PIDS.iter().any(|place| place.compare_exchange(pid, 0, Relaxed, Relaxed).is_ok())
}

pub fn pids() -> impl Iterator<Item = i32> {
    PIDS.iter().map(|place| place.load(Relaxed)).filter(|&pid| pid != 0)
}

pub fn contains(pid: i32) -> bool {
    pids().any(|other| other == pid)
}

/// For a subreaper that still has children: whether its tree is empty nevertheless.
///
/// If that cannot be found out, those that are set aside are killed. Their ends wake the caller,
/// and `ECHILD` then gives the proof.
pub fn are_all_that_is_left() -> bool {
    let kill_all = |_| {
        for child in pids().filter_map(Child::new) {
            signal::send(&Recipient::Child(child), libc::SIGKILL);
        }
        false
    };
    pids().next().is_some() && are_the_only_children().unwrap_or_else(kill_all)
}

/// Whether we have no other child, alive or dead.
///
/// The kernel's list of children is unreliable only while entries leave it. Ours leave only when
/// we reap them, so a child that exists when this is called is certain to be read.
pub fn are_the_only_children() -> io::Result<bool> {
    let threads = fs::read_dir("/proc/self/task")?.collect::<io::Result<Vec<_>>>()?;
    // The main thread is read last, because it gets the children of any other thread that ends.
    for thread in threads.iter().rev() {
        let listed = fs::read_to_string(thread.path().join("children"))?;
        if !listed.split_ascii_whitespace().all(|pid| pid.parse().is_ok_and(contains)) {
            return Ok(false);
        }
    }
    Ok(true)
}
