//! What makes a run a service: restarts, checks, watched files and waiting for other services.
//!
//! `docs/design/services.md` explains the choices.

pub(super) mod attempts;
pub(super) mod checks;
pub(super) mod command_probe;
mod dependencies;
mod env_files;
pub(super) mod file_changes;
mod http_probe;
mod policy;
mod probe;
mod recheck;
pub(super) mod stop_command;

/// How a probe or a stop command went. The error completes a sentence that begins with its field.
pub(super) type Finding = Result<(), String>;
