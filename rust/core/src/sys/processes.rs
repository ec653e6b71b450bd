//! The process table.

use std::collections::HashMap;
use std::io::Read;

#[cfg(not(target_os = "linux"))]
pub use super::libproc::{command_line, look_up};
#[cfg(not(target_os = "linux"))]
use super::libproc::{pids, pids_in_group};

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    /// With the pid, this names a process for good.
    pub started: u64,
    /// False for a zombie, unless other threads of it still run.
    pub alive: bool,
    /// Its own time and that of the children it has reaped.
    pub cpu_s: f64,
    /// The children's part of that.
    pub reaped_cpu_s: f64,
    pub rss_bytes: u64,
}

impl Process {
    pub fn still_exists(&self) -> bool {
        look_up(self.pid).is_some_and(|now| now.started == self.started)
    }
}

pub fn read_small<'a>(path: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let len = std::fs::File::open(path).ok()?.read(buffer).ok()?;
    Some(&buffer[..len])
}

#[cfg(target_os = "linux")]
pub fn look_up(pid: i32) -> Option<Process> {
    let mut buffer = [0; 1024];
    let stat = read_small(&format!("/proc/{pid}/stat"), &mut buffer)?;
    // The name before it may hold anything, parentheses included.
    let after_name = str::from_utf8(&stat[memchr::memrchr(b')', stat)? + 1..]).ok()?;
    let fields: Vec<&str> = after_name.split_ascii_whitespace().take(36).collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<i64>().ok();
    // A thread has an entry too, though no listing shows it. It has no exit signal.
    if field(38)? == -1 {
        return None;
    }
    let (own, reaped) = (field(14)? + field(15)?, field(16)? + field(17)?);
    let seconds = |ticks: i64| ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some(Process {
        pid,
        parent: field(4)? as i32,
        group: field(5)? as i32,
        started: field(22)? as u64,
        alive: !matches!(fields[0], "Z" | "X") || field(20)? > 1,
        cpu_s: seconds(own + reaped),
        reaped_cpu_s: seconds(reaped),
        rss_bytes: field(24)? as u64 * rustix::param::page_size() as u64,
    })
}

/// The process that a thread belongs to.
#[cfg(target_os = "linux")]
pub fn process_of(thread: i32) -> Option<i32> {
    let mut buffer = [0; 512];
    // The name on the first line has its newlines escaped.
    let status = read_small(&format!("/proc/{thread}/status"), &mut buffer)?;
    let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Tgid:"))?;
    str::from_utf8(line).ok()?.trim().parse().ok()
}

#[cfg(target_os = "linux")]
fn pids() -> impl Iterator<Item = i32> {
    let mut seen = last_pid();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let listed = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // A listing is out of date by the time it has been gone through, so follow it with the pids
    // that have been given out since, until we have caught up.
    let newest = std::iter::from_fn(move || {
        let (from, to) = (seen?, last_pid()?);
        seen = Some(to);
        (from < to).then_some(from + 1..=to)
    });
    listed.chain(newest.take(16).flatten())
}

#[cfg(target_os = "linux")]
fn last_pid() -> Option<i32> {
    last_pid_in(read_small("/proc/loadavg", &mut [0; 128])?)
}

#[cfg(target_os = "linux")]
pub(super) fn last_pid_in(loadavg: &[u8]) -> Option<i32> {
    str::from_utf8(loadavg).ok()?.split_ascii_whitespace().last()?.parse().ok()
}

/// The half of all pids that the kernel gives out next. They wrap round, so it may have two parts.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn next_pids() -> Vec<std::ops::Range<i32>> {
    /// Where the kernel begins again.
    const LOWEST: i32 = 300;
    static LIMIT: std::sync::OnceLock<Option<i32>> = std::sync::OnceLock::new();
    let read_limit =
        || std::fs::read_to_string("/proc/sys/kernel/pid_max").ok()?.trim().parse().ok();
    let Some((last, limit)) = last_pid().zip(*LIMIT.get_or_init(read_limit)) else {
        return Vec::new();
    };

    let end = last + limit / 2;
    [(last + 1).max(2)..end.min(limit), LOWEST..end - limit]
        .into_iter()
        .filter(|it| !it.is_empty())
        .collect()
}

/// Linux cannot list one group, so the caller sorts out the rest.
#[cfg(target_os = "linux")]
fn pids_in_group(_: i32) -> impl Iterator<Item = i32> {
    pids()
}

pub fn all() -> impl Iterator<Item = Process> {
    pids().filter_map(look_up)
}

/// Visits the descendants of `root`, leaving out the subtrees of the children that are `spared`
/// or set aside.
/// `visit` gets each with its parent, or with None for a child of `root`.
///
/// A process is visited as soon as it is recognised and not after the scan, which is what lets a
/// caller catch a chain that keeps forking and exiting.
///
/// Returns false if even `root` could not be seen, so that finding nobody proves nothing.
pub fn visit_descendants(
    root: i32,
    spared: impl Fn(i32) -> bool,
    mut visit: impl FnMut(&Process, Option<&Process>),
) -> bool {
    let mut saw_root = false;
    let mut members: HashMap<i32, Process> = HashMap::new();
    // Once pids have wrapped, a child can be listed before its parent.
    let mut awaiting_parent: HashMap<i32, Vec<Process>> = HashMap::new();
    for process in
        pids().filter(|&pid| !spared(pid) && !super::aside::contains(pid)).filter_map(look_up)
    {
        saw_root |= process.pid == root;
        if members.contains_key(&process.pid) {
            continue;
        }
        if process.parent != root && !members.contains_key(&process.parent) {
            awaiting_parent.entry(process.parent).or_default().push(process);
            continue;
        }
        let mut recognised = vec![process];
        while let Some(member) = recognised.pop() {
            let parent = members.get(&member.parent);
            // A "parent" younger than its child is a stranger that has reused the pid.
            let is_genuine = parent.is_none_or(|parent| parent.started <= member.started);
            if is_genuine && !members.contains_key(&member.pid) {
                visit(&member, parent);
                recognised.extend(awaiting_parent.remove(&member.pid).unwrap_or_default());
                members.insert(member.pid, member);
            }
        }
    }
    saw_root
}

/// The live processes of the run that `runner` supervises, whose program is `leader`.
pub fn of_run(runner: i32, leader: i32, whole_tree: bool) -> Vec<Process> {
    let mut found = Vec::new();
    if whole_tree {
        visit_descendants(runner, |_| false, |process, _| found.push(*process));
    } else {
        let candidates = pids_in_group(leader).filter_map(look_up);
        found.extend(candidates.filter(|process| process.group == leader));
        found.sort_by_key(|process| process.pid);
        found.dedup_by_key(|process| process.pid);
    }
    found.retain(|process| process.alive);
    found
}

#[cfg(target_os = "linux")]
pub fn command_line(pid: i32) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

/// How many processes of this name have exited and wait for pid 1 to reap them.
pub fn count_zombies_of_init(name: &str) -> usize {
    let is_named = |pid: i32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name)
    };
    let orphans = pids().filter_map(look_up).filter(|process| process.parent == 1);
    orphans.filter(|process| !process.alive && is_named(process.pid)).count()
}

/// The processes that have `text` somewhere in an argument.
pub fn with_argument(text: &str) -> impl Iterator<Item = i32> {
    pids().filter(move |&pid| command_line(pid).iter().any(|word| word.contains(text)))
}

/// The links in a process's descriptor table, each with what it points to.
pub fn open_files(pid: i32) -> impl Iterator<Item = (std::path::PathBuf, std::path::PathBuf)> {
    let links = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    links.filter_map(|link| Some((link.path(), std::fs::read_link(link.path()).ok()?)))
}
