//! Text in which every character knows its position in the stream.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Traced {
    pub text: String,
    /// The stream position that follows all that went into the text.
    pub end: u64,
    stretches: Vec<Stretch>,
    redrawn_at_end: u64,
}

/// A part of the text that was copied verbatim.
#[derive(Clone, Copy, Debug)]
struct Stretch {
    offset: usize,
    position: u64,
    /// Bytes of text that were left out just before it.
    redrawn_before: u64,
}

impl Traced {
    pub fn push(&mut self, text: &str, position: u64) {
        let redrawn_before = std::mem::take(&mut self.redrawn_at_end);
        self.stretches.push(Stretch { offset: self.text.len(), position, redrawn_before });
        self.text.push_str(text);
    }

    /// Counts text that is left out at this point.
    pub fn skip(&mut self, len: usize) {
        self.redrawn_at_end += len as u64;
    }

    /// Leaves out all but the first `len` bytes, and counts them.
    pub fn erase_from(&mut self, len: usize) {
        let kept = self.stretches.partition_point(|stretch| stretch.offset < len);
        let earlier: u64 = self.stretches.drain(kept..).map(|gone| gone.redrawn_before).sum();
        self.redrawn_at_end += earlier + (self.text.len() - len) as u64;
        self.text.truncate(len);
    }

    /// Copies the part of `other` that came from `span`. What was left out at the very start of
    /// the span belongs to the part before it.
    pub fn append(&mut self, other: &Self, span: Range<u64>) {
        let Range { start: mut offset, end } = other.offsets(&span);
        let mut index = other.stretch_at(offset).unwrap_or(0);
        while offset < end {
            let stretch = other.stretches[index];
            let stop = other.stretches.get(index + 1).map_or(end, |next| next.offset.min(end));
            if stretch.offset == offset && stretch.position > span.start {
                self.redrawn_at_end += stretch.redrawn_before;
            }
            let position = stretch.position + (offset - stretch.offset) as u64;
            self.push(&other.text[offset..stop], position);
            (offset, index) = (stop, index + 1);
        }
    }

    /// The text that came from this span of the stream.
    pub fn between(&self, span: &Range<u64>) -> &str {
        &self.text[self.offsets(span)]
    }

    fn offsets(&self, span: &Range<u64>) -> Range<usize> {
        let start = self.offset_of(span.start);
        start..self.offset_of(span.end).max(start)
    }

    /// How much of the text came from before `position`.
    pub fn offset_of(&self, position: u64) -> usize {
        let next = self.stretches.partition_point(|stretch| stretch.position < position);
        let limit = self.stretches.get(next).map_or(self.text.len(), |stretch| stretch.offset);
        let within = |stretch: &Stretch| {
            stretch.offset
                + (position - stretch.position).min((limit - stretch.offset) as u64) as usize
        };
        let offset = self.stretches[..next].last().map_or(0, within);
        (offset..limit).find(|&at| self.text.is_char_boundary(at)).unwrap_or(limit)
    }

    fn stretch_at(&self, offset: usize) -> Option<usize> {
        self.stretches.partition_point(|stretch| stretch.offset <= offset).checked_sub(1)
    }

    /// The stream position from which to resume after the first `len` bytes of the text.
    pub fn position_after(&self, len: usize) -> u64 {
        match self.stretch_at(len).map(|index| self.stretches[index]) {
            Some(stretch) if len < self.text.len() => {
                stretch.position + (len - stretch.offset) as u64
            }
            _ => self.end,
        }
    }

    /// Bytes of text that were left out before `position_after(len)`.
    pub fn redrawn_before(&self, len: usize) -> u64 {
        let passed = self.stretches.iter().take_while(|stretch| stretch.offset <= len);
        let at_end = if len >= self.text.len() { self.redrawn_at_end } else { 0 };
        passed.map(|stretch| stretch.redrawn_before).sum::<u64>() + at_end
    }

    /// Drops the first `len` bytes of the text.
    pub fn forget(&mut self, len: usize) {
        let Some(index) = self.stretch_at(len).filter(|_| len > 0) else { return };
        let position = self.position_after(len);
        self.stretches[index] = Stretch { offset: len, position, redrawn_before: 0 };
        self.stretches.drain(..index + usize::from(len == self.text.len()));
        for stretch in &mut self.stretches {
            stretch.offset -= len;
        }
        self.text.drain(..len);
    }
}

/// The last character boundary at or before `at`.
pub fn floor_boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rev().find(|&at| text.is_char_boundary(at)).unwrap_or(0)
}
