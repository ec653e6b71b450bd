//! What waiting and stopping share: subscribe to whoever supervises the work, then look again.

use std::fs::File;
use std::time::{Duration, Instant};

use super::pool::{Followed, Link};
use super::step::{Step, earliest};
use super::{Client, lock};
use crate::error::Code;
use crate::ids::Scope;
use crate::status::{State, Status};
use crate::store::address::{Address, KEEPER_SEAT, Seat};
use crate::store::control::{self, Action, Fifo};
use crate::store::home::Home;
use crate::store::machines;
use crate::store::roster::{self, Origin};
use crate::sys::poll;
use crate::{Error, Result};

/// How soon to look again when there is no event to sleep on.
pub(super) const LOOK_AGAIN: Duration = Duration::from_millis(25);

pub(super) struct Watcher {
    pub scope: Scope,
    /// A name is replaced by its id at the first look, since it could come to mean another run.
    pub id: String,
    may_follow: bool,
    followed: Option<Link>,
    /// One of these turns ready when the last look is out of date.
    subscriptions: Vec<File>,
    /// If false, they may miss something.
    complete: bool,
}

pub(super) struct Look {
    pub status: Status,
    /// Before any stop was sent.
    pub was_unfinished: bool,
}

impl Watcher {
    pub fn new(scope: Scope, id: String) -> Self {
        let subscriptions = Vec::new();
        Self { scope, id, may_follow: true, followed: None, subscriptions, complete: true }
    }

    /// A short cut, tried once, for a run that this client has just started: its runner's link
    /// turns readable when the run is over or the runner has died, with no look at the store.
    pub fn follow(&mut self, client: &Client) -> Option<&Followed> {
        if std::mem::take(&mut self.may_follow) {
            self.followed = lock(&client.pool).take_running(&client.home, &self.scope, &self.id);
        }
        self.followed.as_ref()?.run.as_ref()
    }

    /// Gives the link back. Returns the final status as JSON, if the runner has sent it.
    pub fn unfollow(&mut self, client: &Client) -> Option<String> {
        let mut link = self.followed.take()?;
        let status = if poll::is_readable(&link.channel) { link.hear_idle()? } else { Vec::new() };
        lock(&client.pool).keep(link);
        String::from_utf8(status).ok().filter(|status| !status.is_empty())
    }

    /// With `progress`, output and finished tasks wake the sleeper too. A `stop` is for one round,
    /// or any. It is sent at every look: a repeat changes nothing, and the work may have passed to
    /// another runner meanwhile.
    pub fn look(
        &mut self,
        client: &Client,
        progress: bool,
        stop: Option<(&Action, Option<u32>)>,
    ) -> Result<Look> {
        let mut observed = client.observe(&self.scope, &self.id)?;
        let was_unfinished = !observed.supervisors().is_empty();
        self.id = observed.id();
        loop {
            let supervisors = observed.supervisors();
            self.subscribe(client, &supervisors, progress);

            if let Some((order, round)) = stop
                && round.is_none_or(|round| round == observed.attempt())
            {
                for (seat, address) in &supervisors {
                    self.complete &= client.tell(seat, address, order.clone())?;
                }
            }

            if !supervisors.is_empty() {
                observed = client.observe(&self.scope, &self.id)?;
            }
            if observed.supervisors() == supervisors {
                return Ok(Look { status: client.describe(&observed)?, was_unfinished });
            }
        }
    }

    /// A look that no sleep will follow needs no subscription.
    pub fn look_last(&mut self, client: &Client) -> Result<Status> {
        let observed = client.observe(&self.scope, &self.id)?;
        self.id = observed.id();
        client.describe(&observed)
    }

    fn subscribe(&mut self, client: &Client, supervisors: &[(Seat, Address)], progress: bool) {
        (self.subscriptions, self.complete) = (Vec::new(), true);
        for (seat, address) in supervisors {
            // For a queued task, any start or end in its batch could be its own.
            let in_queue = seat.number == KEEPER_SEAT && address.task.is_some();
            let bells = [Fifo::StateBell, Fifo::ProgressBell];
            let bells = &bells[..1 + usize::from(progress || in_queue)];
            for subscription in control::subscribe(&client.home, seat, bells) {
                self.complete &= subscription.is_some();
                self.subscriptions.extend(subscription);
            }
        }
    }

    /// Whether there may have been a change since the last look.
    pub fn is_outdated(&self) -> bool {
        !self.complete || self.subscriptions.iter().any(poll::is_readable)
    }

    pub fn sleep(&self, until: Option<Instant>) -> Step {
        if let Some(link) = &self.followed {
            return Step::sleep(&[&link.channel], until);
        }
        let look_at = (!self.complete).then(|| Instant::now() + LOOK_AGAIN);
        Step::sleep(&self.subscriptions, earliest([until, look_at]))
    }
}

impl Client {
    /// Has a batch skip every task that has not started, so that they can be run elsewhere.
    pub fn drain(&self, scope: &Scope, batch_id: &str) -> Result<()> {
        let supervisors = self.observe(scope, batch_id)?.supervisors();
        supervisors
            .iter()
            .try_for_each(|(seat, address)| self.tell(seat, address, Action::Skip).map(drop))
    }

    /// Returns whether the message is in the FIFO.
    pub(super) fn tell(&self, seat: &Seat, address: &Address, action: Action) -> Result<bool> {
        check_reachable(&self.home, seat, address)?;
        let fifo = Fifo::Control.connect(&self.home, seat);
        Ok(fifo.and_then(|fifo| control::post(&fifo, address, action)).is_ok())
    }
}

pub(super) fn check_reachable(home: &Home, seat: &Seat, address: &Address) -> Result<()> {
    if roster::origin(&seat.keeper) != Origin::OtherMachine {
        return Ok(());
    }
    // Some containers have a boot id of their own. A FIFO with a reader shows the same kernel.
    if crate::sys::fifo::open_writer(&Fifo::Control.path(home, seat)).is_ok() {
        return Ok(());
    }
    Err(Error::new(
        Code::TargetUnreachable,
        format!("{} runs on another machine that shares this state directory", address.id),
        format!("Make this call there. {}", machines::how_to_forget(&seat.keeper)),
    ))
}

impl Status {
    pub(super) fn state(&self) -> State {
        match self {
            Self::Run(run) => run.state,
            Self::Batch(batch) => batch.state,
        }
    }

    pub(super) fn workspace(&self) -> &str {
        match self {
            Self::Run(run) => &run.workspace,
            Self::Batch(batch) => &batch.workspace,
        }
    }

    /// A number that grows as work goes on: bytes printed, or for a batch, tasks finished.
    pub(super) fn progress(&self) -> u64 {
        match self {
            Self::Run(run) => run.stdout_bytes + run.stderr_bytes,
            Self::Batch(batch) => u64::from(batch.total - batch.counts.unfinished()),
        }
    }
}
