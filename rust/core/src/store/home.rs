//! Where things are, and which format they are in.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::{Code, Context, if_present, is_closed_to_us};
use crate::sandbox::variables::MARK;
use crate::sys::file;
use crate::{Error, Result};

pub const FORMAT: u32 = 3;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn new(root: &Path) -> Self {
        Self(root.to_owned())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn is_prepared(&self) -> Result<bool> {
        Ok(self.format()?.is_some())
    }

    /// None for a directory that has not been set up. One from a newer runward is an error.
    pub fn format(&self) -> Result<Option<u32>> {
        let path = self.0.join("format");
        let read = if_present(fs::read_to_string(&path));
        if read.as_ref().is_err_and(is_closed_to_us) && std::env::var_os(MARK).is_some() {
            return Err(Error::new(
                Code::Storage,
                "runward does not work inside a sandbox, which hides runward's state",
                "List, read and stop runs from outside it, as with run_list, run_poll and run_stop.",
            ));
        }

        let text = read.at("read", &path)?.unwrap_or_default();
        match text.trim().parse::<u32>() {
            Ok(format) if format > FORMAT => Err(Error::new(
                Code::Storage,
                format!("{} is in format {format}; this runward reads {FORMAT}", self.0.display()),
                "Upgrade runward, or set RUNWARD_HOME to another directory.",
            )),
            parsed => Ok(parsed.ok()),
        }
    }

    pub(crate) fn prepare(&self) -> Result<()> {
        let format = self.format()?;
        if format.is_none() {
            file::make_directory(&self.0).at("create", &self.0)?;
            self.hide_if_ours_alone();
        }
        for directory in [self.runs(), self.batches(), self.live()] {
            file::make_directory(&directory).at("create", &directory)?;
        }
        // Older files stay as they are. The number keeps an older reader from misreading new ones.
        if format != Some(FORMAT) {
            let path = self.0.join("format");
            let mut marker = file::private().create(true).open(&path).at("create", &path)?;
            marker.write_all(format!("{FORMAT}\n").as_bytes()).at("write", &path)?;
        }
        Ok(())
    }

    /// A directory that serves other purposes keeps its mode; what we put in it is private anyway.
    fn hide_if_ours_alone(&self) {
        const STICKY: u32 = 0o1000;
        let mut entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        if let Ok(mode) = fs::metadata(&self.0).map(|metadata| metadata.permissions().mode())
            && mode & STICKY == 0
            && entries.all(|entry| entry.file_name() == "config.toml")
        {
            let _ = fs::set_permissions(&self.0, fs::Permissions::from_mode(mode & 0o700));
        }
    }

    pub(crate) fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    pub(crate) fn run_file(&self, run_id: &str, extension: &str) -> PathBuf {
        self.0.join(format!("runs/{run_id}.{extension}"))
    }

    pub(crate) fn run_record(&self, run_id: &str) -> PathBuf {
        self.run_file(run_id, "jsonl")
    }

    pub(crate) fn batches(&self) -> PathBuf {
        self.0.join("batches")
    }

    pub(crate) fn batch(&self, batch_id: &str) -> BatchDirectory {
        BatchDirectory(self.batches().join(batch_id))
    }

    pub(crate) fn live(&self) -> PathBuf {
        self.0.join("live")
    }

    pub(crate) fn claims(&self) -> PathBuf {
        self.0.join("claims")
    }

    pub(crate) fn workspaces(&self) -> PathBuf {
        self.0.join("workspaces")
    }

    pub(crate) fn workspace_file(&self, workspace: &str, name: &str) -> PathBuf {
        self.0.join(format!("workspaces/{workspace}/{name}"))
    }
}

pub(crate) struct BatchDirectory(pub PathBuf);

impl BatchDirectory {
    pub fn plan(&self) -> PathBuf {
        self.0.join("plan.jsonl")
    }

    pub fn secrets(&self) -> PathBuf {
        self.0.join("secrets.jsonl")
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join("journal.jsonl")
    }

    pub fn forgotten(&self) -> PathBuf {
        self.0.join("forgotten")
    }

    pub fn summary(&self) -> PathBuf {
        self.0.join("summary")
    }

    pub fn output(&self) -> PathBuf {
        self.0.join("output")
    }
}

/// The names in a directory, which may be absent.
pub(crate) fn names_in(directory: &Path) -> Result<Vec<String>> {
    let entries = if_present(fs::read_dir(directory)).at("list", directory)?;
    let entries = entries.into_iter().flatten().flatten();
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Opens a file, creating its directory if that is what is missing.
pub(crate) fn open_creating(options: &fs::OpenOptions, path: &Path) -> Result<fs::File> {
    if let Some(opened) = if_present(options.open(path)).at("open", path)? {
        return Ok(opened);
    }
    let directory = path.parent().unwrap_or(path);
    file::make_directory(directory).at("create", directory)?;
    options.open(path).at("open", path)
}
