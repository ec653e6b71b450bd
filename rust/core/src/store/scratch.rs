//! The directories that runs get: a sandbox's temporary directory, its project's caches, and the
//! parent of the directories for `scratch`.
//!
//! They are in the state directory, which every sandbox hides, so no other sandboxed run can read
//! them. Each runner that uses one holds a lock on it, which keeps pruning away.

use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Dir, Mode};

use super::home::{Home, names_in};
use super::troubles;
use crate::error::{Context, if_present};
use crate::spec::fingerprint;
use crate::sys::removal::{self, enter};
use crate::sys::{file, host};
use crate::{Result, ids};

/// A socket's path has at most 107 bytes, and programs make theirs a few levels down.
const MAX_PATH_BYTES: usize = 60;
/// Longer than from making a broker's store to locking it.
const SETTLING: Duration = Duration::from_secs(60);

/// Begins the name of the directory in which a broker keeps a run's entries of `/dev/shm`.
pub const STORE_PREFIX: &str = ".runward-";

const MAX_TRIES: usize = 10;
/// A temporary directory's name begins with this many digits of its machine's tag.
const MACHINE_DIGITS: usize = 4;
/// Begins the name of a temporary directory that lasts.
const LASTING: char = 'k';
/// A link beside a project's caches, to the project.
const ORIGIN: &str = "project";

pub struct Scratch {
    path: PathBuf,
    /// A shorter way to it, where one is needed.
    link: Option<PathBuf>,
    directory: File,
    /// Later runs use it too, so only pruning removes it.
    is_lasting: bool,
}

fn link_for(name: &str) -> PathBuf {
    format!("/tmp/runward-{name}").into()
}

fn temporary_name() -> Result<String> {
    Ok(format!("{}{}", &host::tag()[..MACHINE_DIGITS], &ids::random_hex()?[MACHINE_DIGITS..]))
}

impl Scratch {
    pub fn create(home: &Home) -> Result<Self> {
        let parent = home.root().join("tmp");
        for _ in 0..MAX_TRIES {
            let name = temporary_name()?;
            let path = parent.join(&name);
            file::make_directory(&path).at("create", &path)?;
            let Some(directory) = if_present(File::open(&path)).at("open", &path)? else {
                continue;
            };

            // Until it is locked it looks abandoned, so somebody may be removing it. Where there
            // are no locks, nobody gets one to do that.
            let is_taken = matches!(directory.try_lock_shared(), Err(TryLockError::WouldBlock));
            if is_taken || file::is_deleted(&directory) {
                continue;
            }
            let is_long = path.as_os_str().len() > MAX_PATH_BYTES;
            let link = Some(link_for(&name)).filter(|link| is_long && symlink(&path, link).is_ok());
            return Ok(Self { path, link, directory, is_lasting: false });
        }
        Err(io::Error::other("its new entries keep being removed")).at("use", &parent)
    }

    /// The temporary directory of a session or of a project, which `owner` stands for.
    pub fn lasting(home: &Home, owner: &[u8]) -> Result<Self> {
        // The link's name must differ from that of another state directory's.
        let whose = (home.root().as_os_str().as_encoded_bytes(), owner);
        let name = format!("{LASTING}{:.11}", fingerprint(&whose));
        let mut scratch = Self::take_up(home.root().join("tmp").join(&name))?;

        if scratch.path.as_os_str().len() > MAX_PATH_BYTES {
            let link = link_for(&name);
            let _ = symlink(&scratch.path, &link);
            // Anybody can work out this name, and another user's link could be changed later.
            let user = rustix::process::geteuid().as_raw();
            let is_ours = link.symlink_metadata().is_ok_and(|found| found.uid() == user)
                && link.read_link().is_ok_and(|target| target == scratch.path);
            scratch.link = is_ours.then_some(link);
        }
        Ok(scratch)
    }

    /// The directory for a project's caches.
    pub fn for_caches(home: &Home, project: &Path) -> Result<Self> {
        let name = format!("{:.16}", fingerprint(&project.as_os_str().as_encoded_bytes()));
        let caches = Self::take_up(home.root().join("caches").join(name))?;
        // Without it the caches are pruned by age alone.
        let _ = symlink(project, caches.path.with_extension(ORIGIN));
        Ok(caches)
    }

    fn take_up(path: PathBuf) -> Result<Self> {
        for _ in 0..MAX_TRIES {
            file::make_directory(&path).at("create", &path)?;
            let directory = match enter(rustix::fs::CWD, &path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.at("open", &path)?,
            };
            let _ = directory.set_modified(SystemTime::now());
            let _ = directory.try_lock_shared();

            // Pruning may have moved it away just before it was locked.
            let held = directory.metadata().at("open", &path)?.ino();
            if path.symlink_metadata().is_ok_and(|found| found.ino() == held) {
                return Ok(Self { path, link: None, directory, is_lasting: true });
            }
        }
        Err(io::Error::other("it keeps being removed")).at("open", &path)
    }

    /// Makes a link at `FOLDER/NAME` inside it. A run may have replaced the folder with a link.
    pub fn add_link(&self, place: &str, target: &Path) -> io::Result<()> {
        let (folder, name) = place.split_once('/').ok_or(io::ErrorKind::InvalidInput)?;
        let _ = rustix::fs::mkdirat(&self.directory, folder, Mode::RWXU);
        Ok(rustix::fs::symlinkat(target, enter(&self.directory, folder)?, name)?)
    }

    /// Makes a directory in it, and returns the path. With `seals`, nothing can be made beside
    /// that directory, except by a process that has capabilities or may change modes.
    pub fn make_inside(&self, name: &str, seals: bool) -> io::Result<PathBuf> {
        rustix::fs::mkdirat(&self.directory, name, Mode::RWXU)?;
        if seals {
            rustix::fs::fchmod(&self.directory, Mode::RUSR | Mode::XUSR)?;
        }
        Ok(self.path.join(name))
    }

    /// Undoes [`Self::make_inside`].
    pub fn remove_inside(&self, name: &OsStr) -> io::Result<()> {
        rustix::fs::fchmod(&self.directory, Mode::RWXU)?;
        removal::remove_directory(&self.directory, name)
    }

    pub fn is_lasting(&self) -> bool {
        self.is_lasting
    }

    pub fn path(&self) -> &Path {
        self.link.as_ref().unwrap_or(&self.path)
    }

    /// Whether it is as good as a new one.
    pub fn is_unused(&self) -> bool {
        let is_intact =
            |found: std::fs::Metadata| found.mode() & 0o7777 == 0o700 && found.nlink() > 0;
        self.directory.metadata().is_ok_and(is_intact)
            && Dir::read_from(&self.directory).is_ok_and(|mut entries| entries.nth(2).is_none())
    }
}

impl AsFd for Scratch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.is_lasting {
            return;
        }
        if let Some(link) = &self.link {
            let _ = std::fs::remove_file(link);
        }
        if let Err(cause) = removal::remove_directory(rustix::fs::CWD, self.path.as_os_str()) {
            troubles::note(format_args!("cannot remove {}: {cause}", self.path.display()));
        }
    }
}

/// Removes those whose runners have died.
pub fn remove_abandoned(home: &Home) {
    remove_abandoned_temporaries(home);
    remove_abandoned_in(Path::new("/dev/shm"), STORE_PREFIX, |path, _| {
        let age = path.symlink_metadata().and_then(|found| found.modified());
        age.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > SETTLING))
    });
}

/// The same, in the state directory alone.
pub fn remove_abandoned_temporaries(home: &Home) {
    // On a shared filesystem, another machine's lock on a directory cannot be seen from here.
    remove_abandoned_in(&home.root().join("tmp"), "", |path, name| {
        name.starts_with(&host::tag()[..MACHINE_DIGITS]) || file::is_on_local_filesystem(path)
    });
}

fn remove_abandoned_in(parent: &Path, prefix: &str, lock_tells: impl Fn(&Path, &str) -> bool) {
    for whole in names_in(parent).unwrap_or_default() {
        let (path, Some(name)) = (parent.join(&whole), whole.strip_prefix(prefix)) else {
            continue;
        };
        let is_ours = name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_ours
            && lock_tells(&path, name)
            // A live runner's directory must keep its mode, which may be a seal.
            && let Ok(directory) = removal::open_directory(rustix::fs::CWD, &path)
            && directory.try_lock().is_ok()
        {
            drop(Scratch { link: Some(link_for(name)), path, directory, is_lasting: false });
        }
    }
}

/// Removes the lasting directories that no run has used for `unused_for`, and the caches of
/// projects that are gone. Returns how many there were.
pub fn remove_unused(home: &Home, unused_for: Duration, is_dry_run: bool) -> u32 {
    let mut count = 0;
    for folder in ["tmp", "caches"] {
        let parent = home.root().join(folder);
        let names = names_in(&parent).unwrap_or_default();
        let is_lasting = |name: &&String| folder == "caches" || name.starts_with(LASTING);
        for name in names.iter().filter(is_lasting).filter(|name| !name.contains('.')) {
            let removed = remove_if_unused(home, &parent.join(name), unused_for, is_dry_run);
            count += u32::from(removed.unwrap_or(false));
        }
    }
    count
}

fn remove_if_unused(
    home: &Home,
    path: &Path,
    unused_for: Duration,
    is_dry_run: bool,
) -> io::Result<bool> {
    let origin = path.with_extension(ORIGIN);
    let is_orphan = origin.is_symlink() && origin.try_exists().is_ok_and(|exists| !exists);
    let is_due = || {
        let age = path.symlink_metadata()?.modified()?.elapsed().unwrap_or_default();
        io::Result::Ok(is_orphan || age >= unused_for)
    };
    if !is_due()? {
        return Ok(false);
    }

    let directory = enter(rustix::fs::CWD, path)?;
    if directory.try_lock().is_err() || !is_due()? {
        return Ok(false);
    }
    if is_dry_run {
        return Ok(true);
    }

    // Removing takes time, and a run that starts meanwhile must get a whole directory.
    let doomed = home.root().join("tmp").join(temporary_name().map_err(io::Error::other)?);
    file::make_directory(&home.root().join("tmp"))?;
    let _ = std::fs::remove_file(origin);
    let _ = std::fs::remove_file(link_for(&path.file_name().unwrap_or_default().to_string_lossy()));
    std::fs::rename(path, &doomed)?;
    drop(Scratch { path: doomed, link: None, directory, is_lasting: false });
    Ok(true)
}
