//! The target that `FUZZ_TARGET` names, under libFuzzer.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<redoubt_fuzz::Target> = LazyLock::new(|| {
    // The hook would abort at a panic that the product catches, as it does the CEL library's.
    drop(std::panic::take_hook());
    redoubt_fuzz::target(&std::env::var("FUZZ_TARGET").unwrap())
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
