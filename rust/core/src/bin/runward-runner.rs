//! The supervising executable. The library starts it; it is not a command for people.

use std::process::ExitCode;

use runward_core::{keeper, runner, store};

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let result = match arguments.as_slice() {
        [mode, site] if mode == "keeper" => keeper::main(site),
        [mode, posting] if mode == "runner" => runner::main(posting),
        [mode, site] if mode == "prune" => store::prune::main(site),
        _ => {
            eprintln!("runward-runner is started by the runward library; try `runward --help`");
            return ExitCode::from(2);
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("runward-runner: {error}");
            ExitCode::FAILURE
        }
    }
}
