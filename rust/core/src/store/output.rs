//! A stream on disk: a header, the first half of the cap, then a ring for the latest half.
//!
//! Positions count bytes as the program produced them, so they stay valid as the ring turns.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::address::{Address, Seat};
use super::home::Home;
use super::times;
use crate::error::{Code, Context, if_present};
use crate::spec::RunSpec;
use crate::sys::file;
use crate::{Error, Result};

pub const STREAMS: [&str; 2] = ["stdout", "stderr"];
const HEADER_BYTES: u64 = 40;
/// Set in the header's word for the cap.
const ALL_RING: u64 = 1 << 63;

/// A run has files of its own. The tasks that pass through one seat share that seat's.
pub fn stream_path(home: &Home, address: &Address, seat: &Seat, stream: usize) -> PathBuf {
    let name = STREAMS[stream];
    match address.task {
        None => home.run_file(&address.id, name),
        Some(_) => {
            home.batch(&address.id).output().join(format!("{}.{}.{name}", seat.keeper, seat.number))
        }
    }
}

/// A file that belongs to one attempt alone.
pub fn attempt_path(home: &Home, address: &Address, extension: &str) -> PathBuf {
    match address.task {
        None => home.run_file(&address.id, extension),
        Some(task) => {
            home.batch(&address.id).output().join(format!("{task}.{}.{extension}", address.attempt))
        }
    }
}

/// An uncapped copy of a stream that outgrew its cap, kept until a foreground batch prints it.
pub fn spool_path(home: &Home, address: &Address, stream: usize) -> PathBuf {
    attempt_path(home, address, &format!("{}-spool", STREAMS[stream]))
}

/// What a terminal shows, as its runner last stored it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Screen {
    /// How much of the output this reflects.
    pub position: u64,
    pub text: String,
    /// Escape codes that draw it on a real terminal.
    pub redraw: String,
    pub size: (u16, u16),
    pub cursor: (u16, u16),
    /// The program expects `ESC O A` for an arrow key, and not `ESC [ A`.
    pub application_cursor: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Tells this attempt's header from that of a later one at the same offset.
    tag: u64,
    cap: u64,
    /// For a service: the whole cap is the ring, since only what is recent matters.
    is_all_ring: bool,
    pub produced: u64,
    /// Where storing ended, which is short of `produced` only after a failed write.
    pub stored: u64,
    /// Where the write in progress will end. What that overwrites is no longer valid.
    claimed: u64,
}

pub fn tag(address: &Address) -> u64 {
    u64::from(address.task.unwrap_or(0)) << 32 | u64::from(address.attempt)
}

impl Extent {
    fn head_len(&self) -> u64 {
        if self.is_all_ring { 0 } else { self.cap / 2 }
    }

    fn ring_len(&self) -> u64 {
        self.cap - self.head_len()
    }

    /// The positions that the ring has overwritten.
    fn gap(&self) -> Range<u64> {
        let start = self.head_len().min(self.stored);
        start..self.claimed.saturating_sub(self.ring_len()).clamp(start, self.stored)
    }

    /// With the header, or 0 if there is none.
    pub fn bytes_on_disk(&self) -> u64 {
        if self.produced == 0 { 0 } else { HEADER_BYTES + self.stored.min(self.cap) }
    }

    pub fn kept(&self) -> u64 {
        self.stored - (self.gap().end - self.gap().start)
    }

    /// Where a position is, counted from the header's end, and how much follows it in one piece.
    fn locate(&self, position: u64) -> (u64, u64) {
        let offset = if position < self.cap {
            position
        } else {
            self.head_len() + (position - self.head_len()) % self.ring_len().max(1)
        };
        (offset, self.cap - offset)
    }

    fn write(&self, file: &File, base: u64) -> io::Result<()> {
        let cap = if self.is_all_ring { self.cap | ALL_RING } else { self.cap };
        let words = [self.tag, cap, self.produced, self.stored, self.claimed];
        file.write_all_at(words.map(u64::to_le_bytes).as_flattened(), base)
    }

    fn read(file: &File, base: u64, expected_tag: u64) -> io::Result<Self> {
        // A read can overlap the writer's update; two that agree did not.
        let mut bytes = file::read_range(file, base, HEADER_BYTES as usize)?;
        for _ in 0..100 {
            let again = file::read_range(file, base, HEADER_BYTES as usize)?;
            if std::mem::replace(&mut bytes, again) == bytes {
                break;
            }
        }
        let words: Vec<u64> =
            bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        Ok(match words[..] {
            [tag, cap, produced, stored, claimed]
                if tag == expected_tag && stored <= claimed && claimed <= produced =>
            {
                let (cap, is_all_ring) = (cap & !ALL_RING, cap & ALL_RING != 0);
                Self { tag, cap, is_all_ring, produced, stored, claimed }
            }
            _ => Self::default(),
        })
    }
}

/// A file that streams are written to, one after another. It is created by the first byte.
pub struct OutputFile {
    path: PathBuf,
    file: Option<File>,
    /// Where the present stream begins.
    pub base: u64,
    pub extent: Extent,
    pub error: Option<io::Error>,
    times: times::Writer,
}

impl OutputFile {
    pub fn new(path: PathBuf, base: u64) -> Self {
        let (extent, times) = Default::default();
        Self { path, file: None, base, extent, error: None, times }
    }

    pub fn begin(&mut self, address: &Address, cap: u64) {
        if self.file.is_some() && self.extent.produced > 0 {
            self.base += HEADER_BYTES + self.extent.claimed.min(self.extent.cap);
        }
        self.extent = Extent { tag: tag(address), cap, ..Extent::default() };
        self.error = None;
        self.times.begin(tag(address), cap);
    }

    /// A single run's later attempts go on where the one before ended.
    pub fn begin_for(&mut self, address: &Address, spec: &RunSpec) {
        if address.task.is_some() || self.extent.tag != tag(address) {
            self.begin(address, spec.output_cap());
            self.extent.is_all_ring = spec.restarts();
        }
    }

    /// Takes up a stream whose writer has died.
    pub fn resume(&mut self, address: &Address, spec: &RunSpec) {
        self.begin_for(address, spec);
        self.times.resume(&self.path);
        let found = Stored::open(&self.path, self.base, address).unwrap_or_default().extent;
        if found.tag == tag(address) {
            // Positions must stay true, so what it had counted and not stored becomes blank.
            self.extent = Extent { produced: found.stored, ..found };
            let missing = (found.produced - found.stored).min(1 << 20) as usize;
            self.write(&vec![b' '; missing]);
        }
    }

    /// Never fails: what cannot be stored is counted, and the first error is kept.
    pub fn write(&mut self, bytes: &[u8]) {
        if self.error.is_none() && !bytes.is_empty() {
            self.times.note(&self.path, self.extent.produced);
        }
        self.extent.produced += bytes.len() as u64;
        if self.error.is_none() {
            self.error = self.store(bytes).err();
        }
        if let Some(file) = &self.file
            && let Err(cause) = self.extent.write(file, self.base)
        {
            self.extent.stored = 0;
            self.error.get_or_insert(cause);
        }
    }

    fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(file::private().create(true).open(&self.path)?),
        };
        let extent = &mut self.extent;
        let (start, end) = (extent.stored, extent.produced);
        extent.claimed = end;
        if end > extent.cap {
            extent.write(file, self.base)?;
        }
        let overwritten = Extent { stored: end, ..*extent }.gap();
        let pieces = match overwritten {
            gap if gap.end <= start || gap.is_empty() => [start..end, end..end],
            gap => [start..gap.start.max(start), gap.end..end],
        };
        for Range { start: mut position, end } in pieces {
            while position < end {
                let (offset, room) = extent.locate(position);
                let piece =
                    &bytes[(position - start) as usize..][..room.min(end - position) as usize];
                file.write_all_at(piece, self.base + HEADER_BYTES + offset)?;
                position += piece.len() as u64;
            }
        }
        extent.stored = end;
        Ok(())
    }

    pub fn would_drop(&self, len: usize) -> bool {
        self.extent.produced + len as u64 > self.extent.cap
    }

    /// Copies the present stream, which must not have dropped anything yet.
    pub fn copy_to(&self, mut copy: &File) -> io::Result<()> {
        use std::io::{Read, Seek};
        let Some(mut file) = self.file.as_ref() else { return Ok(()) };
        file.seek(io::SeekFrom::Start(self.base + HEADER_BYTES))?;
        io::copy(&mut file.take(self.extent.stored), &mut copy).map(drop)
    }
}

/// Clears the tag of the stream at `base`, which tells a reader in the middle of it that it is gone.
pub fn withdraw(file: &File, base: u64) -> io::Result<()> {
    file.write_all_at(&0_u64.to_le_bytes(), base)
}

/// A stream as it stood when it was opened.
#[derive(Default)]
pub struct Stored {
    file: Option<(File, PathBuf)>,
    base: u64,
    is_of_task: bool,
    pub extent: Extent,
}

impl Stored {
    pub fn open(path: &Path, base: u64, address: &Address) -> Result<Self> {
        let Some(file) = if_present(File::open(path)).at("open", path)? else {
            return Ok(Self::default());
        };
        let mut extent = Extent::read(&file, base, tag(address)).at("read", path)?;
        // After a power cut, the header may promise more than reached the disk.
        let len = file.metadata().at("read", path)?.len();
        let present = len.saturating_sub(base.saturating_add(HEADER_BYTES));
        if present < extent.stored.min(extent.cap) {
            extent.stored =
                if extent.claimed > extent.cap { present.min(extent.head_len()) } else { present };
        }
        let is_of_task = address.task.is_some();
        Ok(Self { file: Some((file, path.to_owned())), base, is_of_task, extent })
    }

    fn has_tag(&self, file: &File) -> io::Result<bool> {
        Ok(file::read_range(file, self.base, 8)? == self.extent.tag.to_le_bytes())
    }

    /// The end of what can be read.
    pub fn end(&self) -> u64 {
        self.extent.stored
    }

    /// Where the unbroken stretch that leads up to the end begins.
    pub fn last_stretch(&self) -> u64 {
        Some(self.extent.gap()).filter(|gap| !gap.is_empty()).map_or(0, |gap| gap.end)
    }

    /// Replaces `bytes` with `len` consecutive ones, or fewer if a gap or the end comes first.
    /// Returns their position: the first at or after `position` that is still stored.
    pub fn read(&self, position: u64, len: usize, bytes: &mut Vec<u8>) -> Result<u64> {
        let gap = self.extent.gap();
        let start = if gap.contains(&position) { gap.end } else { position };
        let stop = if start < gap.start && !gap.is_empty() { gap.start } else { self.end() };
        let (Some((file, path)), true) = (&self.file, start < stop) else {
            bytes.clear();
            return Ok(start);
        };
        // Not cleared first, so that a buffer in steady use is not zeroed for every block.
        bytes.resize((stop - start).min(len as u64) as usize, 0);
        let mut filled = 0;
        while filled < bytes.len() {
            let (offset, room) = self.extent.locate(start + filled as u64);
            let piece = room.min((bytes.len() - filled) as u64) as usize;
            let at = self.base + HEADER_BYTES + offset;
            file.read_exact_at(&mut bytes[filled..][..piece], at).at("read", path)?;
            filled += piece;
        }
        if self.is_of_task && !self.has_tag(file).at("read", path)? {
            // Its task has been forgotten meanwhile, so we may have read a hole.
            let message = "the task was forgotten while its output was being read";
            return Err(Error::new(Code::Conflict, message, "Read it in the loop that forgets."));
        }
        if start + bytes.len() as u64 > self.extent.head_len() {
            // The ring may have turned while we read.
            let now = Extent::read(file, self.base, self.extent.tag).at("read", path)?;
            let lost = Extent { claimed: now.claimed, ..self.extent }.gap();
            if start < lost.start && !lost.is_empty() {
                bytes.truncate((lost.start - start) as usize);
            } else if lost.contains(&start) {
                bytes.drain(..bytes.len().min((lost.end - start) as usize));
                return Ok(lost.end);
            }
        }
        Ok(start)
    }
}
