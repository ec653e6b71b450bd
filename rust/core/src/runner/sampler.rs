//! `max_memory_mb` and `max_cpu_s`, by looking at the whole tree from time to time.

use std::time::{Duration, Instant};

use super::lifecycle::Cause;
use super::tree::Tree;
use crate::spec::RunSpec;
use crate::sys::processes;

const INTERVAL: Duration = Duration::from_millis(25);
/// On a crowded machine, sample less often and not for more than a tenth of the time.
const REST_PER_WORK: u32 = 10;
const MIB: f64 = (1 << 20) as f64;

pub struct Sampler {
    max_memory_mb: Option<f64>,
    max_cpu_s: Option<f64>,
    pub due: Instant,
}

impl Sampler {
    pub fn for_spec(spec: &RunSpec) -> Option<Self> {
        let RunSpec { max_memory_mb, max_cpu_s, .. } = *spec;
        max_memory_mb.or(max_cpu_s).map(|_| Self {
            max_memory_mb,
            max_cpu_s,
            due: Instant::now() + INTERVAL,
        })
    }

    /// The limit that the tree is over, with the reason in words.
    pub fn sample(&mut self, tree: &Tree) -> Option<(Cause, String)> {
        let began = Instant::now();
        let breach = self.find_breach(tree);
        self.due = Instant::now() + INTERVAL.max(began.elapsed() * REST_PER_WORK);
        breach
    }

    fn find_breach(&self, tree: &Tree) -> Option<(Cause, String)> {
        let members = tree.members();
        let cpu_s = tree.cpu.as_secs_f64() + members.iter().map(|member| member.cpu_s).sum::<f64>();
        if let Some(limit) = self.max_cpu_s.filter(|&limit| cpu_s > limit) {
            return Some((
                Cause::Cpu,
                format!(
                    "max_cpu_s: the tree used {cpu_s:.2} s of CPU, over the limit of {limit} s"
                ),
            ));
        }
        let limit = self.max_memory_mb?;
        let mib = |bytes: fn(&processes::Process) -> u64| {
            members.iter().map(bytes).sum::<u64>() as f64 / MIB
        };
        // Resident sizes are cheap, but count a shared page once for each process that maps it.
        if mib(|member| member.rss_bytes) <= limit {
            return None;
        }
        let used = mib(processes::proportional_bytes);
        (used > limit).then(|| (Cause::Memory, format!("max_memory_mb: the tree used {used:.0} MiB of memory, over the limit of {limit} MiB")))
    }
}
