//! A batch: its decisions in [`state`], its files in [`round`], and the keeper that drives them.

mod driver;
mod offers;
pub(crate) mod opening;
mod reserve;
pub(crate) mod round;
mod scheduler;
mod spools;
pub(crate) mod state;
#[cfg(test)]
mod tests;
mod throttle;

pub(super) use driver::keep;
