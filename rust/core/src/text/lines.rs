//! One stream as separate lines, and its last line.

use super::views::{Source, head_len, render_tail};
use crate::Result;

/// How much of the end is searched for a line that is not blank.
const TAIL_BYTES: usize = 2048;

#[derive(Debug, Default)]
pub struct Lines {
    /// Each without its newline, and with the position that follows it.
    pub lines: Vec<(u64, String)>,
    pub next: u64,
    /// Bytes that are not stored, which came before these lines.
    pub omitted: u64,
    pub more: bool,
}

/// The lines in the next `budget` bytes of text. A longer line is broken there. With `hold_open`,
/// a last line that may yet grow or be drawn over is kept back.
pub fn lines(source: &Source, from: u64, budget: usize, hold_open: bool) -> Result<Lines> {
    let produced = source.stored.extent.produced;
    if from >= source.stored.end() {
        let omitted = produced.saturating_sub(from);
        return Ok(Lines { next: from + omitted, omitted, ..Lines::default() });
    }

    let (rendered, start, at_end) = source.render(from, |text, _| text.text.len() > budget)?;
    let traced = rendered.traced;
    let is_held = source.live && at_end && hold_open;
    let available = &traced.text[..if is_held { rendered.steady_len } else { traced.text.len() }];
    let whole = |text: &str| text.rfind('\n').map(|at| at + 1);
    let len = match head_len(available, budget) {
        cut if cut < available.len() => whole(&available[..cut]).unwrap_or(cut),
        _ if is_held => whole(available).unwrap_or(0),
        all => all,
    };

    let mut offset = 0;
    let mut lines = Vec::new();
    for line in available[..len].split_inclusive('\n') {
        offset += line.len();
        // What follows may begin much later, past codes that print nothing.
        let end = traced.position_after(offset - 1) + 1;
        lines.push((end.min(traced.end), line.trim_end_matches('\n').to_owned()));
    }
    let more = available.len() > budget || !at_end || source.stored.end() < produced && !is_held;
    Ok(Lines { lines, next: traced.position_after(len), omitted: start - from, more })
}

/// The last line that shows anything, other than the marks between attempts, and its position.
pub fn last_line(source: &Source) -> Result<Option<(u64, String)>> {
    let tail = render_tail(source, 0, TAIL_BYTES)?;
    let mut end = tail.text.len();
    for line in tail.text.split_inclusive('\n').rev() {
        if !line.trim().is_empty() && !line.starts_with("[runward: attempt ") {
            return Ok(Some((tail.position_after(end - 1), line.trim().to_owned())));
        }
        end -= line.len();
    }
    Ok(None)
}
