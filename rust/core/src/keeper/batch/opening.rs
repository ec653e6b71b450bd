//! Checking a new batch and making it visible, or reopening a finished one for a retry.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use serde_json::value::RawValue;

use super::round::Round;
use super::scheduler::Scheduler;
use crate::error::{Code, Context, if_present};
use crate::ids::Place;
use crate::protocol::Opening;
use crate::spec::{self, BatchOptions};
use crate::store::address::Address;
use crate::store::claims::{Claim, Purpose};
use crate::store::home::Home;
use crate::store::ledger::{Ledger, Summary};
use crate::store::plan::{self, Header, Plan};
use crate::store::record::{self, Event, Line};
use crate::store::roster::{Activity, Row};
use crate::store::{index, run};
use crate::sys::file::{self, Exclusive};
use crate::{Error, Result};

/// Puts a round's row into a roster, and returns the id and the pid of the keeper that has it.
pub type TakeSeat<'a> = &'a dyn Fn(&Row) -> Result<(String, i32)>;

pub enum Opened {
    Round(Box<Round>),
    /// The request has been carried out before, on this batch.
    Already(String),
}

pub fn open(home: &Home, opening: &Opening, take_seat: TakeSeat) -> Result<Opened> {
    let Some(draft) = &opening.draft else { return reopen(home, opening, take_seat) };
    let directory = home.batch(&opening.batch_id);
    let draft = directory.0.join(draft);
    let opened = create(home, opening, &draft, take_seat);
    if !matches!(opened, Ok(Opened::Round(_))) {
        let _ = match run::is_stored(home, &opening.batch_id) {
            true => fs::remove_file(draft),
            false => fs::remove_dir_all(&directory.0),
        };
    }
    opened
}

/// Refuses what a start would of `tasks`, a JSON array. Its plan is written to `scratch`.
pub fn check_tasks(tasks: &str, scratch: &Path) -> Result<()> {
    let tasks: Vec<&RawValue> = serde_json::from_str(tasks)
        .map_err(|cause| Error::invalid(cause.to_string(), "Give a list of tasks."))?;
    spec::check_tasks(&tasks)?;

    let place = Place { workspace: String::new(), account: None };
    plan::write(scratch, &Header::describe(place, BatchOptions::default(), &tasks), &tasks)?;
    load_checked(scratch).map(drop)
}

/// A plan whose names and dependencies are in order, and its edges.
fn load_checked(draft: &Path) -> Result<(Plan, Vec<(u32, u32)>)> {
    let plan = Plan::load(draft)?;
    let edges = plan.edges(draft)?;
    if let Some(task) = Scheduler::find_cycle(plan.header.total, &edges) {
        let spec = plan::read_task(&File::open(draft).at("open", draft)?, task, plan.line(task))?;
        return Err(Error::invalid(
            format!("task {:?} is on a cycle of dependencies", spec.name.unwrap_or_default()),
            "Remove one `depends_on` of the cycle.",
        ));
    }
    Ok((plan, edges))
}

fn create(home: &Home, opening: &Opening, draft: &Path, take_seat: TakeSeat) -> Result<Opened> {
    let Opening { batch_id, place, key, .. } = opening;
    let directory = home.batch(batch_id);
    let (plan, edges) = load_checked(draft)?;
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
    // A keeper that died here has left a first line, and a second would read as a retry.
    if_present(fs::remove_file(&unseen)).at("remove", &unseen)?;
    let round = begin(home, Ledger::blank(batch_id, plan), edges, &unseen, take_seat)?;
    fs::rename(&unseen, directory.journal()).at("create", &directory.journal())?;
    Ok(round)
}

fn reopen(home: &Home, opening: &Opening, take_seat: TakeSeat) -> Result<Opened> {
    let Opening { batch_id, place, key, .. } = opening;
    let directory = home.batch(batch_id);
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
    begin(home, ledger, edges, &directory.journal(), take_seat)
}

fn lock(plan: &Path) -> Result<Exclusive> {
    file::private().open(plan).and_then(Exclusive::wait_for).at("lock", plan)
}

fn begin(
    home: &Home,
    mut ledger: Ledger,
    edges: Vec<(u32, u32)>,
    journal_path: &Path,
    take_seat: TakeSeat,
) -> Result<Opened> {
    let number = ledger.summary.round + 1;
    let address = Address { id: ledger.batch_id.clone(), task: None, attempt: number };
    let row = Row::new(Activity::Keeping, address, &ledger.plan.header.place.workspace);
    let (keeper, keeper_pid) = take_seat(&row)?;
    let event = Event::Opened { keeper, keeper_pid };
    ledger.apply_to_batch(number, event.clone());

    let output = home.batch(&ledger.batch_id).output();
    file::make_directory(&output).at("create", &output)?;
    let journal =
        file::private().append(true).create(true).open(journal_path).at("open", journal_path)?;
    let (mut round, _) = Round::new(home, ledger, edges, journal, &BTreeMap::new())?;

    record::append(&round.journal, &[Line { task: None, attempt: number, event }])
        .at("write", journal_path)?;
    // Not before the line, or it could speak of a round that never opens. Without it, readers
    // go by the journal.
    let _ = round.publish();
    Ok(Opened::Round(Box::new(round)))
}
