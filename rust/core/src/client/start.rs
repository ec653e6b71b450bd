//! Handing a run to a runner, or a batch to a keeper, again and again until one answers.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::draft::{BatchRequest, RetryRequest, check_id};
use super::pool::{Followed, Link};
use super::step::{Operation, Step, has_passed, parse};
use super::{Client, lock};
use crate::error::{Code, Context};
use crate::ids::{self, Scope};
use crate::os_text::OsText;
use crate::protocol::{Job, Opening, Report, ToKeeper, ToRunner};
use crate::spec::{self, RunSpec};
use crate::store::address::Address;
use crate::sys::channel::MAX_DESCRIPTORS;
use crate::sys::poll::{self, Poll};
use crate::sys::staging;
use crate::{Error, Result};

const ATTEMPTS: u32 = 5;
/// How long a runner may leave a request unanswered before we take it for frozen.
const PATIENCE: Duration = Duration::from_secs(3);
const BRIEF_PATIENCE: Duration = Duration::from_millis(250);

/// The caller chooses the id, so that sending a request again can never make a second run.
#[derive(Deserialize)]
pub struct RunRequest {
    pub id: String,
    pub key: Option<String>,
    #[serde(with = "spec::RequestedSpec")]
    pub spec: RunSpec,
    /// As for a batch.
    #[serde(default)]
    pub spool: bool,
}

enum Order {
    Run {
        job: Box<Job>,
        descriptors: Vec<OwnedFd>,
    },
    /// A [`BatchRequest`], which takes long to parse.
    Batch(String, Option<File>),
    Retry(Box<RetryRequest>),
}

/// Its reply is the id of the work.
pub struct Start {
    scope: Scope,
    order: Order,
    environment: Vec<u8>,
    attempts: u32,
    /// Turns readable when the answer to the last attempt is there.
    awaited: Option<Link>,
    deadline: Option<Instant>,
    may_be_slow: bool,
}

impl Start {
    /// `foreground` is empty, or standard input, the two pipes that get all output, and any that
    /// the program is to have by the same numbers. `input` is the spec's, spared the way through JSON.
    pub fn run(
        scope: Scope,
        request: RunRequest,
        environment: Vec<u8>,
        foreground: &[BorrowedFd],
        input: Option<&[u8]>,
    ) -> Result<Self> {
        let RunRequest { id, key, mut spec, spool } = request;
        check_id('r', &id)?;
        if foreground.len() > MAX_DESCRIPTORS - 3 {
            let message = format!("a run inherits at most {} open files", MAX_DESCRIPTORS - 3);
            return Err(Error::new(Code::LimitExceeded, message, "Close those it does not need."));
        }
        let passed = foreground.iter().skip(3).map(AsRawFd::as_raw_fd).collect();
        let copies = foreground.iter().map(BorrowedFd::try_clone_to_owned);
        let mut descriptors =
            copies.collect::<io::Result<Vec<_>>>().doing("pass on a descriptor")?;

        let staged = input.and_then(staging::stage);
        let has_staged_input = staged.is_some();
        descriptors.extend(staged.map(OwnedFd::from));
        if let Some(input) = input {
            spec.input =
                Some(OsText(match (has_staged_input, key.is_some() || spec.name.is_some()) {
                    (false, _) => input.to_vec(),
                    (true, true) => Sha256::digest(input).to_vec(),
                    (true, false) => Vec::new(),
                }));
        }

        let place = scope.place.clone();
        let job = Box::new(Job { run_id: id, place, key, spec, spool, passed, has_staged_input });
        Ok(Self::new(scope, Order::Run { job, descriptors }, environment))
    }

    pub fn batch(scope: Scope, request: String, environment: Vec<u8>, tasks: Option<File>) -> Self {
        Self::new(scope, Order::Batch(request, tasks), environment)
    }

    pub fn retry(scope: Scope, mut request: RetryRequest, environment: Vec<u8>) -> Result<Self> {
        // A key of our own makes it safe to send the request again if the keeper dies.
        request.key.get_or_insert(ids::random_hex()? + &ids::random_hex()?);
        Ok(Self::new(scope, Order::Retry(Box::new(request)), environment))
    }

    fn new(scope: Scope, order: Order, environment: Vec<u8>) -> Self {
        let (awaited, deadline) = (None, None);
        Self { scope, order, environment, attempts: 0, awaited, deadline, may_be_slow: false }
    }

    /// The id of the work. None if the other side is dead or frozen.
    fn answer(&self, client: &Client, mut link: Link, is_there: bool) -> Result<Option<String>> {
        let report = if is_there { link.channel.receive() } else { None };
        let answer = match (report.map(|frame| frame.message), &self.order) {
            (Some(Report::Taken(seat)), Order::Run { job, .. }) => {
                let address = Address { id: job.run_id.clone(), task: None, attempt: 1 };
                let stores_output = job.spec.max_output_bytes() > 0;
                link.run =
                    Some(Followed { address, place: job.place.clone(), seat, stores_output });
                Ok(Some(job.run_id.clone()))
            }
            (Some(Report::Accepted(id)), _) => Ok(Some(id)),
            (Some(Report::Refused(error)), _) => Err(error),
            _ => {
                lock(&client.pool).give_up_on(link);
                return Ok(None);
            }
        };

        lock(&client.pool).keep(link);
        answer
    }
}

impl Operation for Start {
    fn step(&mut self, client: &Client) -> Result<Step> {
        if let Some(link) = self.awaited.take() {
            let is_there = poll::is_readable(&link.channel);
            if !is_there && !has_passed(self.deadline) {
                return Ok(Step::sleep(&[&self.awaited.insert(link).channel], self.deadline));
            }
            if let Some(id) = self.answer(client, link, is_there)? {
                return Ok(Step::Done(id));
            }
        }
        if self.attempts == ATTEMPTS {
            let message = format!("no runner answered in {ATTEMPTS} attempts");
            let hint = "Check RUNWARD_HOME and the process limits with `runward doctor`.";
            return Err(Error::new(Code::Storage, message, hint));
        }

        let is_run = matches!(self.order, Order::Run { .. });
        self.may_be_slow = !self.may_be_slow && !is_run;
        if self.may_be_slow {
            return Ok(Step::Slow);
        }

        let (scope, environment) = (&self.scope, &self.environment);
        let link = match &self.order {
            Order::Run { job, descriptors } => client.submit_run(job, environment, descriptors),
            Order::Batch(request, tasks) => {
                let mut request: BatchRequest = parse(request)?;
                request.task_file = tasks.as_ref();
                client.submit_batch(scope, request, environment)
            }
            Order::Retry(request) => client.submit_retry(scope, (**request).clone(), environment),
        }?;
        // On a machine that is merely slow, ever more runners would not help.
        self.deadline = is_run.then(|| Instant::now() + PATIENCE * (1 << self.attempts));
        self.attempts += 1;
        Ok(Step::sleep(&[&self.awaited.insert(link).channel], self.deadline))
    }

    /// An interrupted caller may want to stop the work, so this blocks until it can be found.
    fn close(&mut self, client: &Client) {
        let Some(link) = self.awaited.take() else { return };
        // A large plan takes its keeper seconds, which is too long to hold up an event loop.
        let is_run = matches!(self.order, Order::Run { .. });
        let deadline = Some(Instant::now() + if is_run { PATIENCE } else { BRIEF_PATIENCE });
        let mut is_there = false;
        while !is_there && !has_passed(deadline) {
            let mut poll = Poll::new();
            poll.readable((), &link.channel);
            is_there = poll.wait(deadline).next().is_some();
        }
        // Nobody is left to hear of a refusal.
        let _ = self.answer(client, link, is_there);
    }
}

impl Client {
    fn submit_run(&self, job: &Job, environment: &[u8], descriptors: &[OwnedFd]) -> Result<Link> {
        // With a key or a name, the request may turn out to stand for another run.
        let is_new = job.key.is_none() && job.spec.name.is_none();
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let link = if job.spec.restarts() {
            self.lease_for_service(job, environment, &descriptors)?
        } else {
            self.lease(is_new.then_some(&job.run_id))?
        };
        let order = ToRunner::Run(Box::new(job.clone()));
        if let Err(cause) = link.channel.send_with(&order, environment, &descriptors) {
            // A runner that is gone has left its reason, or silence, as its answer.
            use std::io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
            if !matches!(cause.kind(), BrokenPipe | ConnectionReset | WouldBlock) {
                return Err(Error::system("reach a runner", &cause));
            }
            link.channel.hang_up();
        }
        lock(&self.pool).suggest_pruning();
        Ok(link)
    }

    fn submit_batch(
        &self,
        scope: &Scope,
        request: BatchRequest,
        environment: &[u8],
    ) -> Result<Link> {
        let survey = request.check()?;
        let keeper = self.launch_keeper()?;
        let opening = request.write_draft(survey, &self.home, &scope.place, None)?;
        open(keeper, opening, environment)
    }

    fn submit_retry(
        &self,
        scope: &Scope,
        mut request: RetryRequest,
        environment: &[u8],
    ) -> Result<Link> {
        let (batch, task) = self.observe_batch_of(scope, &request.id)?;
        if let Some((_, name)) = request.id.split_once('/').filter(|_| task.is_some()) {
            request.only = Some(vec![name.to_owned()]);
        }
        let opening = RetryRequest { id: batch.id, ..request }.into_opening(batch.header.place);
        open(self.launch_keeper()?, opening, environment)
    }
}

fn open(keeper: Link, opening: Opening, environment: &[u8]) -> Result<Link> {
    // A keeper that has died shows as a missing answer.
    let _ = keeper.channel.send_with(&ToKeeper::Open(Box::new(opening)), environment, &[]);
    Ok(keeper)
}
