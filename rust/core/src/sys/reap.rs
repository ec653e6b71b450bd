//! Collecting exit statuses. Only keepers and runners call this, never the host.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

pub enum Reaped {
    Child {
        pid: i32,
        exit: Exit,
        cpu: Duration,
        max_rss_bytes: u64,
    },
    /// There are children, and all of them are alive.
    NotYet,
    /// `ECHILD`: for a subreaper, the proof that it has no descendants.
    NoChildren,
}

#[cfg(target_os = "linux")]
const ANY_KIND_OF_CHILD: i32 = libc::__WALL;
#[cfg(not(target_os = "linux"))]
const ANY_KIND_OF_CHILD: i32 = 0;

/// `ru_maxrss` is in KiB on Linux and in bytes on macOS.
const RSS_UNIT: u64 = if cfg!(target_os = "linux") { 1024 } else { 1 };

pub fn reap_one() -> Reaped {
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`, and both pointers outlive the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &raw mut status, libc::WNOHANG | ANY_KIND_OF_CHILD, &raw mut usage), usage)
    };
    let time =
        |value: libc::timeval| Duration::new(value.tv_sec as u64, value.tv_usec as u32 * 1000);
    let exit = match pid {
        -1 => return Reaped::NoChildren,
        0 => return Reaped::NotYet,
        _ if libc::WIFEXITED(status) => Exit::Code(libc::WEXITSTATUS(status)),
        _ if libc::WIFSIGNALED(status) => Exit::Signal(libc::WTERMSIG(status)),
        // A child that asked us to trace it has stopped.
        _ => return reap_one(),
    };
    if super::aside::remove(pid) {
        return reap_one();
    }
    Reaped::Child {
        pid,
        exit,
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        max_rss_bytes: usage.ru_maxrss as u64 * RSS_UNIT,
    }
}

/// Whether it is our child, alive or not yet reaped.
pub fn is_child(pid: i32) -> bool {
    // SAFETY: all zeroes is a valid `siginfo_t`, and it outlives the call.
    pid > 1
        && unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
            libc::waitid(libc::P_PID, pid as libc::id_t, &raw mut info, options) == 0
        }
}

/// A child that a signal has stopped since this was last asked.
pub fn next_stopped() -> Option<i32> {
    // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` fills in the field read here.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WSTOPPED | libc::WNOHANG);
        info.si_pid()
    };
    (pid > 0).then_some(pid)
}

/// How a child ended, if it has. It stays a zombie, which keeps its group's id from reuse.
pub fn peek(pid: i32) -> Option<Exit> {
    // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` fills in the fields read here.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        libc::waitid(libc::P_PID, pid as libc::id_t, &raw mut info, options);
        match info.si_code {
            // macOS keeps all 32 bits of what was passed to `exit`. `wait` and shells give 8.
            libc::CLD_EXITED => Some(Exit::Code(info.si_status() & 0xff)),
            libc::CLD_KILLED | libc::CLD_DUMPED => Some(Exit::Signal(info.si_status())),
            _ => None,
        }
    }
}
