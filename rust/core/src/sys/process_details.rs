//! What an ending needs to know about one process. What a system cannot tell is "no".

use std::fs;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

#[cfg(not(target_os = "linux"))]
pub use super::libproc::{is_busy, name};
use super::processes::Process;

pub const SHELLS: [&str; 10] =
    ["sh", "ash", "bash", "busybox", "dash", "ksh", "ksh93", "mksh", "yash", "zsh"];

/// The name that `ps` shows.
#[cfg(target_os = "linux")]
pub fn name(pid: i32) -> String {
    let mut buffer = [0; 64];
    let path = format!("/proc/{pid}/comm");
    let name = super::processes::read_small(&path, &mut buffer).unwrap_or_default();
    String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
}

/// By its executable, since a script's shell goes by the name of the script.
pub fn is_shell(pid: i32) -> bool {
    let executable = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    SHELLS.contains(&name.trim_end_matches(" (deleted)"))
}

/// What a process would do on getting a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Default,
    Ignores,
    Catches,
    /// It waits for the signal, or has put it off for a moment.
    Blocks,
    Unknown,
}

/// A process's `status` in `/proc`. Opening it takes longer than reading it.
pub struct StatusFile {
    #[cfg_attr(target_os = "linux", allow(dead_code))]
    pid: i32,
    file: Option<fs::File>,
}

impl StatusFile {
    pub fn open(pid: i32) -> Self {
        Self { pid, file: fs::File::open(format!("/proc/{pid}/status")).ok() }
    }

    pub fn read(&self) -> Traits {
        // On the stack, each of its pages would be touched.
        let mut buffer = Box::new_uninit_slice(8192);
        let read = self.file.as_ref().and_then(|it| rustix::io::pread(it, &mut *buffer, 0).ok());
        let status = read.map_or(&[][..], |(filled, _)| filled);

        let mut traits = Traits::default();
        for line in status.split(|&byte| byte == b'\n') {
            let mask = |digits| u64::from_str_radix(str::from_utf8(digits).ok()?.trim(), 16).ok();
            if let Some(name) = line.strip_prefix(b"Name:") {
                traits.name = String::from_utf8_lossy(name.trim_ascii()).into_owned();
            } else if let Some(digits) = line.strip_prefix(b"SigBlk:") {
                traits.blocked = mask(digits);
            } else if let Some(digits) = line.strip_prefix(b"SigIgn:") {
                traits.ignored = mask(digits);
            } else if let Some(digits) = line.strip_prefix(b"SigCgt:") {
                traits.caught = mask(digits);
            }
        }
        #[cfg(not(target_os = "linux"))]
        traits.name.push_str(&name(self.pid));
        traits
    }
}

/// A process's name, and what it does with signals.
#[derive(Default)]
pub struct Traits {
    pub name: String,
    blocked: Option<u64>,
    ignored: Option<u64>,
    caught: Option<u64>,
}

impl Traits {
    pub fn of(pid: i32) -> Self {
        StatusFile::open(pid).read()
    }

    pub fn reaction(&self, signal: i32) -> Reaction {
        let holds = |mask: Option<u64>| Some(mask? >> (signal - 1) & 1 == 1);
        match (holds(self.caught), holds(self.ignored), holds(self.blocked)) {
            (Some(true), ..) => Reaction::Catches,
            (_, Some(true), _) => Reaction::Ignores,
            (.., Some(true)) => Reaction::Blocks,
            (Some(false), ..) => Reaction::Default,
            (None, ..) => Reaction::Unknown,
        }
    }
}

/// Whether a thread of it wants a CPU or waits for a disk at this instant.
#[cfg(target_os = "linux")]
pub fn is_busy(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read(thread.path().join("stat")).ok()).any(|stat| {
        let state = memchr::memrchr(b')', &stat).and_then(|at| stat.get(at + 2));
        matches!(state, Some(b'R' | b'D'))
    })
}

/// The pids of its children. The list is empty on a kernel that does not keep one.
pub fn children(pid: i32) -> Vec<i32> {
    let mut text = String::new();
    let mut add = |thread: &Path| {
        // `take` spares the two calls with which a file asks for its size.
        let list = fs::File::open(thread.join("children")).map(|file| file.take(u64::MAX));
        let _ = list.and_then(|mut list| list.read_to_string(&mut text));
        text.push(' ');
    };

    // The directory has two links, and one more for each thread.
    let threads = PathBuf::from(format!("/proc/{pid}/task"));
    if threads.metadata().is_ok_and(|directory| directory.nlink() == 3) {
        add(&threads.join(pid.to_string()));
    } else {
        fs::read_dir(threads).into_iter().flatten().flatten().for_each(|it| add(&it.path()));
    }
    text.split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// A pipe or a FIFO, by its device and inode.
pub type PipeId = (u64, u64);

pub fn pipe_id(metadata: &fs::Metadata) -> Option<PipeId> {
    metadata.file_type().is_fifo().then(|| (metadata.dev(), metadata.ino()))
}

pub fn input_pipe(pid: i32) -> Option<PipeId> {
    pipe_id(&fs::metadata(format!("/proc/{pid}/fd/0")).ok()?)
}

pub fn written_pipes(pid: i32) -> impl Iterator<Item = PipeId> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    links
        // The link's own mode shows how the descriptor was opened.
        .filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0))
        .filter_map(|link| pipe_id(&fs::metadata(link.path()).ok()?))
}

/// An instant that the starts of processes can be compared with.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// In the unit of [`Process::started`], which on Linux is as coarse as 10 ms.
    started: u64,
    last_pid: Option<i32>,
}

impl Moment {
    #[cfg(target_os = "linux")]
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let ticks = rustix::param::clock_ticks_per_second();

        // Only runners ask. Keeping the file open saves two system calls on each stop.
        static LOADAVG: std::sync::OnceLock<Option<fs::File>> = std::sync::OnceLock::new();
        let loadavg = LOADAVG.get_or_init(|| fs::File::open("/proc/loadavg").ok());
        let mut buffer = [0; 128];
        let len = loadavg.as_ref().and_then(|file| rustix::io::pread(file, &mut buffer, 0).ok());
        Self {
            started: now.tv_sec as u64 * ticks + now.tv_nsec as u64 * ticks / 1_000_000_000,
            last_pid: len.and_then(|len| super::processes::last_pid_in(&buffer[..len])),
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn now() -> Self {
        Self { started: crate::status::now_us(), last_pid: None }
    }

    pub fn precedes(&self, process: &Process) -> bool {
        // Within one tick the order of pids decides. A last pid of 0 is a kernel that does not say.
        let has_later_pid = self.last_pid.is_some_and(|last| last > 0 && process.pid > last);
        process.started > self.started || process.started == self.started && has_later_pid
    }
}
