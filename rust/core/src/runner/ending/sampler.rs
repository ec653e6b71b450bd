//! Limits on memory, CPU and processes: looks at the whole tree from time to time, and at its end.

use std::time::{Duration, Instant};

use super::lifecycle::Cause;
use super::tree::Tree;
use crate::spec::RunSpec;
use crate::sys::memory::{self, Holder, Inheritance};
use crate::sys::processes::{self, Process};

const INTERVAL: Duration = Duration::from_millis(25);
/// On a crowded machine, sample less often and not for more than a tenth of the time.
const REST_PER_WORK: u32 = 10;
const MIB: f64 = (1 << 20) as f64;

/// A limit that has been passed, with the reason in words.
pub type Breach = (Cause, String);

pub struct Sampler {
    max_memory_mb: Option<f64>,
    max_cpu_s: Option<f64>,
    max_processes: Option<u32>,
    pub due: Instant,
    /// The tree at the last sample, zombies included, by pid.
    seen: Vec<Process>,
    /// The CPU time of processes that have gone, as it was at their last sample.
    departed_cpu_s: f64,
    /// The most CPU time that the tree is known to have used.
    pub cpu_s: f64,
}

impl Sampler {
    pub fn for_spec(spec: &RunSpec) -> Option<Self> {
        let RunSpec { max_memory_mb, max_cpu_s, max_processes, .. } = *spec;
        let has_limit = max_memory_mb.or(max_cpu_s).is_some() || max_processes.is_some();
        has_limit.then(|| Self {
            max_memory_mb,
            max_cpu_s,
            max_processes,
            due: Instant::now() + INTERVAL,
            seen: Vec::new(),
            departed_cpu_s: 0.0,
            cpu_s: 0.0,
        })
    }

    pub fn sample(&mut self, tree: &Tree) -> Option<Breach> {
        let began = Instant::now();
        let mut members = Vec::new();
        let runner = std::process::id() as i32;
        processes::visit_descendants(runner, |_| false, |process, _| members.push(*process));
        self.count_cpu(tree, members);

        let breach = self.process_breach().or_else(|| self.cpu_breach(self.cpu_s));
        let breach = breach.or_else(|| self.memory_breach(tree));
        self.due = Instant::now() + INTERVAL.max(began.elapsed() * REST_PER_WORK);
        breach
    }

    /// Checks the kernel's totals for the reaped processes, for a breach that the samples missed.
    pub fn last_look(&self, tree: &Tree) -> Option<Breach> {
        let peak = self.peak_breach(tree, tree.max_rss_bytes);
        // The kernel reports at least our own peak for a program, so only a higher one is its own.
        let own_peak = peak.filter(|_| tree.max_rss_bytes > memory::own_peak_bytes());
        self.cpu_breach(tree.cpu.as_secs_f64()).or(own_peak)
    }

    fn count_cpu(&mut self, tree: &Tree, mut members: Vec<Process>) {
        let identity = |process: &Process| (process.pid, process.started);
        let own = |process: &Process| process.cpu_s - process.reaped_cpu_s;
        members.sort_by_key(identity);
        for earlier in &self.seen {
            let is_listed = members.binary_search_by_key(&identity(earlier), identity).is_ok();
            if !is_listed && !earlier.still_exists() {
                self.departed_cpu_s += own(earlier);
            }
        }

        // If a parent ignores SIGCHLD, the kernel drops its children's time, so samples count too.
        let by_members: f64 = members.iter().map(|member| member.reaped_cpu_s).sum();
        let ended = self.departed_cpu_s.max(tree.cpu.as_secs_f64() + by_members);
        self.cpu_s = self.cpu_s.max(ended + members.iter().map(own).sum::<f64>());
        self.seen = members;
    }

    /// Zombies count, since each holds a pid.
    fn process_breach(&self) -> Option<Breach> {
        let count = self.seen.len();
        let limit = self.max_processes.filter(|&limit| count > limit as usize)?;
        let used = format!("the tree had {count} processes");
        Some((Cause::Processes, format!("max_processes: {used}, over the limit of {limit}")))
    }

    fn cpu_breach(&self, cpu_s: f64) -> Option<Breach> {
        let limit = self.max_cpu_s.filter(|&limit| cpu_s > limit)?;
        let used = format!("the tree used {cpu_s:.2} s of CPU");
        Some((Cause::Cpu, format!("max_cpu_s: {used}, over the limit of {limit} s")))
    }

    fn memory_breach(&self, tree: &Tree) -> Option<Breach> {
        self.max_memory_mb?;
        let holders: Vec<_> = self.seen.iter().filter(|one| one.alive).map(Holder::of).collect();
        let sizes = || holders.iter().map(|holder| holder.rss_bytes);
        let in_memfds = memory::memfd_bytes(&holders);
        // Resident sizes are cheap, but count a shared page once for each process that maps it.
        self.over_memory("the tree", sizes().sum::<u64>() + in_memfds)?;

        let shares = holders.iter().map(Holder::proportional_bytes);
        let (all, shared) = shares.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        // The pages of a memfd may be among those that are mapped.
        let used = all + in_memfds.saturating_sub(shared);
        let used = used.saturating_sub(tree.inheritance.map_or(0, Inheritance::share_of_forks));
        self.over_memory("the tree", used).or_else(|| self.peak_breach(tree, sizes().max()?))
    }

    fn peak_breach(&self, tree: &Tree, bytes: u64) -> Option<Breach> {
        let inherited = tree.inheritance.map_or(0, |inheritance| inheritance.bytes);
        self.over_memory("a process", bytes.saturating_sub(inherited))
    }

    fn over_memory(&self, user: &str, bytes: u64) -> Option<Breach> {
        let mib = bytes as f64 / MIB;
        let limit = self.max_memory_mb.filter(|&limit| mib > limit)?;
        let used = format!("{user} used {mib:.0} MiB of memory");
        Some((Cause::Memory, format!("max_memory_mb: {used}, over the limit of {limit} MiB")))
    }
}
