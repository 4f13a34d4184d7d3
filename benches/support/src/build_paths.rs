//! Paths that Cargo gives to a benchmark when it is compiled, but not to this library.

use std::path::Path;
use std::sync::OnceLock;

struct BuildPaths {
    ringlet: &'static str,
    tmp_dir: &'static str,
}

static PATHS: OnceLock<BuildPaths> = OnceLock::new();

/// Passes the calling benchmark's paths to this library. Each `main` begins with it.
#[macro_export]
macro_rules! init {
    () => {
        $crate::build_paths::set(env!("CARGO_BIN_EXE_ringlet"), env!("CARGO_TARGET_TMPDIR"))
    };
}

/// Sets the paths. Call it through [`init!`](crate::init).
pub fn set(ringlet: &'static str, tmp_dir: &'static str) {
    PATHS.get_or_init(|| BuildPaths { ringlet, tmp_dir });
}

fn get() -> &'static BuildPaths {
    PATHS.get().expect("`main` must call `ringlet_bench_support::init!` first")
}

pub(crate) fn ringlet() -> &'static Path {
    Path::new(get().ringlet)
}

pub(crate) fn tmp_dir() -> &'static Path {
    Path::new(get().tmp_dir)
}
