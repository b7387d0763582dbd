//! podpath says where a Kubernetes pod's traffic dies, why, and what to change. docs/architecture.md has the map.

mod capture;
mod cli;
mod diagnose;
mod flow;
mod kube;
mod live;
mod node;
mod spec;
#[cfg(test)]
mod testing;
mod trace;
mod view;

fn main() -> std::process::ExitCode {
    cli::main()
}
