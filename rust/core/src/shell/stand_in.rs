//! The process that the host started. It passes signals on, and ends as the program ended.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use libc::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGIO, SIGPIPE, SIGPROF, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP,
    SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH,
};

use super::descriptors::Descriptors;
use super::{say, variable};
use crate::error::{Code, Context};
use crate::keeper;
use crate::protocol::{Job, KeeperArgs, Report, ShellCommand, VERSION};
use crate::spec::RunSpec;
use crate::status::Outcome;
use crate::store::address::{Address, Seat};
use crate::store::control::{self, Action, Fifo, Termination};
use crate::store::home::Home;
use crate::store::record::Ended;
use crate::store::run;
use crate::sys::channel::Channel;
use crate::sys::forking::{self, Side};
use crate::sys::poll::Poll;
use crate::sys::signal_settings::SignalSettings;
use crate::sys::stand_in::{self, Caught};
use crate::sys::{entry, fifo, host, limits, signal};
use crate::{Error, Result};

/// The command's result is unknown. `runward run` has the same code for that.
const OWN_FAILURE: u8 = 125;
/// How long a host that has ended a command is given to read the rest of its output.
const LAST_OUTPUT: Duration = Duration::from_secs(1);
/// These ask a command to end, although it may catch them and go on.
const INTERRUPTS: [i32; 3] = [SIGHUP, SIGINT, SIGQUIT];
/// These mean something only to the program itself, and would kill its children.
const MESSAGES: [i32; 7] = [SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGIO, SIGPIPE];
const OTHERS: [i32; 3] = [SIGTERM, SIGTSTP, SIGWINCH];

struct StandIn<'a> {
    home: &'a Home,
    address: Address,
    link: Channel,
    signals: Caught,
    gave_terminal: bool,
    /// Known once the runner has taken the run.
    seat: Option<Seat>,
    /// The signals that we have passed on.
    relayed: Vec<i32>,
}

/// Returns the exit code. After an error nothing has run, and this process is as it was before.
pub fn supervise(
    home: &Home,
    job: Job,
    descriptors: Descriptors,
    inherited: &mut Vec<OwnedFd>,
) -> Result<u8> {
    if !limits::has_enough_descriptors() {
        return Err(Error::new(Code::LimitExceeded, "the limit on open files is too low", ""));
    }
    home.prepare()?;
    let (link, far_end) = Channel::pair().doing("create a socket")?;
    link.check_sending().doing("use a socket")?;
    // The pipe closes however this process ends.
    let (owner, _alive) = fifo::pipe().doing("create a pipe")?;

    let settings = SignalSettings::of_this_process();
    let relayed = INTERRUPTS.into_iter().chain(MESSAGES).chain(OTHERS);
    let caught = relayed.filter(|&signal| !settings.ignores(signal));
    let signals = Caught::catch(caught.clone()).doing("catch signals")?;
    // The program starts with them blocked, but it may unblock them.
    settings.unblock(caught);
    let gave_terminal = stand_in::give_up_terminal();
    // `pkill -f` in the line would otherwise find its own pattern here.
    entry::retitle("runward-shell");

    let address = Address { id: job.run_id.clone(), task: None, attempt: 1 };
    let mut stand_in =
        StandIn { home, address, link, signals, gave_terminal, seat: None, relayed: Vec::new() };
    let command = ShellCommand {
        job,
        descriptors: descriptors.copies,
        link: far_end,
        signals: settings,
        takes_terminal: gave_terminal,
    };
    match launch(home, command, owner).and_then(|()| stand_in.follow(inherited)) {
        Ok(ended) => Ok(stand_in.conclude(&ended)),
        Err(error) => {
            stand_in.withdraw();
            settings.apply();
            Err(error)
        }
    }
}

/// Hosts end a command by killing its group, or every descendant that they can find. The keeper is
/// neither, because the launcher between us has exited.
fn launch(home: &Home, command: ShellCommand, owner: OwnedFd) -> Result<()> {
    let keeper_args = KeeperArgs {
        version: VERSION.to_owned(),
        home: home.root().into(),
        whole_tree: variable("RUNWARD_FORCE_FALLBACK").is_none_or(|it| it == "0")
            && host::can_track_trees(),
    };
    match forking::fork().doing("start a keeper")? {
        Side::Parent { child } => forking::wait_for(child),
        Side::Child(launcher) => {
            launcher.run(|| keeper::shell::detach(keeper_args, command, owner))
        }
    }
    Ok(())
}

impl StandIn<'_> {
    /// Returns once the run has ended and all its output has reached the host.
    fn follow(&mut self, inherited: &mut Vec<OwnedFd>) -> Result<Ended> {
        let (mut ended, mut until) = (None, None);
        while until.is_none_or(|until| Instant::now() < until) {
            if ended.is_some() && self.was_interrupted(None) {
                until.get_or_insert(Instant::now() + LAST_OUTPUT);
            }

            let mut poll = Poll::new();
            poll.readable(false, &self.link);
            if self.seat.is_some() {
                poll.readable(true, &self.signals);
            }
            match poll.wait(until).next() {
                None => continue,
                Some(true) => {
                    self.signals.take().into_iter().for_each(|signal| self.relay(signal));
                    continue;
                }
                Some(false) => {}
            }

            match self.link.receive().map(|frame| frame.message) {
                Some(Report::Taken(seat)) => {
                    self.seat = Some(seat);
                    // Each side must see the other close a stream. We keep stderr, to say why it ended.
                    inherited.clear();
                    let _ = forking::let_go_of(&[0, 1]);
                }
                Some(Report::Ended(failed))
                    if failed.outcome == Outcome::ExecFailed && self.seat.is_none() =>
                {
                    return Err(Error::new(
                        Code::Unsupported,
                        failed.error.unwrap_or_default(),
                        "",
                    ));
                }
                Some(Report::Ended(how)) => ended = Some(*how),
                Some(Report::Refused(error)) => return Err(error),
                Some(_) => {}
                None => break,
            }
        }

        let may_have_run = || self.seat.is_some() || run::is_stored(self.home, &self.address.id);
        match ended {
            Some(ended) => Ok(ended),
            None if may_have_run() => Ok(Ended::lost(false)),
            None => Err(Error::new(Code::Storage, "its runner died before the start", "")),
        }
    }

    fn relay(&mut self, number: i32) {
        self.relayed.push(number);
        let to = |number, pid| Action::Signal { name: signal::name(number), pid };
        match number {
            SIGTERM => self.tell(Action::Stop(Termination::default())),
            // The program has a session of its own, in which the kernel would discard this signal.
            SIGTSTP => {
                self.tell(to(SIGSTOP, None));
                stand_in::suffer(SIGTSTP);
                self.tell(to(SIGCONT, None));
            }
            _ if MESSAGES.contains(&number) => {
                let attempt = run::read_record(self.home, &self.address.id).ok().flatten();
                self.tell(to(number, attempt.and_then(|it| it.started).map(|it| it.pid)));
            }
            _ => self.tell(to(number, None)),
        }
    }

    fn tell(&self, action: Action) {
        // A runner that cannot be reached has finished, or has died.
        if let Some(Ok(fifo)) = self.seat.as_ref().map(|it| Fifo::Control.connect(self.home, it)) {
            let _ = control::post(&fifo, &self.address, action);
        }
    }

    fn conclude(&self, ended: &Ended) -> u8 {
        let number = |name: &str| signal::number(name).or_else(|| name[3..].parse().ok());
        let fatal = ended.signal.as_deref().and_then(number);
        if ended.leftovers_run_id.is_some() && self.was_interrupted(fatal) {
            self.stop_leftovers();
        }

        let (id, reason) = (&self.address.id, ended.error.as_deref().unwrap_or_default());
        let is_our_doing = ended.outcome == Outcome::Limit
            || ended.outcome == Outcome::Stopped && !self.relayed.contains(&SIGTERM);
        match ended.outcome {
            Outcome::Limit => say(format_args!("this command was over its limit ({reason})")),
            Outcome::Stopped if is_our_doing => {
                say(format_args!("this command was stopped from outside ({id})"));
            }
            Outcome::Lost | Outcome::ExecFailed | Outcome::Skipped => {
                say(format_args!("this command has no result: {reason} ({id})"));
                return OWN_FAILURE;
            }
            _ => {}
        }

        match (fatal, ended.exit_code) {
            (None, Some(0)) if ended.outcome == Outcome::Limit => 128 + SIGTERM as u8,
            (None, Some(code)) => code as u8,
            // With neither, it was stopped before its start.
            (fatal, _) => {
                let fatal = fatal.unwrap_or(SIGTERM);
                // opencode drops the output of a shell that a signal killed, and our line with it.
                if !is_our_doing {
                    stand_in::die_by(fatal);
                }
                // Pid 1 cannot be killed by its own signal.
                128 + fatal as u8
            }
        }
    }

    /// Whether the host brought the program's end about. A terminal signals the program directly.
    fn was_interrupted(&self, fatal: Option<i32>) -> bool {
        let is_ending = |it: &i32| INTERRUPTS.contains(it) || *it == SIGTERM || Some(*it) == fatal;
        self.relayed.iter().any(is_ending)
            || self.gave_terminal && fatal.is_some_and(|fatal| INTERRUPTS.contains(&fatal))
    }

    /// Returns when they are gone, which is when their runner exits.
    fn stop_leftovers(&self) {
        let Some(seat) = &self.seat else { return };
        let Ok(death) = fifo::open_writer(&Fifo::Control.path(self.home, seat)) else {
            return self.tell(Action::Stop(Termination::default()));
        };
        self.tell(Action::Stop(Termination::default()));

        // The runner has its grace and then kills. Some kernels never report that it has gone.
        let until = Instant::now() + 2 * RunSpec::default().kill_after();
        while Instant::now() < until {
            let mut poll = Poll::new();
            poll.broken((), &death);
            if poll.wait(Some(until)).next().is_some() {
                return;
            }
        }
    }

    /// Makes this process fit to become bash.
    fn withdraw(&self) {
        if self.gave_terminal {
            stand_in::take_back_terminal();
        }
        self.signals.take().into_iter().for_each(stand_in::suffer);
    }
}
