//! Sending signals, all through [`send`], and receiving our own.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering};
use std::time::Instant;

use super::poll::Poll;
use super::processes::{Process, look_up};
use super::{check, fifo};

/// The pid of a child that we have not reaped, which therefore cannot have been reused.
/// Never 0, 1 or negative: to `kill`, those mean our own group, init or everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Child(i32);

impl Child {
    pub fn new(pid: i32) -> Option<Self> {
        (pid >= 2).then_some(Self(pid))
    }

    pub fn pid(self) -> i32 {
        self.0
    }
}

pub enum Recipient<'a> {
    Child(Child),
    /// The group that this child leads.
    Group(Child),
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Pidfd(BorrowedFd<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Sent,
    Gone,
    /// It belongs to another user.
    Refused,
}

pub fn send(recipient: &Recipient, signal: i32) -> Delivery {
    // SAFETY: no call takes a pointer other than null.
    let result = unsafe {
        match recipient {
            Recipient::Child(child) => libc::kill(child.0, signal),
            Recipient::Group(leader) => libc::killpg(leader.0, signal),
            #[cfg(target_os = "linux")]
            Recipient::Pidfd(pidfd) => {
                let pidfd = std::os::fd::AsRawFd::as_raw_fd(pidfd);
                libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal, 0, 0) as i32
            }
            #[cfg(not(target_os = "linux"))]
            Recipient::Pidfd(_) => return Delivery::Refused,
        }
    };
    match check(result) {
        Ok(_) => Delivery::Sent,
        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Delivery::Gone,
        Err(_) => Delivery::Refused,
    }
}

/// Signals a descendant that a scan found under `parent`, which is None for our own child.
pub fn send_to_descendant(
    process: &Process,
    parent: Option<&Process>,
    signals: &[i32],
) -> Delivery {
    let pidfd;
    let recipient = match (parent, Child::new(process.pid)) {
        (_, None) => return Delivery::Refused,
        (None, Some(child)) => Recipient::Child(child),
        (Some(parent), _) => {
            let Ok(opened) = open_pidfd(process.pid) else { return Delivery::Gone };
            pidfd = opened;
            // The pidfd pins one process. Only now can we know that it is the one we saw.
            let still_ours = look_up(process.pid).is_some_and(|now| {
                now.started == process.started
                    && (now.parent == std::process::id() as i32
                        || now.parent == parent.pid && parent.still_exists())
            });
            if !still_ours {
                return Delivery::Gone;
            }
            Recipient::Pidfd(pidfd.as_fd())
        }
    };
    let first = send(&recipient, signals[0]);
    signals[1..].iter().for_each(|&signal| _ = send(&recipient, signal));
    first
}

/// KILL for a descendant. For our own child it covers the child's group too, which no `fork` in
/// that group can outrun.
pub fn kill_descendant(process: &Process, parent: Option<&Process>) -> Delivery {
    if let (None, Some(child)) = (parent, Child::new(process.pid)) {
        send(&Recipient::Group(child), libc::SIGKILL);
    }
    if !process.alive {
        return Delivery::Gone;
    }
    send_to_descendant(process, parent, &[libc::SIGKILL])
}

pub fn open_pidfd(_pid: i32) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    if let Some(pid) = rustix::process::Pid::from_raw(_pid) {
        return Ok(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?);
    }
    Err(io::ErrorKind::Unsupported.into())
}

macro_rules! names {
    ($($name:ident)*) => { &[$((libc::$name, stringify!($name))),*] };
}

/// The signals whose default action is to dump core.
const CRASHES: &[(i32, &str)] =
    names!(SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGSEGV SIGXCPU SIGXFSZ SIGSYS);
const OTHERS: &[(i32, &str)] = names!(
    SIGHUP SIGINT SIGKILL SIGUSR1 SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGCHLD SIGCONT SIGSTOP SIGTSTP
    SIGTTIN SIGTTOU SIGURG SIGVTALRM SIGPROF SIGWINCH SIGIO
);

pub fn name(signal: i32) -> String {
    let known = CRASHES.iter().chain(OTHERS).find(|(number, _)| *number == signal);
    known.map_or_else(|| format!("SIG{signal}"), |(_, name)| (*name).to_owned())
}

pub fn number(name: &str) -> Option<i32> {
    CRASHES.iter().chain(OTHERS).find(|(_, known)| *known == name).map(|(number, _)| *number)
}

pub fn names() -> Vec<&'static str> {
    CRASHES.iter().chain(OTHERS).map(|(_, name)| *name).collect()
}

/// Starts a thread that takes none of the process's signals.
pub fn spawn_deaf_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(128 << 10);
    // SAFETY: all zeroes is a valid `sigset_t`, and each pointer outlives its call.
    unsafe {
        let (mut all, mut usual) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        // The thread inherits the mask.
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut usual);
        let spawned = thread.spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const usual, null_mut());
        spawned
    }
}

pub fn is_crash(signal: i32) -> bool {
    CRASHES.iter().any(|(number, _)| *number == signal)
}

static WAKE: AtomicI32 = AtomicI32::new(-1);
static TOLD_TO_QUIT: AtomicBool = AtomicBool::new(false);
/// The inbox's entry in the array that [`Inbox::wait`] is polling, until a signal takes it.
static POLLED_ENTRY: AtomicPtr<libc::pollfd> = AtomicPtr::new(null_mut());

extern "C" fn on_signal(signal: i32) {
    match signal {
        libc::SIGTERM | libc::SIGINT | libc::SIGHUP => TOLD_TO_QUIT.store(true, Ordering::Relaxed),
        libc::SIGCHLD => {}
        // Programs send these to their parent, taking it for a shell or a server's master.
        _ => return,
    }

    let entry = POLLED_ENTRY.swap(null_mut(), Ordering::SeqCst);
    if !entry.is_null() {
        // This signal interrupts the `poll`. If that has yet to begin, it returns at once, because
        // no descriptor has this number.
        // SAFETY: only the thread that polls takes signals, so its array is still there.
        return unsafe { (&raw mut (*entry).fd).write_volatile(i32::MAX) };
    }

    // SAFETY: the descriptor is never closed. On Linux, rustix leaves `errno` alone.
    let pipe = unsafe { BorrowedFd::borrow_raw(WAKE.load(Ordering::Relaxed)) };
    // SAFETY: the address is that of this thread's `errno`, which the interrupted code may need.
    #[cfg(not(target_os = "linux"))]
    let errno = unsafe { *libc::__error() };

    // A full pipe will wake the loop just as well.
    let _ = rustix::io::write(pipe, &[0]);

    #[cfg(not(target_os = "linux"))]
    // SAFETY: as above.
    unsafe {
        *libc::__error() = errno;
    }
}

/// Turns readable when a child exits or stops, or the process is told to quit.
pub struct Inbox {
    pipe: OwnedFd,
    /// The last wait was ended by a signal that did not go through the pipe.
    was_bypassed: Cell<bool>,
}

impl Inbox {
    /// Also forgets every signal that the host had blocked or ignored. We ignore none ourselves,
    /// because `exec` resets a handler but passes an ignored signal on to the program.
    pub fn install() -> io::Result<Self> {
        let (reader, writer) = fifo::pipe()?;
        fifo::set_nonblocking(&reader)?;
        fifo::set_nonblocking(&writer)?;
        WAKE.store(writer.into_raw_fd(), Ordering::Relaxed);
        // SAFETY: all zeroes is a valid `sigaction`, and the handler is async-signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_signal as extern "C" fn(i32) as usize;
            action.sa_flags = libc::SA_RESTART;
            // A handler that returned from one of these would only meet the fault again.
            use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
            const FAULTS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
            for signal in 1..=64 {
                if FAULTS.contains(&signal) {
                    libc::signal(signal, libc::SIG_DFL);
                } else if libc::sigaction(signal, &raw const action, null_mut()) != 0 {
                    #[cfg(target_os = "linux")]
                    catch_like(signal, libc::SIGHUP);
                }
            }
            let nothing = &raw const action.sa_mask;
            check(libc::sigprocmask(libc::SIG_SETMASK, nothing, null_mut()))?;
        }
        Ok(Self { pipe: reader, was_bypassed: Cell::new(false) })
    }

    /// As [`Poll::wait`], for a `poll` that has this inbox. The signal that ends the wait skips the
    /// pipe, which saves each task a write, a read and a second `poll`.
    pub fn wait<Label: Copy>(
        &self,
        mut poll: Poll<Label>,
        until: Option<Instant>,
    ) -> impl Iterator<Item = Label> + use<Label> {
        let entry = poll.entry_of(self).expect("the caller watches the inbox");
        POLLED_ENTRY.store(entry, Ordering::SeqCst);
        poll.sleep(until);
        let was_signalled = POLLED_ENTRY.swap(null_mut(), Ordering::SeqCst).is_null();

        // SAFETY: the entry is in the array of `poll`, and no handler has its address any more.
        let events = unsafe { &mut (*entry).revents };
        self.was_bypassed.set(was_signalled && *events & libc::POLLIN == 0);
        if was_signalled {
            *events = libc::POLLIN;
        }
        poll.into_ready().map(|(label, _)| label)
    }

    pub fn clear(&self) {
        // Any byte that is in the pipe all the same wakes the next wait.
        if self.was_bypassed.take() {
            return;
        }
        let mut bytes = [0; 256];
        while rustix::io::read(&self.pipe, &mut bytes) == Ok(bytes.len()) {}
    }

    pub fn told_to_quit(&self) -> bool {
        TOLD_TO_QUIT.load(Ordering::Relaxed)
    }
}

/// For the signals that the C library keeps for threads, of which we have none. musl counts among
/// them the one that other programs know as `SIGRTMIN`.
#[cfg(target_os = "linux")]
fn catch_like(signal: i32, caught: i32) {
    use super::signal_settings::kernel;
    // SAFETY: the kernel gets back what it gave.
    unsafe { kernel::set_action(signal, kernel::action_of(caught)) };
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::Child;

    #[test]
    fn pids_that_kill_treats_as_wildcards_are_refused() {
        assert!([-5, -1, 0, 1].into_iter().all(|pid| Child::new(pid).is_none()));
        assert_eq!(Child::new(2).map(Child::pid), Some(2));
    }
}
