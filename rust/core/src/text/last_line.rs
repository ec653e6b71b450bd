//! The last line that a run printed, for lists and for reports of an ending.

use super::views::{Source, render_tail};
use crate::Result;

/// How much of the end is searched for a line that is not blank.
const TAIL_BYTES: usize = 4096;
/// How the line begins that the runner writes between two attempts.
const ATTEMPT_MARK: &str = "[runward: attempt ";
/// How the line begins that it writes when a watched run has no next attempt yet.
const WAITING_MARK: &str = "[runward: waiting for a change; ";

/// Which of a run's attempts the line may come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempts {
    Any,
    Latest,
    Previous,
}

/// The last line of one stream that shows anything, and its position.
pub fn last_line(source: &Source, wanted: Attempts) -> Result<Option<(u64, String)>> {
    let tail = render_tail(source, 0, TAIL_BYTES)?;
    let (mut end, mut marks_passed) = (tail.text.len(), 0);
    for line in tail.text.split_inclusive('\n').rev() {
        let is_wanted = match wanted {
            Attempts::Any => true,
            Attempts::Latest => marks_passed == 0,
            Attempts::Previous => marks_passed == 1,
        };
        if line.starts_with(ATTEMPT_MARK) {
            marks_passed += 1;
        } else if is_wanted && !line.trim().is_empty() && !line.starts_with(WAITING_MARK) {
            return Ok(Some((tail.position_after(end - 1), line.trim().to_owned())));
        }
        end -= line.len();
    }
    Ok(None)
}

/// The last line of an attempt that has ended. After a failure, standard error is the likelier to
/// say why, so it is asked first.
pub fn last_words(
    [stdout, stderr]: &[Source; 2],
    wanted: Attempts,
    has_failed: bool,
) -> Result<Option<String>> {
    for source in if has_failed { [stderr, stdout] } else { [stdout, stderr] } {
        if let Some((_, line)) = last_line(source, wanted)? {
            return Ok(Some(line));
        }
    }
    Ok(None)
}
