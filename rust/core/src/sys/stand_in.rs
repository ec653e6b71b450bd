//! The signals and the terminal of a process that stands in for another, as the shell does for bash.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use libc::{SIG_DFL, SIG_IGN, sighandler_t};
use rustix::process::{Resource, Rlimit, getpid, setrlimit};

use super::{check, fifo};

static CAUGHT: AtomicI32 = AtomicI32::new(-1);

extern "C" fn on_signal(signal: i32) {
    // SAFETY: the descriptor is never closed.
    let pipe = unsafe { BorrowedFd::borrow_raw(CAUGHT.load(Ordering::Relaxed)) };
    let _ = rustix::io::write(pipe, &[signal as u8]);
}

/// Returns the disposition that the signal had.
fn dispose(signal: i32, handler: sighandler_t) -> sighandler_t {
    // SAFETY: all zeroes is a valid `sigaction`, and our one handler is async-signal-safe.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        (new.sa_sigaction, new.sa_flags) = (handler, libc::SA_RESTART);
        libc::sigaction(signal, &raw const new, &raw mut old);
        old.sa_sigaction
    }
}

/// Turns readable when one of the signals has come.
pub struct Caught(OwnedFd);

impl Caught {
    pub fn catch(signals: impl Iterator<Item = i32>) -> io::Result<Self> {
        let (reader, writer) = fifo::pipe()?;
        fifo::set_nonblocking(&reader)?;
        fifo::set_nonblocking(&writer)?;
        CAUGHT.store(writer.into_raw_fd(), Ordering::Relaxed);
        for signal in signals {
            dispose(signal, on_signal as extern "C" fn(i32) as sighandler_t);
        }
        Ok(Self(reader))
    }

    /// The signals that have come since the last call, in order.
    pub fn take(&self) -> Vec<i32> {
        let mut bytes = [0; 64];
        let len = rustix::io::read(&self.0, &mut bytes).unwrap_or(0);
        bytes[..len].iter().map(|&signal| signal.into()).collect()
    }
}

impl AsFd for Caught {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Has the signal's default effect on this process. After a stop, it returns on being continued.
pub fn suffer(signal: i32) {
    let usual = dispose(signal, SIG_DFL);
    // SAFETY: all zeroes is a valid `sigset_t`, and the other arguments are plain values.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&raw mut set, signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
    dispose(signal, usual);
}

/// Ends this process by a signal. It leaves no core file, which would replace the program's own.
pub fn die_by(signal: i32) {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    #[cfg(target_os = "linux")]
    // A core handler that is a program does not heed the limit.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    suffer(signal);
}

/// If this process leads a session whose terminal is its standard input, frees that terminal for
/// another session to take. Returns whether it has.
pub fn give_up_terminal() -> bool {
    if rustix::termios::tcgetsid(io::stdin()) != Ok(getpid()) {
        return false;
    }
    // The kernel tells the terminal's foreground group, which is our own, of the hang-up.
    let usual = dispose(libc::SIGHUP, SIG_IGN);
    // SAFETY: the request takes no argument.
    let result = check(unsafe { libc::ioctl(0, libc::TIOCNOTTY as _) });
    dispose(libc::SIGHUP, usual);
    result.is_ok()
}

pub fn take_back_terminal() {
    // Without it, the program can still read and write the terminal.
    let _ = rustix::process::ioctl_tiocsctty(io::stdin());
}

/// Replaces this process, and changes nothing that a program inherits. It returns only an error.
pub fn execute(program: &[u8], words: &[Vec<u8>]) -> io::Error {
    let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
    let (program, words) = (text(program), Vec::from_iter(words.iter().map(|word| text(word))));
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the array ends in null, and points to terminated strings.
    unsafe { libc::execv(program.as_ptr(), argv.as_ptr()) };
    io::Error::last_os_error()
}
