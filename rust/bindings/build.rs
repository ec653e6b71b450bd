//! Builds `runward-runner` into `OUT_DIR`, from where maturin puts it in the wheel.
//! maturin itself drops a `bin` that stands beside a `cdylib`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=../core");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    println!("cargo::rerun-if-env-changed=PYO3_BUILD_EXTENSION_MODULE");
    if env::var_os("PYO3_BUILD_EXTENSION_MODULE").is_none() {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let build = |flags: &[&str]| {
        Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
            .args(["rustc", "--release", "--locked", "--manifest-path", "../core/Cargo.toml"])
            .args([
                "--no-default-features",
                "--bin",
                "runward-runner",
                "--target",
                &target,
                "--target-dir",
            ])
            // Sharing the outer build's directory would wait for its lock for ever.
            .arg(out.join("runner"))
            .arg("--")
            .args(flags)
            .status()
            .is_ok_and(|status| status.success())
    };
    // Static, it starts sooner and runs on any distribution; without relocations, thousands of
    // copies share more of their pages. Not every machine has a static C library.
    let standalone = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    assert!(
        target.contains("linux") && build(&standalone) || build(&[]),
        "runward-runner did not build"
    );
    let built = out.join("runner").join(&target).join("release/runward-runner");
    std::fs::copy(built, out.join("runward-runner")).expect("the runner was just built");
}
