//! How much memory processes hold, and our own peak, which a program's starts from.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::aside;
use super::processes::{self, Process};

/// A process, by an entry in `/proc` that shows its memory.
pub struct Holder {
    process: Process,
    /// Its own pid, or once its main thread has exited, the id of another thread.
    thread: i32,
    pub rss_bytes: u64,
}

impl Holder {
    pub fn of(process: &Process) -> Self {
        let whole = Self { process: *process, thread: process.pid, rss_bytes: process.rss_bytes };
        if process.rss_bytes > 0 {
            return whole;
        }
        let threads = fs::read_dir(format!("/proc/{}/task", process.pid)).into_iter().flatten();
        let mut ids = threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let by_thread = ids.find_map(|thread| {
            let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
            Some(Self { thread, rss_bytes: bytes_in(&status, "VmRSS:")?, ..whole })
        });
        by_thread.unwrap_or(whole)
    }

    /// Its memory with shared pages divided among their sharers, and how much of that belongs to
    /// memory files and the like. Far slower to read than `rss_bytes`.
    pub fn proportional_bytes(&self) -> (u64, u64) {
        match fs::read_to_string(format!("/proc/{}/smaps_rollup", self.thread)) {
            Ok(text) => {
                let [all, shared] = ["Pss:", "Pss_Shmem:"].map(|name| bytes_in(&text, name));
                (all.unwrap_or(0), shared.unwrap_or(0))
            }
            Err(_) if self.process.still_exists() => (self.rss_bytes, 0),
            Err(_) => (0, 0),
        }
    }
}

/// The memory of a template, which each of its forks has from its start.
#[derive(Clone, Copy)]
pub struct Inheritance {
    template: i32,
    pub bytes: u64,
}

impl Inheritance {
    pub fn of(template: i32) -> Self {
        let status = fs::read_to_string(format!("/proc/{template}/status")).unwrap_or_default();
        Self { template, bytes: bytes_in(&status, "RssAnon:").unwrap_or(0) }
    }

    /// How much of it the kernel counts among the forks' proportional sizes at present.
    pub fn share_of_forks(self) -> u64 {
        let sizes = aside::contains(self.template)
            .then(|| fs::read_to_string(format!("/proc/{}/smaps_rollup", self.template)));
        let own = sizes.and_then(|text| bytes_in(&text.ok()?, "Pss_Anon:"));
        self.bytes.saturating_sub(own.unwrap_or(0))
    }
}

/// What the memfds that they have open hold, mapped or not. Each counts once.
pub fn memfd_bytes(holders: &[Holder]) -> u64 {
    let links = holders.iter().flat_map(|holder| processes::open_files(holder.thread));
    let memfds = links.filter(|(_, target)| target.to_string_lossy().starts_with("/memfd:"));
    let found = memfds.filter_map(|(link, _)| link.metadata().ok());
    let sizes: HashMap<_, _> = found.map(|memfd| (memfd.ino(), memfd.blocks() * 512)).collect();
    sizes.values().sum()
}

fn bytes_in(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

pub fn own_peak_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    bytes_in(&status, "VmHWM:").unwrap_or(0)
}

static HAS_GROWN: AtomicBool = AtomicBool::new(false);

/// To be called by whatever has briefly made this process large.
pub fn note_growth() {
    HAS_GROWN.store(true, Ordering::Relaxed);
}

/// The kernel starts a program's peak from its spawner's, so ours is brought down before a spawn.
pub fn forget_growth() {
    if !HAS_GROWN.swap(false, Ordering::Relaxed) {
        return;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only gives free pages back.
    unsafe {
        libc::malloc_trim(0);
    }
    // Where this is missing, a program's reported peak is merely too high.
    let _ = fs::write("/proc/self/clear_refs", "5");
}
