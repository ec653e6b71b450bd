//! Handing a run to a runner, or a batch to a keeper.

use std::os::fd::{AsFd, BorrowedFd};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::observe::Observed;
use super::pool::{Followed, Link};
use super::{Client, lock};
use crate::error::{Code, Context};
use crate::ids::{self, Place, Scope};
use crate::protocol::{Job, Opening, Report, ToKeeper, ToRunner};
use crate::spec::{self, BatchOptions, Lifetime, MAX_TASKS, RunSpec};
use crate::store::address::Address;
use crate::store::control::{Action, Termination};
use crate::store::plan::{self, Header};
use crate::sys::file;
use crate::{Error, Result};

/// The caller chooses the id, so that sending a request again can never make a second run.
#[derive(Deserialize)]
pub struct RunRequest {
    pub id: String,
    pub key: Option<String>,
    #[serde(with = "spec::RequestedSpec")]
    pub spec: RunSpec,
    /// As for a [`BatchRequest`].
    #[serde(default)]
    pub spool: bool,
}

#[derive(Deserialize)]
pub struct BatchRequest<'a> {
    pub id: String,
    pub key: Option<String>,
    #[serde(with = "spec::RequestedOptions")]
    pub options: BatchOptions,
    /// Each a [`RunSpec`] on one line. They are copied to the plan unparsed.
    #[serde(borrow)]
    pub tasks: Vec<&'a RawValue>,
    /// For this round alone.
    pub lifetime: Option<Lifetime>,
    /// Keep an uncapped copy of output that outgrows its cap, for a foreground reader.
    #[serde(default)]
    pub spool: bool,
}

#[derive(Deserialize)]
pub struct RetryRequest {
    pub id: String,
    pub key: Option<String>,
    /// None keeps the batch's own.
    pub lifetime: Option<Lifetime>,
    #[serde(default)]
    pub spool: bool,
}

/// A request that has been sent. Its descriptor turns readable when the answer is there.
/// Dropping it withdraws nothing.
pub struct Pending {
    link: Link,
    /// The pool that the runner returns to. None for a batch's keeper.
    generation: Option<u64>,
    /// The run that was asked for.
    asked: Option<(String, Place)>,
    /// Its runner is then idle only once the caller has read all the output.
    in_foreground: bool,
}

impl Pending {
    fn new(link: Link, generation: Option<u64>) -> Self {
        Self { link, generation, asked: None, in_foreground: false }
    }
}

impl AsFd for Pending {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.channel.as_fd()
    }
}

fn check_id(kind: char, id: &str) -> Result<()> {
    ids::is_id(kind, id)
        .then_some(())
        .ok_or_else(|| Error::invalid(format!("{id:?} is not a new id"), ""))
}

impl Client {
    /// `foreground` is empty, or standard input and the two pipes that get all output.
    pub fn submit_run(
        &self,
        scope: &Scope,
        request: RunRequest,
        environment: &[u8],
        foreground: &[BorrowedFd],
    ) -> Result<Pending> {
        let RunRequest { id, key, spec, spool } = request;
        check_id('r', &id)?;
        let asked = Some((id.clone(), scope.place.clone()));
        // With a key or a name, the request may turn out to stand for another run.
        let is_new = key.is_none() && spec.name.is_none();
        let (link, generation) = self.lease(is_new.then_some(&id))?;
        let order = ToRunner::Run(Box::new(Job {
            run_id: id,
            place: scope.place.clone(),
            key,
            spec,
            spool,
        }));
        if let Err(cause) = link.channel.send_with(&order, environment, foreground) {
            // A runner that is gone has left its reason, or silence, for `answer` to read.
            use std::io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
            if !matches!(cause.kind(), BrokenPipe | ConnectionReset | WouldBlock) {
                return Err(Error::system("reach a runner", &cause));
            }
            link.channel.hang_up();
        }
        lock(&self.pool).suggest_pruning();
        Ok(Pending {
            link,
            generation: Some(generation),
            asked,
            in_foreground: !foreground.is_empty(),
        })
    }

    pub fn submit_batch(
        &self,
        scope: &Scope,
        request: BatchRequest,
        environment: &[u8],
    ) -> Result<Pending> {
        let BatchRequest { id, key, options, tasks, lifetime, spool } = request;
        check_id('b', &id)?;
        if tasks.len() > MAX_TASKS {
            return Err(Error::new(
                Code::LimitExceeded,
                format!("a batch has at most {MAX_TASKS} tasks"),
                "Split it.",
            ));
        }
        spec::check_tasks(&tasks)?;
        let keeper = self.launch_keeper()?;
        let directory = self.home.batch(&id).0;
        let draft = format!("plan.{}", ids::random_hex()?);
        let header = Header::describe(scope.place.clone(), options, &tasks);
        file::make_directory(&directory).at("create", &directory)?;
        plan::write(&directory.join(&draft), &header, &tasks).inspect_err(|_| {
            let _ = std::fs::remove_file(directory.join(&draft));
            let _ = std::fs::remove_dir(&directory);
        })?;
        let opening =
            Opening { batch_id: id, draft: Some(draft), place: header.place, key, lifetime, spool };
        open(keeper, opening, environment)
    }

    pub fn submit_retry(
        &self,
        scope: &Scope,
        request: RetryRequest,
        environment: &[u8],
    ) -> Result<Pending> {
        let RetryRequest { id, key, lifetime, spool } = request;
        let Observed::Batch(batch) = self.observe(scope, &id)? else {
            return Err(Error::invalid(
                format!("{id} is not a batch"),
                "Only a whole batch can be retried.",
            ));
        };
        let opening = Opening {
            batch_id: batch.id,
            draft: None,
            place: batch.header.place,
            key,
            lifetime,
            spool,
        };
        open(self.launch_keeper()?, opening, environment)
    }

    /// The id of the work. None if the other side died without saying: send the request again.
    pub fn answer(&self, mut pending: Pending) -> Result<Option<String>> {
        let report = pending.link.channel.receive().map(|frame| frame.message);
        let answer = match (report, pending.asked.take()) {
            (Some(Report::Taken(seat)), Some((id, place))) => {
                pending.link.run =
                    (!pending.in_foreground).then(|| Followed { id: id.clone(), place, seat });
                Ok(Some(id))
            }
            (Some(Report::Accepted(id)), _) => Ok(Some(id)),
            (Some(Report::Refused(error)), _) => Err(error),
            _ => {
                self.give_up_on(pending);
                return Ok(None);
            }
        };

        self.release(pending);
        answer
    }

    /// A short cut for a run that this client has just started: the result turns readable when
    /// the run is over or its runner has died, with no look at the store. [`Client::unfollow`] it.
    pub fn follow(&self, scope: &Scope, run_id: &str) -> Option<Pending> {
        let mut pool = lock(&self.pool);
        let link = pool.take_running(scope, run_id)?;
        Some(Pending::new(link, Some(pool.generation)))
    }

    /// Sends a stop to a run that is being followed, and returns whether it got there.
    pub fn send_stop(&self, followed: &Pending, kill_after_s: Option<f64>) -> Result<bool> {
        let Some(Followed { id, seat, .. }) = &followed.link.run else { return Ok(false) };
        let address = Address { id: id.clone(), task: None, attempt: 1 };
        self.tell(seat, &address, Action::Stop(Termination { kill_after_s, signal: None }))
    }

    /// If it has turned readable, gives the run's final status as JSON, unless the runner has died.
    pub fn unfollow(&self, mut followed: Pending, is_readable: bool) -> Option<String> {
        let status = if is_readable { followed.link.hear_idle()? } else { Vec::new() };
        self.release(followed);
        String::from_utf8(status).ok().filter(|status| !status.is_empty())
    }

    fn release(&self, pending: Pending) {
        if let Some(generation) = pending.generation {
            lock(&self.pool).keep(pending.link, generation);
        }
    }

    /// For a runner that is dead or frozen. The next request goes to a new keeper.
    pub fn give_up_on(&self, pending: Pending) {
        let mut pool = lock(&self.pool);
        if pending.generation == Some(pool.generation) {
            pool.release_all();
        }
    }
}

fn open(keeper: Link, opening: Opening, environment: &[u8]) -> Result<Pending> {
    // A keeper that has died shows as a missing answer.
    let _ = keeper.channel.send_with(&ToKeeper::Open(opening), environment, &[]);
    Ok(Pending::new(keeper, None))
}
