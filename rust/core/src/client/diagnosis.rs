//! What `doctor` tells of this host and of the state directory.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Client;
use crate::Result;
use crate::store::roster::{self, Origin};
use crate::store::troubles::{self, Trouble};
use crate::store::unsupervised::{self, Unsupervised};
use crate::store::{damage, machines, origin};
use crate::sys::hangups::{self, HangUps};
use crate::sys::{channel, daemon, file, host, processes};

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The first part of the ids of this machine's keepers.
    pub machine: &'static str,
    pub is_local_filesystem: bool,
    /// Each with its count of unfinished runs and batches.
    pub other_machines: BTreeMap<String, usize>,
    pub whole_tree: bool,
    pub has_pidfds: bool,
    /// The version that a sandbox would use. 0 is none.
    pub landlock: u8,
    /// Why no sandbox can start here, whatever the version of Landlock.
    pub sandbox_obstacle: Option<&'static str>,
    /// If not, a sandbox reaches only the Unix sockets that `writable` names.
    pub knows_unix_listeners: bool,
    /// None where no FIFO can be made, which a trial run then explains.
    pub hang_ups: Option<HangUps>,
    pub denied_socket_calls: Vec<&'static str>,
    /// Unfinished runs and batches whose pids mean other processes here.
    pub in_other_containers: Vec<String>,
    /// Unfinished runs and batches whose installation has been deleted or replaced.
    pub from_deleted_installations: Vec<String>,
    /// Keepers and runners that have exited, and that pid 1 has not reaped.
    pub zombies: usize,
    pub damage: Vec<String>,
    /// Oldest first.
    pub troubles: Vec<Trouble>,
    /// The last command that `runward-shell` left to plain bash.
    pub unsupervised: Option<Unsupervised>,
}

impl Client {
    /// Reads the whole state directory, and leaves it as it was.
    pub fn diagnose(&self) -> Result<Diagnosis> {
        let (mut in_other_containers, mut from_deleted_installations) = (Vec::new(), Vec::new());
        for (seat, row) in roster::all_unfinished(&self.home)? {
            if row.address.task.is_some() || roster::origin(&seat.keeper) != Origin::ThisBoot {
                continue;
            }
            if !row.shares_our_pids() {
                in_other_containers.push(row.address.id);
            } else if host::has_deleted_executable(row.pid) {
                from_deleted_installations.push(row.address.id);
            }
        }

        Ok(Diagnosis {
            machine: origin::machine_of(host::tag()),
            is_local_filesystem: file::is_on_local_filesystem(self.home.root()),
            other_machines: machines::others(&self.home)?,
            whole_tree: self.keeper_args.whole_tree,
            has_pidfds: self.has_pidfds,
            landlock: crate::sandbox::usable_abi(&host::environment()).0,
            sandbox_obstacle: crate::sandbox::obstacle(),
            knows_unix_listeners: crate::sandbox::knows_unix_listeners(),
            hang_ups: hangups::probe(self.home.root()).ok(),
            denied_socket_calls: channel::denied_calls(),
            in_other_containers,
            from_deleted_installations,
            zombies: processes::count_zombies_of_init(daemon::PROCESS_NAME),
            damage: damage::survey(&self.home)?,
            troubles: troubles::read(&self.home),
            unsupervised: unsupervised::latest(&self.home),
        })
    }

    /// Has the unfinished work of a machine that is gone read `lost`, and returns how much that is.
    pub fn forget_machine(&self, id_or_name: &str) -> Result<usize> {
        machines::forget(&self.home, id_or_name)
    }
}
