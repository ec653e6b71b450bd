//! A keeper's runners: starting them, reaping them, and ending the tree of one that was killed.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::Result;
use crate::error::Context;
use crate::protocol::{KeeperArgs, RunnerArgs};
use crate::store::address::Seat;
use crate::store::control::{self, Bells, Fifo, Mailbox};
use crate::store::home::Home;
use crate::store::record::{self, Ended, Event, Line};
use crate::store::roster::{self, Roster, Row};
use crate::store::{prune, run, scratch, troubles};
use crate::sys::forking::{self, Side};
use crate::sys::kill::{self, Refusals, Round};
use crate::sys::limits::SoftLimits;
use crate::sys::reap::{self, Exit, Reaped};
use crate::sys::signal::{self, Child, Inbox, Recipient};
use crate::sys::{daemon, file, sibling};

const FIRST_SWEEP: Duration = Duration::from_millis(5);
/// How long a stray may outlive KILL, stuck in the kernel or held by a tracer, before its run is
/// recorded without the proof of a clean tree.
const MAX_KILL_TIME: Duration = Duration::from_secs(5);

/// A runner that is gone, along with everything of its that could be ended.
pub struct Departure {
    pub seat: u32,
    /// What it was working on.
    pub row: Option<Row>,
    /// With no row, this means that the row was wiped, and it may have been working on anything.
    pub was_at_work: bool,
    pub tree_clean: bool,
}

pub struct Runners {
    pub home: Home,
    pub seat: Seat,
    pub roster: Roster,
    pub control: Mailbox,
    pub bells: Bells,
    pub inbox: Inbox,
    pub owner: OwnedFd,
    keeper_args: KeeperArgs,
    caller_limits: SoftLimits,
    /// Our own children: a runner's seat, or None for a pruner.
    children: HashMap<i32, Option<u32>>,
    free_seats: Vec<u32>,
    seats_made: u32,
    /// Runners that died at work, whose trees are not gone yet.
    died_at_work: Vec<(u32, Option<Row>)>,
    /// When the sweeps for those trees began, and how they have fared.
    killing: Option<(Instant, Refusals)>,
}

impl Runners {
    pub fn new(keeper_args: KeeperArgs, owner: OwnedFd) -> Result<Self> {
        let caller_limits = SoftLimits::lift();
        let inbox = Inbox::install().doing("catch signals")?;
        if keeper_args.whole_tree {
            daemon::adopt_orphans().doing("become a subreaper")?;
        }
        let home = Home::new(keeper_args.home.as_path());
        let seat = Seat::of_keeper(&roster::new_keeper_id()?);
        let directory = home.live().join(&seat.keeper);
        file::make_directory(&directory).at("create", &directory)?;
        let files = Roster::join(&home, &seat).and_then(|roster| {
            Ok((
                roster,
                Mailbox::create(&Fifo::Control.path(&home, &seat))?,
                Bells::of(&home, &seat)?,
            ))
        });
        let (roster, control, bells) =
            files.inspect_err(|_| _ = std::fs::remove_dir_all(&directory))?;
        Ok(Self {
            bells,
            home,
            seat,
            roster,
            control,
            inbox,
            owner,
            keeper_args,
            caller_limits,
            children: HashMap::new(),
            free_seats: Vec::new(),
            seats_made: 0,
            died_at_work: Vec::new(),
            killing: None,
        })
    }

    /// Starts a runner that takes its orders from `link`, and returns its seat.
    ///
    /// It is executed and not just forked, so that it is small however large we are: a program's
    /// reported peak memory starts from that of the process that spawned it.
    pub fn start_runner(&mut self, link: &OwnedFd, for_batch: bool) -> Result<u32> {
        let seat = self.free_seats.last().copied().unwrap_or(self.seats_made + 1);
        // So that it does not read as wiped.
        self.roster.clear(seat).doing("write the roster")?;
        self.start_runner_in(seat, link, for_batch)?;
        if self.free_seats.pop().is_none() {
            self.seats_made = seat;
        }
        Ok(seat)
    }

    /// For the shell's keeper, which is as small as a runner. Both sides of the fork return.
    pub fn fork_runner(&mut self) -> Result<(Side, RunnerArgs)> {
        self.seats_made += 1;
        let seat = self.seats_made;
        self.roster.clear(seat).doing("write the roster")?;
        let side = forking::fork().doing("start a runner")?;
        if let Side::Parent { child } = side {
            self.children.insert(child, Some(seat));
        }
        Ok((side, self.runner_args(seat, false)))
    }

    fn runner_args(&self, seat: u32, for_batch: bool) -> RunnerArgs {
        RunnerArgs {
            keeper_args: self.keeper_args.clone(),
            keeper: self.seat.keeper.clone(),
            seat,
            for_batch,
            caller_limits: self.caller_limits.clone(),
        }
    }

    pub fn start_runner_in(&mut self, seat: u32, link: &OwnedFd, for_batch: bool) -> Result<()> {
        let args = self.runner_args(seat, for_batch);
        let spawn = || {
            let stdio = [link.try_clone()?.into(), self.owner.try_clone()?.into()];
            spawn_self("runner", &args, stdio)
        };
        self.children.insert(spawn().doing("start a runner")?, Some(seat));
        Ok(())
    }

    pub fn prune_if_due(&mut self) {
        if prune::take_turn(&self.home)
            && let Ok(pid) = spawn_self("prune", &self.keeper_args, [Stdio::null(), Stdio::null()])
        {
            self.children.insert(pid, None);
        }
    }

    /// Has every runner stop its work and exit.
    pub fn terminate_all(&self) {
        for child in self.children.keys().copied().filter_map(Child::new) {
            signal::send(&Recipient::Child(child), libc::SIGTERM);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.children.is_empty() && self.died_at_work.is_empty() && self.killing.is_none()
    }

    /// When [`Runners::departures`] wants to be called, even with no signal.
    pub fn next_sweep(&self) -> Option<Instant> {
        let (began, _) = self.killing.as_ref()?;
        Some(Instant::now() + FIRST_SWEEP.max(began.elapsed() / 4))
    }

    /// A run that one had is recorded as lost. The caller does so for a task, and releases the seat.
    pub fn departures(&mut self) -> Vec<Departure> {
        self.departures_unless(&mut |_, _| false)
    }

    /// `resume` may give a seat whose tree is proven empty to a new runner, and says if it has.
    pub fn departures_unless(
        &mut self,
        resume: &mut dyn FnMut(&mut Self, u32) -> bool,
    ) -> Vec<Departure> {
        self.inbox.clear();
        // A program can stop its own parent, and with it every deadline and stop.
        while let Some(pid) = reap::next_stopped() {
            if let Some(child) = Child::new(pid).filter(|_| self.children.contains_key(&pid)) {
                signal::send(&Recipient::Child(child), libc::SIGCONT);
            }
        }

        let mut departures = Vec::new();
        while let Reaped::Child { pid, exit, .. } = reap::reap_one() {
            // It may have been running a probe, whose processes are then ours.
            if !self.children.contains_key(&pid) && matches!(exit, Exit::Signal(_)) {
                self.killing.get_or_insert((Instant::now(), Refusals::default()));
            }
            if let Some(Some(seat)) = self.children.remove(&pid) {
                let row = self.roster.row(seat).ok().flatten();
                if row.is_some() || self.roster.is_wiped(seat).unwrap_or(false) {
                    self.died_at_work.push((seat, row));
                } else {
                    departures.push(Departure { seat, row, was_at_work: false, tree_clean: true });
                }
            }
        }
        if (!self.died_at_work.is_empty() || self.killing.is_some())
            && let Some(tree_clean) = self.end_strays()
        {
            self.killing = None;
            scratch::remove_abandoned_temporaries(&self.home);
            for (seat, row) in std::mem::take(&mut self.died_at_work) {
                if tree_clean && !self.inbox.told_to_quit() && resume(self, seat) {
                    continue;
                }
                let ids = row
                    .iter()
                    .flat_map(|row| [&row.address.id].into_iter().chain(&row.leftovers_id));
                for run_id in ids {
                    self.record_loss(run_id, seat, tree_clean);
                }
                departures.push(Departure { seat, row, was_at_work: true, tree_clean });
            }
        }
        departures
    }

    /// Kills every descendant that is not under a live runner. With their output gone and their
    /// result unknowable, they get no grace. Returns, once done, whether none is left.
    fn end_strays(&mut self) -> Option<bool> {
        if !self.keeper_args.whole_tree {
            return Some(false);
        }
        // What runs a live runner's probe is in that runner's session, as nothing else can be.
        let is_spared = |pid| {
            self.children.contains_key(&pid)
                || self.children.contains_key(&sibling::session_of(pid))
        };
        let round = kill::round(is_spared, |_| {});
        // We reap nothing during a scan, so any stray tree shows at least a zombie to it.
        if round == Round::Nobody {
            return Some(true);
        }

        let (began, refusals) = self.killing.get_or_insert((Instant::now(), Refusals::default()));
        if refusals.have_lasted(round == Round::Refused) || began.elapsed() > MAX_KILL_TIME {
            troubles::note("a process of a run whose runner died could not be ended");
            return Some(false);
        }
        None
    }

    /// If this cannot be written, the run still reads as lost, without the proof of a clean tree.
    fn record_loss(&self, run_id: &str, seat: u32, tree_clean: bool) {
        let Ok(Some(attempt)) = run::read_record(&self.home, run_id) else { return };
        if attempt.ended.is_some() || attempt.seat != (Seat { number: seat, ..self.seat.clone() }) {
            return;
        }

        let event = Event::Ended(Ended::lost(tree_clean));
        let line = Line { task: None, attempt: attempt.number(), event };
        let log = file::private().append(true).open(self.home.run_record(run_id));
        if let Err(cause) = log.and_then(|log| record::append(&log, &[line])) {
            troubles::note(format_args!("cannot record {run_id} as lost: {cause}"));
        }
    }

    pub fn release(&mut self, seat: u32) {
        // A seat whose row cannot be cleared is not given out again.
        if self.roster.clear(seat).is_ok() {
            self.free_seats.push(seat);
        }
        control::remove_fifos(&self.home, &Seat { number: seat, ..self.seat.clone() });
        self.bells.state_changed();
    }
}

impl Drop for Runners {
    fn drop(&mut self) {
        // Runners that outlive us need their rows. Pruning removes whatever is left here.
        if self.is_empty() {
            let _ = std::fs::remove_dir_all(self.home.live().join(&self.seat.keeper));
        }
    }
}

fn spawn_self(
    mode: &str,
    argument: &impl serde::Serialize,
    [stdin, stdout]: [Stdio; 2],
) -> std::io::Result<i32> {
    let mut command = daemon::own_executable()?;
    let child = command
        .arg(mode)
        .arg(serde_json::to_string(argument)?)
        .stdin(stdin)
        .stdout(stdout)
        .spawn()?;
    Ok(child.id() as i32)
}
