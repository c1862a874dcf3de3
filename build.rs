//! Compiles the one function that Rust cannot define.

fn main() {
    println!("cargo::rerun-if-changed=src/net/log.c");
    cc::Build::new().file("src/net/log.c").compile("log");
}
