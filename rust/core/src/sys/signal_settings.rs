//! The signals that a process ignores or blocks. A program inherits both sets across `exec`.
//!
//! On Linux this asks the kernel directly, because the C library hides the signals that it keeps
//! for threads. Those are inherited too: glibc's `posix_spawn` leaves them ignored in its child.

/// In each set, bit 0 is signal 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct SignalSettings {
    ignored: u64,
    blocked: u64,
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

impl SignalSettings {
    pub fn of_this_process() -> Self {
        let ignored = kernel::SIGNALS.filter(|&signal| kernel::is_ignored(signal)).map(bit).sum();
        Self { ignored, blocked: kernel::change_mask(libc::SIG_BLOCK, 0) }
    }

    pub fn ignores(self, signal: i32) -> bool {
        self.ignored & bit(signal) != 0
    }

    /// Lets the blocked signals through to this process, until [`Self::apply`].
    pub fn unblock(self, signals: impl Iterator<Item = i32>) {
        let blocked = self.blocked & signals.map(bit).sum::<u64>();
        if blocked != 0 {
            kernel::change_mask(libc::SIG_UNBLOCK, blocked);
        }
    }

    /// Adds these settings to this process's own. It does not allocate, so a new child may call it.
    pub fn apply(self) {
        kernel::SIGNALS.filter(|&signal| self.ignores(signal)).for_each(kernel::ignore);
        if self.blocked != 0 {
            kernel::change_mask(libc::SIG_BLOCK, self.blocked);
        }
    }
}

#[cfg(target_os = "linux")]
pub(super) mod kernel {
    pub const SIGNALS: std::ops::RangeInclusive<i32> = 1..=64;
    const SET_BYTES: usize = 8;
    /// The kernel's `sigaction`, which begins with the handler.
    type Action = [usize; 4];

    pub fn action_of(signal: i32) -> Action {
        let mut action = Action::default();
        // SAFETY: the kernel writes one `Action`.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, 0_usize, &raw mut action, SET_BYTES)
        };
        action
    }

    /// # Safety
    /// The handler must be a disposition, or else come from [`action_of`] with the rest.
    pub unsafe fn set_action(signal: i32, action: Action) {
        // SAFETY: the kernel reads one `Action`.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, 0_usize, SET_BYTES)
        };
    }

    pub fn is_ignored(signal: i32) -> bool {
        action_of(signal)[0] == libc::SIG_IGN
    }

    pub fn ignore(signal: i32) {
        // SAFETY: no handler is installed.
        unsafe { set_action(signal, [libc::SIG_IGN, 0, 0, 0]) };
    }

    /// Returns the mask as it was.
    pub fn change_mask(how: i32, set: u64) -> u64 {
        let mut old = 0_u64;
        // SAFETY: the kernel reads one set and writes another.
        unsafe {
            libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const set, &raw mut old, SET_BYTES)
        };
        old
    }
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    pub const SIGNALS: std::ops::RangeInclusive<i32> = 1..=31;

    pub fn is_ignored(signal: i32) -> bool {
        // SAFETY: all zeroes is a valid `sigaction`, and the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            action.sa_sigaction == libc::SIG_IGN
        }
    }

    pub fn ignore(signal: i32) {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }

    /// Returns the mask as it was.
    pub fn change_mask(how: i32, set: u64) -> u64 {
        let (set, mut old) = (set as libc::sigset_t, 0);
        // SAFETY: the call reads one set and writes another.
        unsafe { libc::sigprocmask(how, &raw const set, &raw mut old) };
        old.into()
    }
}
