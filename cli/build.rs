//! Links the unwinder into the binary, which then needs no library but glibc. A flag in `.cargo/config.toml` would not
//! reach `cargo install --git`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        // Whole, because the linker meets it before the standard library, which is what asks for it.
        println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=gcc_eh");
    }
}
