//! How the store names a piece of work, and the process that answers for it.

use serde::{Deserialize, Serialize};

/// One attempt of one run or task, or one round of a batch. Runners are reused, so a message
/// that names anything other than the present work is dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<u32>,
    pub attempt: u32,
}

pub const KEEPER_SEAT: u32 = 0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub keeper: String,
    pub number: u32,
}

impl Seat {
    pub fn of_keeper(keeper: &str) -> Self {
        Self { keeper: keeper.to_owned(), number: KEEPER_SEAT }
    }
}
