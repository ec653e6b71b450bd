//! Which attempts of a batch's tasks have been forgotten, and giving their space back.
//!
//! Tasks share their files, so the space is freed by punching holes. A hole reads as zeros, which
//! must never pass for output. The mark is therefore on the disk before any hole is.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use super::home::BatchDirectory;
use crate::Result;
use crate::error::{Context, if_present};
use crate::sys::file;

/// A task's mark is the number of its last forgotten attempt, or 0. Its index gives its place.
const MARK_BYTES: usize = 4;
const MARKS_A_READ: u32 = 256;

pub struct Marks {
    path: PathBuf,
    /// None if nothing has been forgotten.
    file: Option<File>,
    /// The last read, with the task that it begins at.
    read: Option<(u32, Vec<u8>)>,
}

impl Marks {
    pub fn open(directory: &BatchDirectory) -> Result<Self> {
        let path = directory.forgotten();
        let file = if_present(File::open(&path)).at("open", &path)?;
        Ok(Self { path, file, read: None })
    }

    /// The task's last forgotten attempt, or 0.
    pub fn of(&mut self, task: u32) -> Result<u32> {
        let Some(opened) = &self.file else { return Ok(0) };
        let first = task - task % MARKS_A_READ;
        let bytes = match &mut self.read {
            Some((at, bytes)) if *at == first => bytes,
            read => {
                let len = MARKS_A_READ as usize * MARK_BYTES;
                let bytes = file::read_range(opened, place(first), len).at("read", &self.path)?;
                &mut read.insert((first, bytes)).1
            }
        };
        let mark = bytes.as_chunks::<MARK_BYTES>().0.get((task - first) as usize);
        Ok(mark.map_or(0, |mark| u32::from_le_bytes(*mark)))
    }
}

fn place(task: u32) -> u64 {
    u64::from(task) * MARK_BYTES as u64
}

pub fn mark(marks: &File, task: u32, attempt: u32) -> io::Result<()> {
    marks.write_all_at(&attempt.to_le_bytes(), place(task))
}

/// Frees these parts of a file. Nobody may still be writing to it before `settled`.
///
/// The kernel frees only whole blocks, and most tasks take less than one. So a hole is widened to
/// the edge of its block wherever the bytes up to that edge are zeros already.
pub fn discard(opened: &File, mut ranges: Vec<Range<u64>>, settled: u64) -> io::Result<()> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let is_adjacent = next.start <= kept.end;
        if is_adjacent {
            kept.end = kept.end.max(next.end);
        }
        is_adjacent
    });

    let block = opened.metadata()?.blksize().max(1);
    let is_blank = |from: u64, to: u64| {
        let bytes = file::read_range(opened, from, (to - from) as usize)?;
        io::Result::Ok(bytes.iter().all(|&byte| byte == 0))
    };
    for Range { start, end } in ranges {
        let (before, after) = (start - start % block, end.next_multiple_of(block));
        let start = if is_blank(before, start)? { before } else { start };
        let end = if after <= settled && is_blank(end, after)? { after } else { end };
        file::punch_hole(opened, start..end)?;
    }
    Ok(())
}
