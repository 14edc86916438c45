//! Fuzzes the target that `REPRO_FUZZ_TARGET` names. They share one program, since linking one takes minutes.

#![no_main]

use std::sync::LazyLock;

use repro_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("REPRO_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("REPRO_FUZZ_TARGET names a folder of `seeds`").1
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    TARGET(data);
});
