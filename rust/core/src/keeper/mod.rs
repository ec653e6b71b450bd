//! A keeper: the parent of runners, and the one who cleans up when a runner is killed.
//!
//! A client has one keeper for its single runs, and each batch has its own. A keeper exits when
//! its client is gone and its work is done.

mod batch;
mod crew;
mod opening;
mod runs;
mod scheduler;

use crate::error::{Code, Context};
use crate::protocol::{Report, Site, ToKeeper, VERSION};
use crate::sys::daemon;
use crate::{Error, Result};

/// The `keeper` mode of the executable. The first message decides which kind it becomes.
pub fn main(site: &str) -> Result<()> {
    daemon::detach().doing("start a keeper")?;
    let (client, owner) = daemon::take_lifelines().doing("start a keeper")?;
    let site = serde_json::from_str::<Site>(site).ok().filter(|site| site.version == VERSION);
    let crew = site.ok_or_else(upgraded).and_then(|site| crew::Crew::assemble(site, owner));
    let Some(first) = client.receive::<ToKeeper>() else { return Ok(()) };
    match (crew, first.message) {
        (Ok(crew), ToKeeper::Open(opening)) => batch::keep(crew, client, &opening, first.body),
        (Ok(crew), _) => runs::keep(crew, client, first.descriptors),
        (Err(error), _) => {
            let asker = first.descriptors.into_iter().next().map_or(client, Into::into);
            asker.send(&Report::Refused(error)).doing("answer the client")
        }
    }
}

fn upgraded() -> Error {
    Error::new(
        Code::Unsupported,
        format!("runward {VERSION} was installed after this process loaded another version"),
        "Restart this process. Its runs are not affected.",
    )
}
