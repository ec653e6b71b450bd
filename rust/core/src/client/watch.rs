//! Waiting and stopping: subscribe to whoever supervises the work, then look at it again.

use std::fs::File;

use serde::Deserialize;

use super::Client;
use super::observe::Observed;
use crate::error::Code;
use crate::ids::Scope;
use crate::spec::fingerprint;
use crate::status::Status;
use crate::store::address::{Address, KEEPER_SEAT, Seat};
use crate::store::claims::{Claim, Purpose};
use crate::store::control::{self, Action, Fifo, Termination};
use crate::store::roster::{self, Origin};
use crate::{Error, Result};

#[derive(Debug, Deserialize)]
pub struct StopRequest {
    pub kill_after_s: Option<f64>,
    pub signal: Option<String>,
    /// The round of a batch that is meant. A later one is a retry, and is left alone.
    pub round: Option<u32>,
}

pub struct Watch {
    pub status: Status,
    /// Whether it was unfinished at the first look, before any stop was sent.
    pub was_unfinished: bool,
    /// One of these turns ready when `status` is out of date. None for finished work.
    pub descriptors: Vec<File>,
    /// If false, the descriptors may miss something: look again soon.
    pub complete: bool,
}

impl Client {
    /// With `progress`, output and finished tasks wake the watcher too. A `stop` is sent on every
    /// call: a repeat changes nothing, and the work may have passed to another runner meanwhile.
    pub fn watch(
        &self,
        scope: &Scope,
        reference: &str,
        progress: bool,
        stop: Option<&StopRequest>,
    ) -> Result<Watch> {
        let mut observed = self.observe(scope, reference)?;
        let was_unfinished = !observed.supervisors().is_empty();
        loop {
            let supervisors = observed.supervisors();
            let mut subscriptions = Vec::new();
            for (seat, address) in &supervisors {
                // For a queued task, any start or end in its batch could be its own.
                let in_queue = seat.number == KEEPER_SEAT && address.task.is_some();
                let bells = [Fifo::StateBell, Fifo::ProgressBell];
                subscriptions.extend(control::subscribe(
                    &self.home,
                    seat,
                    &bells[..1 + usize::from(progress || in_queue)],
                ));
            }
            let mut complete = subscriptions.iter().all(Option::is_some);
            if let Some(stop) =
                stop.filter(|stop| stop.round.is_none_or(|round| round == observed.attempt()))
            {
                for (seat, address) in &supervisors {
                    complete &= self.tell(
                        seat,
                        address,
                        Action::Stop(Termination {
                            kill_after_s: stop.kill_after_s,
                            signal: stop.signal.clone(),
                        }),
                    )?;
                }
            }
            if !supervisors.is_empty() {
                observed = self.observe(scope, &observed.id())?;
            }
            if observed.supervisors() == supervisors {
                let descriptors = subscriptions.into_iter().flatten().collect();
                return Ok(Watch {
                    status: self.describe(&observed)?,
                    was_unfinished,
                    descriptors,
                    complete,
                });
            }
        }
    }

    /// Has a batch skip every task that has not started, so that they can be run elsewhere.
    pub fn drain(&self, scope: &Scope, batch_id: &str) -> Result<()> {
        let supervisors = self.observe(scope, batch_id)?.supervisors();
        supervisors
            .iter()
            .try_for_each(|(seat, address)| self.tell(seat, address, Action::Skip).map(drop))
    }

    /// Returns whether the message is in the FIFO.
    pub(super) fn tell(&self, seat: &Seat, address: &Address, action: Action) -> Result<bool> {
        check_reachable(seat, address)?;
        let fifo = Fifo::Control.connect(&self.home, seat);
        Ok(fifo.and_then(|fifo| control::post(&fifo, address, action)).is_ok())
    }

    /// Binds an idempotency key to a stop. Returns the id that the key stands for, and whether
    /// that stop is still to be sent: it is not if the work has been retried since.
    pub fn claim_stop(
        &self,
        scope: &Scope,
        reference: &str,
        key: &str,
        kill_after_s: Option<f64>,
    ) -> Result<(String, bool)> {
        let observed = self.observe(scope, reference)?;
        let purpose = if matches!(observed, Observed::Batch(_)) {
            Purpose::StopBatch
        } else {
            Purpose::StopRun
        };
        let request = fingerprint(&(reference, kill_after_s));
        // A task's claim names its batch, which is what must exist for the claim to count.
        let id = observed.id();
        let (subject, task) = id.split_at(id.find('/').unwrap_or(id.len()));
        let claimed = Claim::take_key(&self.home, observed.place(), purpose, key, &request)
            .and_then(|claim| match &claim.holder {
                Some(holder) => {
                    Ok((format!("{}{task}", holder.id), holder.attempt == observed.attempt()))
                }
                None => {
                    claim.grant(subject, observed.attempt(), &request).map(|()| (id.clone(), true))
                }
            });
        match claimed {
            // A program that has filled the disk must be stoppable, if only without the key.
            Err(error) if error.code == Code::Storage => Ok((id, true)),
            other => other,
        }
    }
}

pub(super) fn check_reachable(seat: &Seat, address: &Address) -> Result<()> {
    if roster::origin(&seat.keeper) != Origin::OtherMachine {
        return Ok(());
    }
    Err(Error::new(
        Code::TargetUnreachable,
        format!("{} runs on another machine that shares this state directory", address.id),
        "Make this call on that machine.",
    ))
}
