#![no_main]
libfuzzer_sys::fuzz_target!(|data: &[u8]| _ = repro_fuzz::dockerfile(data));
