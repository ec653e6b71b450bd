//! Whether a line that was drawn over was an earlier frame of what replaced it.
//!
//! A terminal loses whatever is drawn over, a stray warning as much as a progress bar. Only the
//! text can tell them apart, so these are guesses, and in doubt they keep the line.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use regex::bytes::Regex;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

static PROGRESS: LazyLock<Regex> = LazyLock::new(|| {
    let marks = [
        r"[0-9] ?%",
        // 3/10 and 1.5MB / 9MB, but not a date.
        r"(?-u:^|[^/0-9])[0-9]+ ?[A-Za-z]{0,3} ?/ ?[0-9]+(?-u:[^/0-9]|$)",
        r"(?:B|it)/s|ETA|=>+ *\]|\[[=#]+[ .-]*\]|^#+ *$",
        // Two times side by side, as spent and left.
        r"--:--:--|:[0-9]{2} +[0-9]+:[0-9]{2}:",
        // Blocks, heavy rules and the dots of spinners.
        r"[\u{2580}-\u{259f}\u{2501}\u{2800}-\u{28ff}]",
    ];
    pattern(&marks.join("|"))
});
static TROUBLE: LazyLock<Regex> =
    LazyLock::new(|| pattern("(?i-u)error|warn|fatal|fail|panic|crash|exception|traceback|denied"));
/// A comma in a sentence has a space after it, and one in a number has three digits.
static FIELDS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?-u)\t|;\S|^\S*,\S*\s*$|[^0-9],\S|,[0-9]{0,2}[^0-9\s]|,[0-9]{1,2}\s|,[0-9]{4}")
});

/// Without the units of numbers, which change as the numbers do.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let is_unit = |word: &str| {
        let before = &line[..word.as_ptr().addr() - line.as_ptr().addr()];
        let follows_digit = |text: &str| text.ends_with(|last: char| last.is_ascii_digit());
        word.len() <= 3
            && follows_digit(if word.ends_with('B') { before.trim_end() } else { before })
    };
    let runs = line.split(|character: char| !character.is_alphabetic());
    runs.filter(move |word| !word.is_empty() && !is_unit(word))
}

fn letters_and_digits(line: &str) -> impl Iterator<Item = char> {
    line.chars().filter(|character| character.is_alphanumeric())
}

/// A blank, a rule or a spinner.
pub fn says_nothing(line: &str) -> bool {
    letters_and_digits(line).next().is_none()
}

pub fn tells_of_trouble(line: &str) -> bool {
    TROUBLE.is_match(line.as_bytes())
}

/// They differ at most in numbers and signs.
pub fn same_words(old: &str, new: &str) -> bool {
    words(old).eq(words(new)) && says_nothing(old) == says_nothing(new)
}

fn both_progress(old: &str, new: &str) -> bool {
    PROGRESS.is_match(old.as_bytes()) && PROGRESS.is_match(new.as_bytes())
}

/// Whether `line` is `frame` with words after it, as when a message is printed beside a bar.
pub fn has_addition(line: &str, frame: &str) -> bool {
    let mut rest = words(line);
    words(frame).all(|word| rest.next() == Some(word)) && rest.nth(1).is_some()
}

/// For a program that has shown, by its codes, that it means to draw over the row.
pub fn is_next_frame(old: &str, new: &str, old_is_frame: bool) -> bool {
    if same_words(old, new) {
        return true;
    }

    let same_subject = words(old).next().is_some_and(|word| words(new).next() == Some(word));
    if tells_of_trouble(old) {
        // A cell of a table that went from "failed" to something else.
        return old_is_frame && same_subject && words(old).count() == words(new).count();
    }
    (same_subject || both_progress(old, new)) && !has_addition(old, new)
}

/// Equal for a line and its next frame, wherever that is drawn.
pub fn fingerprint(line: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    if words(line).next().is_none() || tells_of_trouble(line) {
        line.trim().hash(&mut hasher);
    } else {
        words(line).for_each(|word| word.hash(&mut hasher));
    }
    hasher.finish()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterReturn {
    NextFrame,
    /// Only numbers differ: a counter if it goes on for long, and otherwise rows.
    Renumbered,
    Unrelated,
}

/// For a lone carriage return, which also ends the rows of some files and strays into messages.
pub fn after_return(old: &str, new: &str) -> AfterReturn {
    let is_alike = same_words(old, new);
    if is_alike && both_progress(old, new) {
        return AfterReturn::NextFrame;
    }
    if FIELDS.is_match(old.as_bytes()) {
        return AfterReturn::Unrelated;
    }

    let is_repeated = letters_and_digits(old).eq(letters_and_digits(new));
    let is_extended = new
        .strip_prefix(old.trim_end())
        .is_some_and(|rest| !rest.starts_with(char::is_alphanumeric));
    if is_repeated || is_extended || (both_progress(old, new) && !tells_of_trouble(old)) {
        AfterReturn::NextFrame
    } else if is_alike {
        AfterReturn::Renumbered
    } else {
        AfterReturn::Unrelated
    }
}
