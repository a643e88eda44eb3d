//! A store whose rows have been changed, with checksums that still fit, and its output with bytes flipped.

#![no_main]

use kaon_master::store::{MemorySegmentStore, MemoryStore, SegmentStore, Store, StoreChange, rows};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut store, mut segment_store, samples) =
        (MemoryStore::default(), MemorySegmentStore::default(), kaon_fuzz::samples());
    let is_submit =
        |it: &&kaon_schema::Message| matches!(it, kaon_schema::Message::Submit(it) if it.detach.is_some());
    let from_agent = |it: &&kaon_schema::Message| {
        matches!(it.name(), "Join" | "Vacant" | "Leased" | "Output" | "Reports" | "SurvivingTasks")
    };
    let is_request = |it: &&kaon_schema::Message| {
        it.name().starts_with("Re") && !from_agent(it) && it.name() != "Returned"
    };
    let agent = || samples.iter().filter(from_agent).map(|it| (1, it.clone()));
    let submits = samples
        .iter()
        .filter(is_submit)
        .chain(samples.iter().filter(|it| matches!(it.name(), "Inputs" | "ApplyService" | "PutUser")));
    kaon_fuzz::serve(1, &store, &segment_store, submits.map(|it| (0, it.clone())).chain(agent()));

    let mut all = Vec::new();
    let mut keep = |key: &[u8], value: &[u8]| {
        all.push((key.to_vec(), value[..value.len() - 4].to_vec()));
        Ok(true)
    };
    store.scan(&[], &[u8::MAX], &mut keep).unwrap();
    for &[row, at, byte, how] in bytes.as_chunks().0 {
        let count = all.len();
        let (key, body) = &mut all[usize::from(row) % count];
        let place = usize::from(at) % (body.len() + 1);
        match how % 8 {
            0 => drop(key.get_mut(usize::from(at) % 32).map(|old| *old = byte)),
            1 => drop(segment_store.write(1, at.into(), &[byte])),
            2 => {
                drop(body.splice(place..place, [byte | 0x80; 9].into_iter().take(usize::from(how / 8) % 10)))
            }
            3 => body.truncate(place),
            _ => drop(body.get_mut(place).map(|old| *old = byte)),
        }
    }
    let put = |(key, body): (Vec<u8>, Vec<u8>)| {
        StoreChange::Put(key.clone(), [&body[..], &rows::checksum(&key, &body)].concat())
    };
    let mut store = MemoryStore::default();
    store.commit(&Vec::from_iter(all.into_iter().map(put))).unwrap();
    let requests = samples
        .iter()
        .filter(|it| {
            is_request(it) || matches!(it.name(), "AskJob" | "Control" | "AskServices" | "ControlService")
        })
        .map(|it| (0, it.clone()));
    kaon_fuzz::serve(2, &store, &segment_store, agent().chain(requests));
});
