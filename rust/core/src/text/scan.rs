//! `until_output`: matching a pattern against a stream as it grows.

use regex::bytes::Regex;

use super::render::{LINE_REACH, Renderer};
use super::traced::floor_boundary;
use super::views::Source;
use crate::Result;

const BLOCK_BYTES: usize = 256 << 10;
/// How much earlier text is kept, which is how long a match can be.
const WINDOW_BYTES: usize = 16 << 10;

pub struct Scanner {
    pattern: Regex,
    streams: [Window; 2],
}

struct Window {
    renderer: Renderer,
    /// After a trim, the first character is only context: `^` must not match at the cut.
    search_from: usize,
}

impl Scanner {
    pub fn new(pattern: &str) -> Result<Self> {
        Ok(Self { pattern: super::compile(pattern)?, streams: [0, 0].map(Window::at) })
    }

    pub(crate) fn rewind(&mut self, positions: [u64; 2]) {
        self.streams = positions.map(Window::at);
    }

    /// Reads what is new, and says whether the pattern has appeared.
    pub(crate) fn advance(&mut self, stream: usize, source: &Source) -> Result<bool> {
        let window = &mut self.streams[stream];
        let mut bytes = Vec::new();
        loop {
            let position = source.stored.read(window.renderer.position, BLOCK_BYTES, &mut bytes)?;
            if position != window.renderer.position {
                *window = Window::at(position);
            }
            window.renderer.feed(&bytes, source.is_last(position, &bytes, BLOCK_BYTES));
            let text = window.renderer.clone().finish().traced.text;
            if !text.is_empty() && self.pattern.is_match_at(text.as_bytes(), window.search_from) {
                return Ok(true);
            }
            let settled = &mut window.renderer.settled;
            if let Some(excess @ 1..) = settled.text.len().checked_sub(WINDOW_BYTES) {
                let cut = floor_boundary(&settled.text, excess);
                window.search_from = settled.text[cut..].chars().next().map_or(0, char::len_utf8);
                settled.forget(cut);
            }
            if position + bytes.len() as u64 >= source.stored.end() {
                return Ok(false);
            }
        }
    }
}

impl Window {
    fn at(position: u64) -> Self {
        // All that is within reach is searched again at each write, so the reach is short.
        Self { renderer: Renderer::new(position, position, LINE_REACH), search_from: 0 }
    }
}
