//! Removing finished work and unused sessions: oldest first, and output before statuses.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::claims::Claim;
use super::home::{Home, names_in};
use super::ledger::{Ledger, Summary};
use super::roster::{self, Roster};
use super::sessions::{self, SessionFile};
use super::{index, news, origin, run};
use crate::error::{Context, if_present};
use crate::sys::file::{self, Exclusive};
use crate::{Result, ids};

pub const INTERVAL: Duration = Duration::from_secs(600);
const MAX_WARNINGS: usize = 20;
const DAY_S: f64 = 86_400.0;
const TOMBSTONE_LIFE_S: f64 = 365.0 * DAY_S;
/// A disk is nearly full when less than a twentieth of it is free, and less than this.
const AMPLE_FREE_BYTES: u64 = 5 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub older_than_s: f64,
    pub max_bytes: u64,
    /// Statuses, keys and sessions younger than this stay, whatever the other two say. Nor does
    /// `max_bytes` take younger output, unless the disk is nearly full.
    pub keep_status_s: f64,
    pub dry_run: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            older_than_s: 14.0 * DAY_S,
            max_bytes: 5 << 30,
            keep_status_s: DAY_S,
            dry_run: false,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Pruned {
    pub removed: u32,
    pub outputs_removed: u32,
    pub sessions_removed: u32,
    /// Sandboxes' caches and lasting temporary directories. Their bytes are not counted.
    pub caches_removed: u32,
    pub freed_bytes: u64,
    pub remaining_bytes: u64,
    /// What was left because it could not be read or removed, up to [`MAX_WARNINGS`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Pruned {
    /// Turns the failure of one item into a warning, so that the rest are still pruned.
    fn tolerate<T: Default>(&mut self, result: Result<T>) -> Result<T> {
        let error = match result {
            Err(error) if error.is_damage() => error,
            other => return other,
        };
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&error.message) {
            self.warnings.push(error.message);
        } else if self.warnings.len() == MAX_WARNINGS {
            self.warnings.push("more was left: `runward doctor` counts it".to_owned());
        }
        Ok(T::default())
    }
}

/// The files of one run or batch.
#[derive(Default)]
struct Item {
    id: String,
    touched: Option<SystemTime>,
    outputs: Vec<PathBuf>,
    output_bytes: u64,
    other_bytes: u64,
    /// Leftovers that it kept are still running. A stop and `down` find them through its status.
    has_leftovers: bool,
    removed: bool,
}

impl Item {
    fn count(&mut self, path: PathBuf, is_output: bool) {
        let Ok(metadata) = fs::symlink_metadata(&path) else { return };
        self.touched = self.touched.max(metadata.modified().ok());
        if is_output {
            self.output_bytes += metadata.blocks() * 512;
            self.outputs.push(path);
        } else {
            self.other_bytes += metadata.blocks() * 512;
        }
    }
}

fn age_s(time: Option<SystemTime>) -> f64 {
    time.and_then(|time| time.elapsed().ok()).map_or(0.0, |age| age.as_secs_f64())
}

fn file_age_s(path: &Path) -> f64 {
    age_s(fs::symlink_metadata(path).and_then(|metadata| metadata.modified()).ok())
}

/// Whether it is time to prune. A true answer is given to one caller an interval, near enough.
pub(crate) fn take_turn(home: &Home) -> bool {
    let stamp = home.root().join("pruned");
    let since = if stamp.exists() { stamp.clone() } else { home.root().join("format") };
    file_age_s(&since) > INTERVAL.as_secs_f64()
        && file::private()
            .create(true)
            .open(stamp)
            .and_then(|stamp| stamp.set_modified(SystemTime::now()))
            .is_ok()
}

pub fn prune(home: &Home, policy: &Policy) -> Result<Pruned> {
    let mut pruned = Pruned::default();
    let mut items = survey(home, &mut pruned)?;
    pruned.remaining_bytes = items.iter().map(|item| item.output_bytes + item.other_bytes).sum();
    let sessions = prune_sessions(home, policy, &mut pruned);
    pruned.tolerate(sessions)?;
    let total = pruned.remaining_bytes + pruned.freed_bytes;
    let lacking_bytes = lacking_bytes(home);

    // By age, then output for size, then statuses for size.
    for (by_age, statuses_too) in [(true, true), (false, false), (false, true)] {
        for item in items.iter_mut().filter(|item| !item.removed) {
            let age_s = age_s(item.touched);
            let due = if by_age {
                age_s >= policy.older_than_s
            } else {
                let is_disk_short = total - pruned.remaining_bytes < lacking_bytes;
                pruned.remaining_bytes > policy.max_bytes
                    && (age_s >= policy.keep_status_s || is_disk_short)
            };
            if !due {
                break;
            }
            let whole = statuses_too && age_s >= policy.keep_status_s && !item.has_leftovers;
            if whole || !item.outputs.is_empty() {
                let removed = remove(home, item, whole, policy.dry_run, &mut pruned);
                pruned.tolerate(removed)?;
            }
        }
    }
    pruned.freed_bytes = total - pruned.remaining_bytes;

    let lifespan_s = match lacking_bytes > pruned.freed_bytes {
        true => policy.keep_status_s,
        false => policy.older_than_s.max(policy.keep_status_s),
    };
    let lifespan = crate::spec::seconds(lifespan_s);
    pruned.caches_removed = super::scratch::remove_unused(home, lifespan, policy.dry_run);
    if !policy.dry_run {
        for name in pruned.tolerate(names_in(&home.claims()))? {
            pruned.tolerate(remove_unused_claim(home, &home.claims().join(name), policy))?;
        }
        for workspace in pruned.tolerate(names_in(&home.workspaces()))? {
            pruned.tolerate(remove_index_files(home, &workspace))?;
        }
        for keeper in roster::keepers(home)? {
            pruned.tolerate(remove_dead_keeper(home, &keeper))?;
        }
        super::scratch::remove_abandoned(home);
    }
    Ok(pruned)
}

/// How much must be freed before the disk is no longer nearly full.
fn lacking_bytes(home: &Home) -> u64 {
    rustix::fs::statvfs(home.root()).map_or(0, |disk| {
        let wanted = AMPLE_FREE_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        wanted.saturating_sub(disk.f_bavail.saturating_mul(disk.f_frsize))
    })
}

/// Sessions go by age alone: they are small, and nothing can make one again.
fn prune_sessions(home: &Home, policy: &Policy, pruned: &mut Pruned) -> Result<()> {
    let directory = sessions::directory(home);
    let names = names_in(&directory)?;
    if names.is_empty() {
        return Ok(());
    }

    let turn = sessions::take_turn(home).at("lock", &directory)?;
    for name in names {
        let path = directory.join(&name);
        let (id, extension) = name.split_once('.').unwrap_or_default();
        let Some(session) = SessionFile::new(home, id) else { continue };
        let age_s = file_age_s(&path);
        if extension == sessions::TOMBSTONE && age_s > TOMBSTONE_LIFE_S && !policy.dry_run {
            session.take_tombstone();
        }
        if extension != sessions::STATE {
            continue;
        }

        let bytes = fs::symlink_metadata(&path).map_or(0, |metadata| metadata.blocks() * 512);
        let is_old = age_s >= policy.older_than_s.max(policy.keep_status_s);
        let is_removed = is_old
            && !session.is_in_use(&turn).at("lock", &directory)?
            && (policy.dry_run
                || pruned.tolerate(session.prune(&turn).map(|()| true).at("remove", &path))?);
        if is_removed {
            pruned.sessions_removed += 1;
            pruned.freed_bytes += bytes;
        } else {
            pruned.remaining_bytes += bytes;
        }
    }
    if !policy.dry_run {
        sessions::remove_draft(home, &turn).at("clear", &directory)?;
    }
    Ok(())
}

/// Oldest first.
fn survey(home: &Home, pruned: &mut Pruned) -> Result<Vec<Item>> {
    let mut items: HashMap<String, Item> = HashMap::new();
    for name in names_in(&home.runs())? {
        if let Some((id, extension)) = name.split_once('.').filter(|(id, _)| ids::is_id('r', id)) {
            items
                .entry(id.to_owned())
                .or_default()
                .count(home.runs().join(&name), extension != "jsonl");
        }
    }
    for id in names_in(&home.batches())?.into_iter().filter(|id| ids::is_id('b', id)) {
        let directory = home.batch(&id);
        let item = items.entry(id).or_default();
        item.count(directory.0.clone(), false);
        for (inside, is_output) in [(directory.0.clone(), false), (directory.output(), true)] {
            pruned
                .tolerate(names_in(&inside))?
                .iter()
                .filter(|name| *name != "output")
                .for_each(|name| item.count(inside.join(name), is_output));
        }
    }

    let rows = pruned.tolerate(roster::all_unfinished(home))?.into_iter().map(|(_, row)| row);
    // Until the handover is complete, the row is still that of the work which left them.
    let keeping = rows.filter(|row| row.leftovers_id.is_some());
    let origins: HashSet<String> =
        keeping.map(|row| row.origin.unwrap_or(row.address).id).collect();
    let complete = |(id, item)| Item { has_leftovers: origins.contains(&id), id, ..item };
    let mut items: Vec<Item> = items.into_iter().map(complete).collect();
    items.sort_by_key(|item| item.touched);
    Ok(items)
}

fn remove(
    home: &Home,
    item: &mut Item,
    whole: bool,
    dry_run: bool,
    pruned: &mut Pruned,
) -> Result<()> {
    let is_batch = item.id.starts_with('b');
    let directory = home.batch(&item.id);
    // The lock that a retry takes, so that the batch stays finished while we work.
    let plan = is_batch.then(|| file::private().open(directory.plan()).ok()).flatten();
    let _lock = plan.map(Exclusive::wait_for).transpose().at("lock", &directory.plan())?;
    if !is_finished(home, item)? {
        return Ok(());
    }

    if !dry_run {
        let record = if is_batch { directory.journal() } else { home.run_record(&item.id) };
        for path in item.outputs.iter().chain(whole.then_some(&record)) {
            if_present(fs::remove_file(path)).at("remove", path)?;
        }
        if whole && is_batch {
            if_present(fs::remove_dir_all(&directory.0)).at("remove", &directory.0)?;
        }
    }

    item.outputs.clear();
    pruned.remaining_bytes -= std::mem::take(&mut item.output_bytes);
    if whole {
        pruned.remaining_bytes -= item.other_bytes;
        pruned.removed += 1;
        item.removed = true;
    } else {
        pruned.outputs_removed += 1;
    }
    Ok(())
}

fn is_finished(home: &Home, item: &Item) -> Result<bool> {
    // What never became visible was left by a crash, unless it is being made right now.
    let is_debris = age_s(item.touched) > 3600.0;
    if !item.id.starts_with('b') {
        return Ok(run::read(home, &item.id)?.map_or(is_debris, |attempt| attempt.ended.is_some()));
    }
    if let Some(summary) = Summary::stored(home, &item.id)? {
        return Ok(summary.finished);
    }
    match Ledger::load(home, &item.id) {
        Ok(ledger) => Ok(ledger.summary.finished),
        Err(error) if error.is_damage() && (is_debris || !run::is_stored(home, &item.id)) => {
            Ok(is_debris)
        }
        Err(error) => Err(error),
    }
}

fn remove_unused_claim(home: &Home, path: &Path, policy: &Policy) -> Result<()> {
    if file_age_s(path) >= policy.keep_status_s {
        let claim = Claim::take_file(home, path.to_owned())?;
        if claim.holder.is_none() {
            if_present(fs::remove_file(path)).at("remove", path)?;
        }
    }
    Ok(())
}

fn remove_index_files(home: &Home, workspace: &str) -> Result<()> {
    // A start that began in the last hour may still be writing to its file.
    let settled = crate::status::now_us() / index::HOUR_US - 1;
    for kind in ['r', 'b'] {
        let directory = index::directory(home, workspace, kind);
        for name in names_in(&directory)? {
            let path = directory.join(&name);
            let hour = name.trim_end_matches(news::REOPENED).trim_end_matches('.');
            if hour.parse().is_ok_and(|hour: u64| hour < settled)
                && let Ok(bytes) = fs::read(&path)
                && !index::ids_in(&bytes, kind).any(|(_, id)| run::is_stored(home, id))
            {
                if_present(fs::remove_file(&path)).at("remove", &path)?;
            }
        }
    }
    Ok(())
}

fn remove_dead_keeper(home: &Home, keeper: &str) -> Result<()> {
    let directory = home.live().join(keeper);
    let in_use = match Roster::open(home, keeper)? {
        Some(roster) => roster.is_taken(None)?,
        None => origin::is_presumed_alive(home, keeper),
    };
    // A new keeper makes its directory a moment before it takes its lock.
    if !in_use && file_age_s(&directory) > 60.0 {
        if_present(fs::remove_dir_all(&directory)).at("remove", &directory)?;
    }
    Ok(())
}
