//! Checking a new batch and making it visible, or reopening a finished one for a retry.

use std::fs::{self, File};
use std::path::Path;

use super::runners::Runners;
use super::scheduler::Scheduler;
use crate::error::{Code, Context};
use crate::protocol::Opening;
use crate::status::Tally;
use crate::store::address::{Address, KEEPER_SEAT};
use crate::store::claims::{Claim, Purpose};
use crate::store::ledger::{Ledger, Summary};
use crate::store::plan::{self, Plan};
use crate::store::record::{self, Event, Line};
use crate::store::roster::{Activity, Row};
use crate::store::{index, run, sealed};
use crate::sys::file::{self, Exclusive};
use crate::{Error, Result};

/// A round of a batch, ready to run.
pub struct Round {
    pub plan: Plan,
    pub scheduler: Scheduler,
    /// The attempt with which each task begins this round.
    pub attempts: Vec<u32>,
    pub summary: Summary,
    pub summary_file: File,
    pub journal: File,
}

pub enum Opened {
    Round(Box<Round>),
    /// The request has been carried out before, on this batch.
    Already(String),
}

pub fn open(runners: &Runners, opening: &Opening) -> Result<Opened> {
    let Some(draft) = &opening.draft else { return reopen(runners, opening) };
    let directory = runners.home.batch(&opening.batch_id);
    let draft = directory.0.join(draft);
    let opened = create(runners, opening, &draft);
    if !matches!(opened, Ok(Opened::Round(_))) {
        let _ = match run::is_stored(&runners.home, &opening.batch_id) {
            true => fs::remove_file(draft),
            false => fs::remove_dir_all(&directory.0),
        };
    }
    opened
}

fn create(runners: &Runners, opening: &Opening, draft: &Path) -> Result<Opened> {
    let Opening { batch_id, place, key, .. } = opening;
    let (home, directory) = (&runners.home, runners.home.batch(batch_id));
    let plan = Plan::load(draft)?;
    let edges = plan.edges(draft)?;
    if let Some(task) = Scheduler::find_cycle(plan.header.total, &edges) {
        let spec = plan::read_task(&File::open(draft).at("open", draft)?, task, plan.line(task))?;
        return Err(Error::invalid(
            format!("task {:?} is on a cycle of dependencies", spec.name.unwrap_or_default()),
            "Remove one `depends_on` of the cycle.",
        ));
    }
    let request = &plan.header.request;
    let key = key
        .as_ref()
        .map(|key| Claim::take_key(home, place, Purpose::StartBatch, key, request))
        .transpose()?;
    if let Some(holder) = key.as_ref().and_then(|claim| claim.holder.as_ref()) {
        return Ok(Opened::Already(holder.id.clone()));
    }
    // A link fails if the name is taken, so a request that was sent twice makes one plan.
    let _ = fs::hard_link(draft, directory.plan()).or_else(|cause| match cause.kind() {
        std::io::ErrorKind::AlreadyExists => Ok(()),
        _ => fs::rename(draft, directory.plan()),
    });
    let _lock = lock(&directory.plan())?;
    let _ = fs::remove_file(draft);
    if run::is_stored(home, batch_id) {
        return Ok(Opened::Already(batch_id.clone()));
    }
    key.iter().try_for_each(|claim| claim.grant(batch_id, 1, request))?;
    index::Writer::default().add(home, &place.workspace, batch_id, crate::status::now_us())?;
    // The journal is what makes the batch visible, so it appears with its first line in it.
    let unseen = directory.journal().with_extension("new");
    let round = begin(runners, Ledger::blank(batch_id, plan), edges, &unseen)?;
    fs::rename(&unseen, directory.journal()).at("create", &directory.journal())?;
    Ok(round)
}

fn reopen(runners: &Runners, opening: &Opening) -> Result<Opened> {
    let Opening { batch_id, place, key, .. } = opening;
    let (home, directory) = (&runners.home, runners.home.batch(batch_id));
    let key = key
        .as_ref()
        .map(|key| Claim::take_key(home, place, Purpose::Retry, key, batch_id))
        .transpose()?;
    let _lock = lock(&directory.plan())?;
    let ledger = Ledger::load(home, batch_id)?;
    let Summary { round, finished, counts, .. } = ledger.summary;
    if key
        .as_ref()
        .and_then(|claim| claim.holder.as_ref())
        .is_some_and(|holder| holder.attempt <= round)
    {
        return Ok(Opened::Already(batch_id.clone()));
    }
    if !finished {
        let message = format!("{batch_id} is not finished, so it cannot be retried");
        return Err(Error::new(Code::Conflict, message, "Wait for it, or stop it first."));
    }
    let nothing_to_do = counts.succeeded == ledger.plan.header.total;
    key.iter()
        .try_for_each(|claim| claim.grant(batch_id, round + u32::from(!nothing_to_do), batch_id))?;
    if nothing_to_do {
        return Ok(Opened::Already(batch_id.clone()));
    }
    let edges = ledger.plan.edges(&directory.plan())?;
    begin(runners, ledger, edges, &directory.journal())
}

fn lock(plan: &Path) -> Result<Exclusive> {
    file::private().open(plan).and_then(Exclusive::wait_for).at("lock", plan)
}

fn begin(
    runners: &Runners,
    mut ledger: Ledger,
    edges: Vec<(u32, u32)>,
    journal_path: &Path,
) -> Result<Opened> {
    let directory = runners.home.batch(&ledger.batch_id);
    let round = ledger.summary.round + 1;
    let event = Event::Opened {
        keeper: runners.seat.keeper.clone(),
        keeper_pid: std::process::id() as i32,
    };
    ledger.apply_to_batch(round, event.clone());
    let Ledger { batch_id, mut plan, summary, entries, .. } = ledger;
    plan.forget_names();

    let address = Address { id: batch_id, task: None, attempt: round };
    runners
        .roster
        .write(KEEPER_SEAT, &Row::new(Activity::Keeping, address, &plan.header.place.workspace))?;
    file::make_directory(&directory.output()).at("create", &directory.output())?;
    let summary_path = directory.summary();
    let summary_file =
        file::private().create(true).open(&summary_path).at("create", &summary_path)?;
    sealed::write(&summary_file, &summary).at("write", &summary_path)?;
    let journal =
        file::private().append(true).create(true).open(journal_path).at("open", journal_path)?;
    record::append(&journal, &[Line { task: None, attempt: round, event }])
        .at("write", journal_path)?;

    let succeeded = |task: u32| entries[task as usize].tally == Tally::Succeeded;
    let scheduler = Scheduler::new(plan.header.total, edges, succeeded);
    let attempts = entries.iter().map(|entry| entry.attempt).collect();
    Ok(Opened::Round(Box::new(Round { plan, scheduler, attempts, summary, summary_file, journal })))
}
