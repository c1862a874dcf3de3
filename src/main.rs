//! The `qualify` program.

fn main() -> std::process::ExitCode {
    qualify::main()
}
