//! Process supervision without a daemon. `docs/design.md` explains how the parts fit.
//!
//! The [`client`] runs inside the host. The [`keeper`], the [`runner`] and the [`shell`] are modes
//! of the `runward-runner` executable. All of them meet in the [`store`].

#![cfg_attr(not(feature = "client"), allow(dead_code))]

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "client")]
pub mod cluster;
mod env_files;
pub mod error;
pub mod file_watch;
#[cfg(test)]
mod fuzz;
pub mod ids;
mod inherited;
pub mod keeper;
pub mod os_text;
pub mod plain_words;
mod protocol;
pub mod runner;
pub mod sandbox;
pub mod shell;
pub mod spec;
pub mod status;
pub mod store;
#[allow(unsafe_code)]
mod sys;
mod task_ring;
pub mod text;

pub use error::{Error, Result};
pub use sys::entry::enter;
pub use sys::signal::{names as signal_names, open_pidfd};

/// Property tests see the same cases on every run.
#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
#[cfg(target_env = "musl")]
pub use sys::allocator::Allocator;
