//! The supervising executable. The library starts it; it is not a command for people.

use std::process::ExitCode;

use runward_core::store::troubles;
use runward_core::{keeper, runner};

#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: runward_core::Allocator = runward_core::Allocator;

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let result = match arguments.as_slice() {
        [mode, keeper_args] if mode == "keeper" => keeper::main(keeper_args),
        [mode, args] if mode == "runner" => runner::main(args),
        [mode, keeper_args] if mode == "prune" => keeper::prune_main(keeper_args),
        _ => {
            eprintln!("runward-runner is started by the runward library; try `runward --help`");
            return ExitCode::from(2);
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("runward-runner: {error}");
            troubles::note(error);
            ExitCode::FAILURE
        }
    }
}
