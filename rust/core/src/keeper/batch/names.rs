//! A batch's name. Runs and batches share one set of names, which only unfinished work holds.

use crate::error::Code;
use crate::store::claims::Holder;
use crate::store::home::Home;
use crate::store::ledger::{Ledger, Summary};
use crate::store::run;
use crate::{Error, Result};

pub fn is_unfinished(home: &Home, Holder { id, .. }: &Holder) -> Result<bool> {
    if !id.starts_with('b') {
        return Ok(run::read(home, id)?.is_some_and(|attempt| attempt.ended.is_none()));
    }
    Ok(match Summary::stored(home, id)? {
        Some(summary) => !summary.finished,
        None => !Ledger::load(home, id)?.summary.finished,
    })
}

pub fn taken(name: &str, Holder { id, .. }: &Holder) -> Error {
    Error::new(
        Code::Conflict,
        format!("the name {name:?} belongs to {id}, which is unfinished and runs another request"),
        "Stop that first, or choose another name.",
    )
}
