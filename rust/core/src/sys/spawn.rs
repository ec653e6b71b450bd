//! Starting a program in a new session.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use super::check;
use super::limits::SoftLimits;
use super::restrictions::{self, Restrictions};
use super::seccomp::Filter;
use super::signal::Child;
use super::signal_settings::SignalSettings;

pub struct Launch<'a> {
    /// From `directory`.
    pub program: &'a CStr,
    pub argv: &'a [CString],
    pub environment: &'a [&'a CStr],
    pub directory: &'a CStr,
    /// All must be above 2.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Further descriptors, each with the number above 2 that the program gets it by.
    pub passed: &'a [(RawFd, OwnedFd)],
    pub controlling_terminal: bool,
    pub restrictions: Option<&'a Restrictions>,
    pub max_file_bytes: Option<u64>,
    pub max_stack_bytes: Option<u64>,
    pub limits: &'a SoftLimits,
    pub signals: SignalSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum SpawnStep {
    Prepare,
    EnterDirectory,
    Execute,
    SizeStack,
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub step: SpawnStep,
    pub errno: i32,
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self { step: SpawnStep::Prepare, errno: cause.raw_os_error().unwrap_or(libc::EINVAL) }
    }
}

/// All that the child needs, laid out beforehand: it shares our heap, so it must not allocate.
struct Prepared<'a> {
    launch: &'a Launch<'a>,
    argv: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    passed: Vec<(RawFd, OwnedFd)>,
    parent: libc::pid_t,
    /// Set by the child.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    listener: Cell<Option<OwnedFd>>,
}

impl Launch<'_> {
    /// A copy that placing the passed descriptors does not overwrite.
    fn out_of_the_way(&self, descriptor: impl AsFd) -> io::Result<OwnedFd> {
        let above = self.passed.iter().map(|(number, _)| number + 1).max().unwrap_or(3);
        Ok(rustix::io::fcntl_dupfd_cloexec(descriptor, above)?)
    }
}

impl<'a> Prepared<'a> {
    fn new(launch: &'a Launch<'a>) -> io::Result<Self> {
        let null = [std::ptr::null()];
        let move_away = |(number, it): &(RawFd, OwnedFd)| Ok((*number, launch.out_of_the_way(it)?));
        Ok(Self {
            passed: launch.passed.iter().map(move_away).collect::<io::Result<_>>()?,
            launch,
            argv: launch.argv.iter().map(|word| word.as_ptr()).chain(null).collect(),
            environment: launch.environment.iter().map(|it| it.as_ptr()).chain(null).collect(),
            parent: std::process::id() as libc::pid_t,
            listener: Cell::new(None),
        })
    }

    fn brokered_filter(&self) -> Option<&Filter> {
        self.launch.restrictions?.filter.as_ref().filter(|filter| filter.is_brokered())
    }
}

/// Returns once the program is executing or has failed to. No other thread of the calling process
/// may be at work.
pub fn spawn(launch: &Launch, whole_tree: bool) -> Result<Child, Failure> {
    let prepared = Prepared::new(launch)?;
    if prepared.brokered_filter().is_some() {
        return Err(io::Error::from_raw_os_error(libc::EPERM).into());
    }
    settle(match whole_tree {
        #[cfg(target_os = "linux")]
        true => by_clone(&prepared)?,
        _ => by_fork(&prepared)?,
    })
}

/// Like [`spawn`], for a brokered filter, whose listener it returns too.
#[cfg(target_os = "linux")]
pub fn spawn_with_listener(launch: &Launch) -> Result<(Child, OwnedFd), Failure> {
    let prepared = Prepared::new(launch)?;
    let child = settle(by_clone(&prepared)?)?;
    let listener = prepared.listener.take().ok_or(io::Error::from_raw_os_error(libc::ESRCH))?;
    Ok((child, listener))
}

type Spawned = (libc::pid_t, Option<Failure>);

fn settle((pid, failure): Spawned) -> Result<Child, Failure> {
    if let Some(failure) = failure {
        // SAFETY: waits for our own child, which is on its way out.
        unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) };
        return Err(failure);
    }
    Ok(Child::new(pid).expect("a new child is not init"))
}

/// Runs in a child that shares its parent's descriptors, so the listener lands in the parent. The
/// child could not send it there: the filter may pass `sendmsg` to that very listener.
#[cfg(target_os = "linux")]
fn leave_listener(prepared: &Prepared) -> io::Result<()> {
    use std::os::fd::FromRawFd;
    let Some(filter) = prepared.brokered_filter() else { return Ok(()) };
    let listener = filter.install()?;
    // SAFETY: the descriptor is new, and the other calls take plain values.
    unsafe {
        prepared.listener.set(Some(OwnedFd::from_raw_fd(listener)));
        // This closes nothing. It stands in for `unshare`, which Docker denies.
        let (last, flag) = (u32::MAX, libc::CLOSE_RANGE_UNSHARE);
        check(libc::syscall(libc::SYS_close_range, last, last, flag) as i32)?;

        // The broker's thread blocks every signal, and a program must start with none blocked.
        let nothing: libc::sigset_t = std::mem::zeroed();
        check(libc::sigprocmask(libc::SIG_SETMASK, &raw const nothing, std::ptr::null_mut()))?;
    }
    Ok(())
}

/// `vfork` with a stack of its own: no page tables are copied.
#[cfg(target_os = "linux")]
fn by_clone(prepared: &Prepared) -> io::Result<Spawned> {
    type Shared<'a> = (&'a Prepared<'a>, Option<Failure>);

    extern "C" fn child(shared: *mut libc::c_void) -> i32 {
        // SAFETY: the parent is suspended until we exec or exit, so nothing else touches this.
        let shared = unsafe { &mut *shared.cast::<Shared>() };
        shared.1 =
            Some(leave_listener(shared.0).map_or_else(Into::into, |()| become_program(shared.0)));
        127
    }

    // Left uninitialised, so that only the pages the child touches cost memory.
    let mut stack = Box::<[u128]>::new_uninit_slice(2048);
    let mut shared: Shared = (prepared, None);
    let files_flag = prepared.brokered_filter().map_or(0, |_| libc::CLONE_FILES);
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | files_flag | libc::SIGCHLD;
    // SAFETY: the stack is aligned and, like `shared`, outlives the child's use of our memory.
    unsafe {
        let top = stack.as_mut_ptr_range().end.cast();
        let pid = check(libc::clone(child, top, flags, (&raw mut shared).cast()))?;
        Ok((pid, shared.1))
    }
}

fn by_fork(prepared: &Prepared) -> io::Result<Spawned> {
    let (mut reader, first_writer) = io::pipe()?;
    let writer = prepared.launch.out_of_the_way(first_writer)?;
    // SAFETY: the process has one thread.
    let pid = check(unsafe { libc::fork() })?;
    if pid == 0 {
        let Failure { step, errno } = become_program(prepared);
        let _ = rustix::io::write(&writer, &[step as u8, errno as u8]);
        // SAFETY: ends the child without running the parent's destructors.
        unsafe { libc::_exit(127) }
    }
    drop(writer);
    // A successful exec closes the pipe with nothing in it.
    let mut report = [0; 2];
    let failure = reader.read_exact(&mut report).ok().map(|()| Failure {
        step: [
            SpawnStep::Prepare,
            SpawnStep::EnterDirectory,
            SpawnStep::Execute,
            SpawnStep::SizeStack,
        ][usize::from(report[0])],
        errno: report[1].into(),
    });
    Ok((pid, failure))
}

/// Runs in the child, and returns only if the program could not be started.
fn become_program(prepared: &Prepared) -> Failure {
    let launch = prepared.launch;
    if let Err(cause) = prepare(prepared) {
        return cause.into();
    }
    if let Some(Err(cause)) = launch.max_stack_bytes.map(restrictions::size_stack) {
        return Failure { step: SpawnStep::SizeStack, errno: cause.raw_os_error() };
    }
    if let Err(cause) = rustix::process::chdir(launch.directory) {
        return Failure { step: SpawnStep::EnterDirectory, errno: cause.raw_os_error() };
    }
    // SAFETY: both arrays end in null and point to terminated strings.
    unsafe {
        libc::execve(launch.program.as_ptr(), prepared.argv.as_ptr(), prepared.environment.as_ptr())
    };
    Failure { step: SpawnStep::Execute, ..io::Error::last_os_error().into() }
}

fn prepare(prepared: &Prepared) -> io::Result<()> {
    let launch = prepared.launch;
    rustix::process::setsid()?;
    // SAFETY: plain system calls on open descriptors, in a child that is about to exec.
    unsafe {
        // The last defence, for when the runner and its keeper are killed together.
        #[cfg(target_os = "linux")]
        check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong))?;
        if libc::getppid() != prepared.parent {
            libc::_exit(127);
        }
        for (standard, source) in launch.stdio.iter().enumerate() {
            check(libc::dup2(source.as_raw_fd(), standard as i32))?;
        }
    }
    if launch.controlling_terminal {
        rustix::process::ioctl_tiocsctty(launch.stdio[0])?;
    }
    if let Some(restrictions) = launch.restrictions {
        restrictions.apply()?;
    }
    // After every use of our own descriptors, which these may replace.
    for (number, source) in &prepared.passed {
        // SAFETY: as above.
        check(unsafe { libc::dup2(source.as_raw_fd(), *number) })?;
    }
    launch.signals.apply();
    launch.limits.restore()?;
    launch.max_file_bytes.map_or(Ok(()), restrictions::cap_file_size)
}
