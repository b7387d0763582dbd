#[path = "../../tracer-ebpf/compile.rs"]
mod compile;

fn main() {
    compile::programs("podpath-ebpf", "../../tracer-ebpf");
}
