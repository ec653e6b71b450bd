//! Work that another machine, or an earlier container, left in this state directory.

use std::collections::BTreeMap;
use std::fs;

use super::home::{Home, open_creating};
use super::origin::{self, Liveness, Origin, forgotten_mark, machine_of};
use super::roster::{self, Roster};
use crate::error::{Code, Context, if_present};
use crate::sys::{file, host};
use crate::{Error, Result};

/// Whether a keeper's work counts as unfinished for no better reason than that we cannot tell.
pub fn is_unconfirmed(home: &Home, keeper: &str) -> Result<bool> {
    if origin::liveness(home, keeper) != Liveness::Presumed {
        return Ok(false);
    }
    Roster::open(home, keeper)?.map_or(Ok(true), |roster| Ok(!roster.is_locked(None)?))
}

pub fn how_to_forget(keeper: &str) -> String {
    format!("If that machine is gone for good, run `runward forget {}`.", machine_of(keeper))
}

/// The other machines that have unfinished work here, each with how many runs and batches.
pub fn others(home: &Home) -> Result<BTreeMap<String, usize>> {
    let mut machines = BTreeMap::new();
    for (seat, row) in roster::all_unfinished(home)? {
        if origin::origin(&seat.keeper) == Origin::OtherMachine && row.address.task.is_none() {
            *machines.entry(machine_of(&seat.keeper).to_owned()).or_default() += 1;
        }
    }
    Ok(machines)
}

/// Declares a machine gone, by its id or its `RUNWARD_MACHINE`, so that its unfinished work reads
/// `lost`. Returns how many runs and batches that is. What it starts later counts as usual.
pub fn forget(home: &Home, id_or_name: &str) -> Result<usize> {
    let mut keepers = roster::keepers(home)?;
    let named = host::machine_id(id_or_name.as_bytes());
    let is_id = origin::is_real_machine(id_or_name);
    let is_known_name = keepers.iter().any(|keeper| machine_of(keeper) == named);
    let machine = if is_id && !is_known_name { id_or_name } else { &named };
    if machine == machine_of(host::tag()) {
        let hint = "Stop its work instead. What an earlier boot left is lost already.";
        return Err(Error::invalid(format!("{id_or_name} is this machine"), hint));
    }
    if !is_id && !is_known_name {
        let message = format!("no machine is known as {id_or_name:?}");
        return Err(Error::new(Code::NotFound, message, "`runward doctor` lists their ids."));
    }

    keepers.retain(|keeper| machine_of(keeper) == machine);
    for keeper in &keepers {
        if Roster::open(home, keeper)?.map_or(Ok(false), |roster| roster.is_locked(None))? {
            let message = format!("machine {machine} is alive: a process of it holds a lock here");
            return Err(Error::new(Code::Conflict, message, "Stop its work on that machine."));
        }
    }

    let unfinished = others(home)?.remove(machine).unwrap_or(0);
    open_creating(file::private().create(true), &forgotten_mark(home, machine))?;
    for directory in keepers.iter().map(|keeper| home.live().join(keeper)) {
        if_present(fs::remove_dir_all(&directory)).at("remove", &directory)?;
    }
    Ok(unfinished)
}
