//! Fuzzes the messages that authenticated clients and agents send to a master, before and after its restart.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((store, segment_store), messages) = (Default::default(), kaon_fuzz::messages(bytes));
    (1..=2).for_each(|epoch| kaon_fuzz::serve(epoch, &store, &segment_store, messages.clone()));
});
