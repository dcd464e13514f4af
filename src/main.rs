fn main() -> std::process::ExitCode {
    cmr_gateway::main()
}
