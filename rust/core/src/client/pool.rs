//! A client's keeper, and the few runners that it keeps in touch with for reuse.

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Instant;

use super::{Client, lock};
use crate::error::{Code, Context, is_exhaustion};
use crate::ids::{Place, Scope};
use crate::protocol::{Job, Report, ToKeeper, ToRunner};
use crate::store::address::{Address, Seat};
use crate::store::home::Home;
use crate::store::prune;
use crate::sys::channel::Channel;
use crate::sys::{executable, fifo, host, limits, poll};
use crate::{Error, Result};

/// Beyond this many, a runner exits when its run ends. The host's descriptors stay few, however
/// many runs it has going.
const LINKS: usize = 4;

pub struct Followed {
    pub address: Address,
    pub place: Place,
    pub seat: Seat,
    pub stores_output: bool,
}

/// A socket that is hung up when dropped, but only by the process that made it: a forked child
/// that drops its copy must leave the parent's alone.
pub struct Link {
    pub channel: Channel,
    /// The run that the runner at the other end has, until it reports that it is idle.
    pub run: Option<Followed>,
    /// That report has been read.
    pub idle: bool,
    /// That of the pool which a runner returns to. None for a keeper.
    generation: Option<u64>,
    pid: u32,
}

impl Link {
    fn pair() -> Result<(Self, OwnedFd)> {
        let (channel, far_end) = Channel::pair().map_err(explain_socket_failure)?;
        Ok((
            Self { channel, run: None, idle: false, generation: None, pid: std::process::id() },
            far_end,
        ))
    }

    /// Reads the report that the runner is idle, and returns what came with it.
    /// None means that the runner is gone.
    pub fn hear_idle(&mut self) -> Option<Vec<u8>> {
        let frame = self.channel.receive().filter(|frame| matches!(frame.message, Report::Idle))?;
        (self.run, self.idle) = (None, true);
        Some(frame.body)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            self.channel.hang_up();
        }
    }
}

#[derive(Default)]
pub struct Pool {
    keeper: Option<Link>,
    /// What the keeper inherited from the caller.
    inheritance: Vec<u8>,
    /// Counts keepers, so that a late answer from an old one is not mistaken for a current one.
    generation: u64,
    /// Oldest first. A runner that has become idle says so on its link.
    runners: VecDeque<Link>,
    prune_at: Option<Instant>,
}

impl Pool {
    pub fn release_all(&mut self) {
        *self = Self { generation: self.generation + 1, ..Self::default() };
    }

    pub fn keep(&mut self, runner: Link) {
        if runner.generation == Some(self.generation) {
            self.runners.push_back(runner);
            if self.runners.len() > LINKS {
                self.runners.pop_front();
            }
        }
    }

    /// For a runner that is dead or frozen. The next request goes to a new keeper.
    pub fn give_up_on(&mut self, runner: Link) {
        if runner.generation == Some(self.generation) {
            self.release_all();
        }
    }

    pub fn take_running(&mut self, home: &Home, scope: &Scope, run_id: &str) -> Option<Link> {
        let has_it = |runner: &Link| {
            runner
                .run
                .as_ref()
                .is_some_and(|run| run.address.id == run_id && scope.admits(&run.place))
        };
        let at = self.runners.iter().rposition(has_it)?;
        let Link { channel, run, .. } = &self.runners[at];

        // A report that has lain there may be out of date: the run or its output may have been pruned.
        let is_unpruned = |run: &Followed| !run.stores_output && home.run_record(run_id).exists();
        let is_current = !poll::is_readable(channel) || run.as_ref().is_some_and(is_unpruned);
        is_current.then(|| self.runners.remove(at))?
    }

    fn take_idle(&mut self) -> Option<Link> {
        while let Some(at) = self
            .runners
            .iter()
            .rposition(|runner| runner.idle || poll::is_readable(&runner.channel))
        {
            let mut runner = self.runners.remove(at)?;
            if runner.idle || runner.hear_idle().is_some() {
                runner.idle = false;
                return Some(runner);
            }
        }
        None
    }

    pub fn suggest_pruning(&mut self) {
        if let Some(keeper) =
            self.keeper.as_ref().filter(|_| self.prune_at.is_none_or(|at| at <= Instant::now()))
        {
            // A dead keeper is found out by the next lease.
            let _ = keeper.channel.send(&ToKeeper::PruneIfDue);
            self.prune_at = Some(Instant::now() + prune::INTERVAL);
        }
    }
}

impl Client {
    /// A link to a runner that is idle or about to be started.
    pub(super) fn lease(&self, expected: Option<&str>) -> Result<Link> {
        let mut pool = lock(&self.pool);
        let idle = pool.take_idle();
        if let (Some(runner), Some(run_id)) = (&idle, expected) {
            // A dead runner is found out by the run itself.
            let _ = runner.channel.send(&ToRunner::Expect(run_id.to_owned()));
        }
        let inheritance = host::inheritance();
        if pool.inheritance != inheritance {
            pool.release_all();
        } else if let Some(runner) = idle {
            return Ok(runner);
        }
        self.ask_keeper(&mut pool, inheritance, &ToKeeper::Lease, &[], &[])
    }

    /// A new runner, whose keeper is given all that it needs to bring the service back.
    pub(super) fn lease_for_service(
        &self,
        job: &Job,
        environment: &[u8],
        descriptors: &[BorrowedFd],
    ) -> Result<Link> {
        let (mut pool, inheritance) = (lock(&self.pool), host::inheritance());
        if pool.inheritance != inheritance {
            pool.release_all();
        }
        let request = ToKeeper::LeaseFor(Box::new(job.clone()));
        self.ask_keeper(&mut pool, inheritance, &request, environment, descriptors)
    }

    fn ask_keeper(
        &self,
        pool: &mut Pool,
        inheritance: Vec<u8>,
        request: &ToKeeper,
        body: &[u8],
        descriptors: &[BorrowedFd],
    ) -> Result<Link> {
        let (mut runner, far_end) = Link::pair()?;
        let descriptors = [&[far_end.as_fd()], descriptors].concat();
        let ask = |keeper: &Link| keeper.channel.send_with(request, body, &descriptors);
        if pool.keeper.as_ref().is_none_or(|keeper| ask(keeper).is_err()) {
            pool.release_all();
            let keeper = self.launch_keeper()?;
            match ask(&keeper) {
                // A keeper that has died shows as a missing answer, and the request is sent again.
                Err(cause) if matches!(cause.kind(), BrokenPipe | ConnectionReset) => {}
                asked => asked.doing("reach the keeper")?,
            }
            (pool.keeper, pool.inheritance) = (Some(keeper), inheritance);
        }
        runner.channel.far_end_was_passed(far_end);
        runner.generation = Some(pool.generation);
        Ok(runner)
    }

    pub(super) fn launch_keeper(&self) -> Result<Link> {
        if !limits::has_enough_descriptors() {
            let least = limits::LEAST_DESCRIPTORS;
            let message = format!("supervision needs a hard limit of at least {least} open files");
            return Err(Error::new(Code::LimitExceeded, message, "Raise `ulimit -Hn`."));
        }
        self.home.prepare()?;
        let (link, far_end) = Link::pair()?;
        link.channel.check_sending().map_err(explain_socket_failure)?;
        let owner = if self.has_pidfds { host::own_pidfd() } else { owner_pipe() };
        let stdio = [far_end, owner.doing("start a keeper")?];
        let arguments = serde_json::to_string(&self.keeper_args).expect("arguments serialize");
        let spawned = executable::spawn(&self.executable, &["keeper", &arguments], stdio);
        let mut launcher = spawned.map_err(|cause| match is_exhaustion(&cause) {
            true => Error::system("start a keeper", &cause),
            false => Error::new(
                Code::Unsupported,
                format!("cannot execute {}: {cause}", self.executable.display()),
                "Reinstall runward, on a filesystem that allows execution.",
            ),
        })?;
        if std::process::id() == 1 {
            executable::reap_in_background(launcher);
            return Ok(link);
        }

        // It forks the keeper and exits. A host that ignores SIGCHLD has reaped it for us.
        // One that was killed shows as a missing answer, and the request is sent again.
        if launcher.wait().is_ok_and(|status| status.code().is_some_and(|code| code != 0)) {
            return Err(Error::system(
                "start a keeper",
                &std::io::Error::from_raw_os_error(libc::EAGAIN),
            ));
        }
        Ok(link)
    }
}

fn explain_socket_failure(cause: std::io::Error) -> Error {
    if cause.kind() != std::io::ErrorKind::PermissionDenied {
        return Error::system("create a socket", &cause);
    }
    Error::new(
        Code::Unsupported,
        format!("a sandbox around this process denies socketpair or sendmsg: {cause}"),
        "Allow both for Unix sockets, or run runward outside that sandbox. It needs no network.",
    )
}

/// Without pidfds, this process's end is seen as the closing of a pipe that only it holds.
static OWNER_PIPE: Mutex<Option<(OwnedFd, OwnedFd)>> = Mutex::new(None);

fn owner_pipe() -> std::io::Result<OwnedFd> {
    match &mut *lock(&OWNER_PIPE) {
        Some((reader, _)) => reader.try_clone(),
        absent => absent.insert(fifo::pipe()?).0.try_clone(),
    }
}

/// To be called in a forked child, which must not keep its parent looking alive.
pub fn after_fork() {
    if let Ok(mut pipe) = OWNER_PIPE.try_lock() {
        *pipe = None;
    }
}
