#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cmr_gateway::internal::fuzz::json(input));
