#![forbid(unsafe_code)]

/// glibc's allocator returns memory to the system after each large message, which doubles that message's cost.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cmr_gateway::main()
}
