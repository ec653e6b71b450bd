fn main() -> std::process::ExitCode {
    runward_proxy::main()
}
