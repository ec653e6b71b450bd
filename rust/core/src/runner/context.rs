//! The state that a runner keeps from one run to the next: its seat, its FIFO and its sockets.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::warm::templates::Templates;
use crate::Result;
use crate::error::Context;
use crate::file_watch::FileWatch;
use crate::protocol::{Report, RunnerArgs, ToRunner};
use crate::sandbox::Confinement;
use crate::spec::RunSpec;
use crate::store::address::{Address, KEEPER_SEAT, Seat};
use crate::store::control::{self, Action, Bells, Fifo, Mailbox, Termination};
use crate::store::home::Home;
use crate::store::record::Started;
use crate::store::roster::{Activity, Roster, Row};
use crate::store::scratch::Scratch;
use crate::store::{index, troubles};
use crate::sys::channel::{Channel, Frame};
use crate::sys::exit_watch::ExitWatch;
use crate::sys::poll::{self, Poll};
use crate::sys::signal::Inbox;
use crate::sys::signal_settings::SignalSettings;
use crate::sys::{aside, daemon};

/// The places that an order can come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderSource {
    Signals,
    Control,
    Link,
    Owner,
    NamedOwner,
}

pub struct RunnerContext {
    /// Present in a warm batch. It comes first, so that the templates end before their sandbox does.
    pub templates: Option<Box<Templates>>,
    pub args: RunnerArgs,
    pub pid: i32,
    pub home: Home,
    pub seat: Seat,
    pub roster: Roster,
    pub bells: Bells,
    pub inbox: Inbox,
    pub null: File,
    pub index: index::Writer,
    /// The id and the record of the run that the client has announced.
    pub expected: Option<(String, File)>,
    /// Pipes for the next run's output, made while the runner was idle.
    pub spare_pipes: Vec<(OwnedFd, OwnedFd)>,
    /// The present work's confinement. Between tasks it is the last one's, which may be reused.
    pub confinement: Option<Confinement>,
    pub scratch: ScratchPlace,
    /// It was forked for one command of `runward-shell`, which is its owner.
    pub serves_shell: bool,
    /// The program's standard input is to be its controlling terminal.
    pub gives_terminal: bool,
    /// What the program is to ignore or block, which is nothing except under the shell.
    pub program_signals: SignalSettings,
    /// Present for a run with `watch`, after which a runner takes no other work.
    pub file_watch: Option<Box<FileWatch>>,
    control: Mailbox,
    /// The socket to the client, or in a batch to the keeper. None once that side has hung up.
    link: Option<Channel>,
    /// Turns readable when the owner ends. None once that has been acted on.
    owner: Option<OwnedFd>,
    /// The present work's `owner_pid`. None once its end has been acted on.
    named_owner: Option<ExitWatch>,
    quit_acted_on: bool,
    /// The run or task whose leftovers are the present work.
    origin: Option<Address>,
}

/// Where work with `scratch` starts. `start/scratch.rs` makes and removes the directories.
#[derive(Default)]
pub struct ScratchPlace {
    /// The parent for work that has no sandbox. A sandbox has a parent of its own.
    pub parent: Option<Scratch>,
    /// The present attempt's directory.
    pub directory: Option<PathBuf>,
    /// How many directories this runner has made. Each is named by its number.
    pub made: u64,
}

impl ScratchPlace {
    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }
}

impl RunnerContext {
    pub fn open(args: RunnerArgs) -> Result<Self> {
        daemon::restore_name();
        let (link, owner) = daemon::take_link_and_owner().doing("start a runner")?;
        Self::with(args, link, owner)
    }

    pub fn with(args: RunnerArgs, link: Channel, owner: OwnedFd) -> Result<Self> {
        let home = Home::new(args.keeper_args.home.as_path());
        troubles::begin(&home, "runner");
        let seat = Seat { keeper: args.keeper.clone(), number: args.seat };
        let set_up = || {
            let inbox = Inbox::install().doing("catch signals")?;
            // A session of its own keeps it from signals meant for the keeper's group.
            rustix::process::setsid().doing("start a session")?;
            if args.keeper_args.whole_tree {
                daemon::adopt_orphans().doing("become a subreaper")?;
            }
            let null = File::open("/dev/null").doing("open /dev/null")?;
            Ok((
                inbox,
                null,
                Roster::join(&home, &seat)?,
                Mailbox::create(&Fifo::Control.path(&home, &seat))?,
                Bells::of(&home, &seat)?,
            ))
        };
        let (inbox, null, roster, control, bells) =
            set_up().inspect_err(|error: &crate::Error| {
                // With its directory gone the keeper is useless. Silence gets it replaced.
                if home.live().join(&seat.keeper).exists() {
                    let _ = link.send(&Report::Refused(error.clone()));
                }
            })?;
        let (link, owner) = (Some(link), Some(owner));
        Ok(Self {
            templates: None,
            args,
            pid: std::process::id() as i32,
            home,
            seat,
            roster,
            bells,
            inbox,
            null,
            index: index::Writer::default(),
            expected: None,
            spare_pipes: Vec::new(),
            confinement: None,
            scratch: ScratchPlace::default(),
            serves_shell: false,
            gives_terminal: false,
            program_signals: SignalSettings::default(),
            file_watch: None,
            control,
            link,
            owner,
            named_owner: None,
            quit_acted_on: false,
            origin: None,
        })
    }

    /// Waits, idle. None means that it is time to exit.
    pub fn next_order(&mut self) -> Option<Frame<ToRunner>> {
        while !self.inbox.told_to_quit() {
            let link = self.link.as_ref()?;
            let mut poll = Poll::new();
            poll.readable(OrderSource::Signals, &self.inbox);
            poll.readable(OrderSource::Link, link);
            // A client's forked children keep the link open, so the client is watched too.
            if !self.args.for_batch {
                poll.readable(OrderSource::Owner, self.owner.as_ref()?);
            }
            match poll.wait(None).next() {
                Some(OrderSource::Link) => {
                    let frame = link.receive()?;
                    let is_run = matches!(frame.message, ToRunner::Run(_));
                    return (!is_run || self.is_sound()).then_some(frame);
                }
                Some(OrderSource::Owner) => return None,
                _ => self.inbox.clear(),
            }
        }
        None
    }

    /// Whether new work would have all its guarantees here. If not, the client sends it elsewhere.
    pub fn is_sound(&self) -> bool {
        self.keeper_is_alive()
            && !self.inbox.told_to_quit()
            && !self.control.is_deleted()
            && !self.roster.is_deleted()
    }

    /// Begins to watch the `owner_pid` of new work. Returns false if that process has ended.
    pub fn follow_named_owner(&mut self, spec: &RunSpec) -> Result<bool> {
        self.named_owner = None;
        let Some(pid) = spec.owner_pid else { return Ok(true) };
        self.named_owner = ExitWatch::open(pid).doing("watch the owner")?;
        Ok(self.named_owner.is_some())
    }

    pub fn owner_is_gone(&self) -> bool {
        self.owner.as_ref().is_none_or(poll::is_readable)
    }

    /// Judges by the keeper's lock, as every reader does. A dying keeper loses its lock before the
    /// kernel gives its children another parent.
    pub fn keeper_is_alive(&self) -> bool {
        self.roster.is_taken(Some(KEEPER_SEAT)).unwrap_or(false)
    }

    pub fn report(&self, report: &Report) {
        self.report_with(report, &[]);
    }

    pub fn report_with(&self, report: &Report, body: &[u8]) {
        // Nothing depends on anyone listening: the store has it all.
        let _ = self.link.as_ref().map(|link| link.send_with(report, body, &[]));
    }

    /// Writes the work into the roster. This must come before any other trace of the work.
    pub fn occupy(&self, address: Address, workspace: &str, activity: Activity) -> Result<Row> {
        let row = Row::new(activity, address, workspace);
        self.roster.write(self.seat.number, &row)?;
        Ok(row)
    }

    /// The line that records a start, except for the program's pid and its output.
    pub fn started(&self, at_us: u64, deadline_us: Option<u64>) -> Started {
        Started {
            at_us,
            pid: 0,
            runner_pid: self.pid,
            seat: self.seat.clone(),
            whole_tree: self.args.keeper_args.whole_tree,
            deadline_us,
            output_at: [0, 0],
            printed_before: None,
            cwd: None,
            scratch_path: self.scratch.directory().map(Into::into),
            warm: None,
            templates: aside::pids().collect(),
            enforced: self.confinement.as_ref().map(|it| it.enforced.clone()).unwrap_or_default(),
            warnings: Vec::new(),
        }
    }

    /// A stop of `origin` may already be on its way, and it must end the leftovers too.
    ///
    /// Returns the link to a client, which learns from the hang-up that its run is over.
    pub fn retire_with_leftovers_of(&mut self, origin: Address) -> Option<Channel> {
        self.origin = Some(origin);
        // A batch's keeper has had a report, and may have sent a stop on the link just before that.
        self.link.take_if(|_| !self.args.for_batch)
    }

    pub fn hang_up(&mut self) {
        self.link = None;
    }

    pub fn vacate(&self) -> bool {
        self.roster.clear(self.seat.number).is_ok()
    }

    pub fn watch<Label: Copy>(
        &self,
        poll: &mut Poll<Label>,
        label: fn(OrderSource) -> Label,
        owner_too: bool,
    ) {
        poll.readable(label(OrderSource::Signals), &self.inbox);
        poll.readable(label(OrderSource::Control), &self.control);
        if let Some(link) = self.link.as_ref().filter(|_| self.args.for_batch) {
            poll.readable(label(OrderSource::Link), link);
        }
        if let Some(owner) = self.owner.as_ref().filter(|_| owner_too) {
            poll.readable(label(OrderSource::Owner), owner);
        }
        if let Some(owner) = &self.named_owner {
            poll.readable(label(OrderSource::NamedOwner), owner);
        }
    }

    /// Reads a source that is ready, and returns its orders for the work at `address`.
    pub fn orders(&mut self, source: OrderSource, address: &Address) -> Vec<Action> {
        let stop = Action::Stop(Termination::default());
        let origin_for =
            |action: &Action| self.origin.as_ref().filter(|_| matches!(action, Action::Stop(_)));
        match source {
            OrderSource::Signals => {
                self.inbox.clear();
                let quit =
                    self.inbox.told_to_quit() && !std::mem::replace(&mut self.quit_acted_on, true);
                quit.then_some(stop).into_iter().collect()
            }
            OrderSource::Control => {
                let messages = self.control.collect().into_iter();
                messages
                    .filter(|it| it.to == *address || origin_for(&it.action) == Some(&it.to))
                    .map(|message| message.action)
                    .collect()
            }
            OrderSource::Link => match self.link.as_ref().and_then(Channel::receive) {
                Some(Frame { message: ToRunner::Control { task, action }, .. }) => {
                    let meant = origin_for(&action).unwrap_or(address);
                    (meant.task == Some(task)).then_some(action).into_iter().collect()
                }
                _ => {
                    self.link = None;
                    Vec::new()
                }
            },
            OrderSource::Owner => {
                self.owner = None;
                // The shell passes on the signals that it can catch, so it has had KILL.
                let kill_after_s = self.serves_shell.then_some(0.0);
                vec![Action::Stop(Termination { kill_after_s, signal: None })]
            }
            OrderSource::NamedOwner => {
                let ended = self.named_owner.take_if(|owner| owner.has_ended());
                ended.map(|_| stop).into_iter().collect()
            }
        }
    }
}

impl Drop for RunnerContext {
    fn drop(&mut self) {
        // A live keeper does this itself, once it has reaped us.
        if !self.keeper_is_alive() {
            control::remove_fifos(&self.home, &self.seat);
        }
    }
}
