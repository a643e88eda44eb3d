//! What clients and agents that have a token say to a master, and then to its next start.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((store, segment_store), messages) = (Default::default(), kaon_fuzz::messages(bytes));
    (1..=2).for_each(|epoch| kaon_fuzz::serve(epoch, &store, &segment_store, messages.clone()));
});
