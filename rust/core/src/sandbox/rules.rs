//! From a layout to Landlock's rules, and whether those still fit the filesystem.
//!
//! A rule can only allow, and it is on a file and not on a name. So a path is hidden by allowing
//! all else in each directory above it, as those directories are at that moment.

use std::collections::{BTreeSet, HashSet};
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};

use super::layout::{Layout, show};
use crate::status::now_us;
use crate::sys::landlock::{self, Grant, HANDLE, Rules};

/// File times may stand still for a tick of the kernel's clock, and so miss a change within it.
const TICK_US: i64 = 20_000;

type Identity = (u64, u64);

fn identity(found: &Metadata) -> Identity {
    (found.dev(), found.ino())
}

fn changed_us(found: &Metadata) -> i64 {
    found.ctime() * 1_000_000 + found.ctime_nsec() / 1000
}

/// What the rules took for granted.
#[derive(Default)]
pub struct Premises {
    /// Each with its time of change, if its entries matter too.
    files: Vec<(PathBuf, Identity, Option<i64>)>,
    is_too_recent: bool,
}

impl Premises {
    fn note_file(&mut self, path: &Path, found: &Metadata) {
        self.files.push((path.to_owned(), identity(found), None));
    }

    fn note_entries(&mut self, path: &Path, found: &Metadata) {
        self.is_too_recent |= changed_us(found).abs_diff(now_us() as i64) < TICK_US as u64;
        self.files.push((path.to_owned(), identity(found), Some(changed_us(found))));
    }

    pub fn still_hold(&self) -> bool {
        let holds = |(path, was, changed): &(PathBuf, Identity, Option<i64>)| {
            path.symlink_metadata().is_ok_and(|found| {
                identity(&found) == *was && changed.is_none_or(|at| at == changed_us(&found))
            })
        };
        !self.is_too_recent && self.files.iter().all(holds)
    }
}

/// The error is a sentence for the run's status.
pub fn add(rules: &mut Rules, layout: &Layout) -> Result<Premises, String> {
    for (cache, _) in layout.caches.iter().filter(|(_, is_wanted)| *is_wanted) {
        // The run itself will say so, if it turns out to need a cache that cannot be made.
        if cache.is_directory {
            let _ = DirBuilder::new().recursive(true).mode(0o700).create(&cache.path);
        } else {
            let _ = File::create_new(&cache.path);
        }
    }

    let hidden: BTreeSet<_> = layout.hidden.iter().map(|it| it.path.real.as_path()).collect();
    let mut premises = Premises::default();
    // By identity, since a mount or a hard link can give one of them a second name.
    let resolved = layout.hidden.iter().map(|it| &it.path);
    let mut guarded =
        identities(resolved.flat_map(|it| it.real.ancestors().skip(it.is_absent.into())));
    let links: BTreeSet<_> = layout.hidden.iter().flat_map(|it| &it.path.links).collect();
    for link in links {
        link.symlink_metadata().iter().for_each(|found| premises.note_file(link, found));
    }

    for path in &layout.named {
        // A protected name needs no rule of its own, so `writable` can name one that is absent.
        let is_covered = layout.named.iter().any(|other| other != path && path.starts_with(other));
        match allow_writing(rules, path, Grant::Brokered, &guarded) {
            Ok(found) => premises.note_file(path, &found),
            Err(cause) if is_covered && cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(explain(path, &cause)),
        }
    }
    let caches = layout.caches.iter().map(|(cache, _)| &cache.path);
    let git = layout.git_directory.iter().map(|path| (path, Grant::Brokered));
    for (path, grant) in git.chain(layout.devices.iter().chain(caches).map(|it| (it, Grant::Write)))
    {
        if let Ok(found) = allow_writing(rules, path, grant, &guarded)
            && !path.starts_with("/dev")
        {
            premises.note_file(path, &found);
        }
    }

    guarded.extend(identities([Path::new("/dev")].into_iter()));
    for path in &layout.readable {
        // What cannot be granted stays unreadable.
        let _ = allow_reading(rules, path, &hidden, &guarded, &mut premises);
    }

    let private = layout.private.iter().map(PathBuf::as_path);
    guarded.extend(identities(private.clone().flat_map(Path::ancestors)));
    let in_the_open = hidden.iter().filter(|it| !private.clone().any(|top| it.starts_with(top)));
    let holes = in_the_open.copied().chain(private.clone()).collect();
    let _ = allow_reading(rules, Path::new("/"), &holes, &guarded, &mut premises);
    Ok(premises)
}

fn identities<'a>(paths: impl Iterator<Item = &'a Path>) -> HashSet<Identity> {
    let distinct: HashSet<_> = paths.map(Path::as_os_str).collect();
    distinct.iter().flat_map(std::fs::symlink_metadata).map(|it| identity(&it)).collect()
}

/// Allows all that is at or beneath `root`, except the `holes` that are beneath it.
fn allow_reading(
    rules: &mut Rules,
    root: &Path,
    holes: &BTreeSet<&Path>,
    guarded: &HashSet<Identity>,
    premises: &mut Premises,
) -> io::Result<()> {
    let is_beneath = |hole: &&Path| hole.starts_with(root) && *hole != root;
    let holes: BTreeSet<_> = holes.iter().copied().filter(is_beneath).collect();
    if holes.is_empty() {
        let handle = File::from(landlock::open_exactly(root, HANDLE)?);
        let found = handle.metadata()?;
        premises.note_file(root, &found);
        return rules.allow(handle.as_fd(), found.is_dir(), Grant::Read);
    }

    let above: BTreeSet<_> = holes.iter().flat_map(|hole| hole.ancestors().skip(1)).collect();
    for directory in above.into_iter().filter(|it| it.starts_with(root)) {
        let is_shut =
            directory.starts_with("/dev") || directory.ancestors().any(|it| holes.contains(it));
        if !is_shut && let Ok(found) = directory.symlink_metadata() {
            premises.note_entries(directory, &found);
            let _ = allow_reading_entries(rules, directory, &holes, guarded);
        }
    }
    Ok(())
}

fn allow_writing(
    rules: &mut Rules,
    path: &Path,
    grant: Grant,
    guarded: &HashSet<Identity>,
) -> io::Result<Metadata> {
    let handle = File::from(landlock::open_exactly(path, HANDLE)?);
    let found = handle.metadata()?;
    if guarded.contains(&identity(&found)) {
        return Err(io::Error::other("it is another name for a hidden path, or for one above it"));
    }
    rules.allow(handle.as_fd(), found.is_dir(), grant)?;
    Ok(found)
}

fn explain(path: &Path, cause: &io::Error) -> String {
    let path = show(path);
    match cause.raw_os_error() {
        Some(libc::ELOOP) => format!("part of {path} has become a link since it was asked for"),
        Some(libc::ENOENT) => format!("{path} does not exist; make it first"),
        _ => format!("{path} cannot be made writable: {cause}"),
    }
}

fn allow_reading_entries(
    rules: &mut Rules,
    path: &Path,
    hidden: &BTreeSet<&Path>,
    guarded: &HashSet<Identity>,
) -> io::Result<()> {
    use std::os::unix::ffi::OsStrExt;

    let directory = landlock::open_exactly(path, OFlags::DIRECTORY)?;
    for entry in Dir::read_from(&directory)? {
        let entry = entry?;
        let name = std::ffi::OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." || entry.file_type() == FileType::Symlink {
            continue;
        }
        // By name too, for one that has appeared since identities were taken.
        let whole = path.join(name);
        if hidden.range(whole.as_path()..).next().is_some_and(|it| it.starts_with(&whole)) {
            continue;
        }

        let flags = HANDLE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = rustix::fs::openat(&directory, name, flags, Mode::empty()).map(File::from);
        if let Ok(handle) = opened
            && let Ok(found) = handle.metadata()
            && (found.is_dir() || found.is_file())
            && !guarded.contains(&identity(&found))
        {
            // Some filesystems take no rules, and then this entry alone is unreadable.
            let _ = rules.allow(handle.as_fd(), found.is_dir(), Grant::Read);
        }
    }
    Ok(())
}
