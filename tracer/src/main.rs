fn main() -> std::process::ExitCode {
    podpath::cli::main()
}
