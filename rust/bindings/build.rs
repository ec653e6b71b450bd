//! Builds `runward-runner` into `OUT_DIR`, from where maturin puts it in the wheel.
//! maturin itself drops a `bin` that stands beside a `cdylib`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Static, it starts sooner and runs on any distribution; without relocations, thousands of
/// copies share more of their pages.
const STANDALONE: [&str; 2] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
/// Set for a wheel that is to be given to others, whose runner must be static and link musl.
const PORTABLE: &str = "RUNWARD_PORTABLE";

fn main() {
    println!("cargo::rerun-if-changed=../core");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    println!("cargo::rerun-if-env-changed=PYO3_BUILD_EXTENSION_MODULE");
    println!("cargo::rerun-if-env-changed={PORTABLE}");
    if env::var_os("PYO3_BUILD_EXTENSION_MODULE").is_none() {
        return;
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let built =
        if env::var_os(PORTABLE).is_some() { portable(&out) } else { for_this_machine(&out) };
    std::fs::copy(built, out.join("runward-runner")).expect("the runner was just built");
}

fn portable(out: &Path) -> PathBuf {
    let processor = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets the target's processor");
    let target = format!("{processor}-unknown-linux-musl");
    // Rust brings all that this target links, so its own linker serves for any processor.
    let flags = [&STANDALONE[..], &["-Clinker=rust-lld", "-Clink-self-contained=yes"]].concat();
    build(out, &target, &flags)
        .unwrap_or_else(|| panic!("runward-runner did not build: try `rustup target add {target}`"))
}

fn for_this_machine(out: &Path) -> PathBuf {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    if target.contains("linux") {
        if let Some(built) = build(out, &target, &STANDALONE) {
            return built;
        }
        println!(
            "cargo::warning=there is no static C library, so runward-runner starts more slowly"
        );
    }
    build(out, &target, &[]).expect("runward-runner did not build")
}

fn build(out: &Path, target: &str, flags: &[&str]) -> Option<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.args(["rustc", "--release", "--locked", "--manifest-path", "../core/Cargo.toml"]);
    cargo.args(["--no-default-features", "--bin", "runward-runner", "--target", target]);
    // Sharing the outer build's directory would wait for its lock for ever.
    cargo.arg("--target-dir").arg(out.join("runner")).arg("--").args(flags);
    if env::var_os(PORTABLE).is_some() {
        // They are for the extension, which on musl must not be static.
        cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
    }

    let succeeded = cargo.status().is_ok_and(|status| status.success());
    succeeded.then(|| out.join("runner").join(target).join("release/runward-runner"))
}
