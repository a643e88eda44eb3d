use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::store::rows::RowKind;
use crate::store::{MemoryKeys, MemoryStore, RowSegmentStore, SegmentStore, StoreWorker};

fn change() -> impl Strategy<Value = StoreChange> {
    prop_oneof![
        4 => (0..3u64, 0..4u64, any::<u8>(), prop_oneof![0..9usize, 200..2000usize])
            .prop_map(|(job, part, byte, size)| StoreChange::Put(RowKind::Job.key(&[job, part]), vec![byte; size])),
        1 => proptest::collection::vec(0..3u64, 1..=2).prop_map(|numbers| RowKind::Job.delete(&numbers)),
    ]
}

fn rows(store: &mut dyn Store) -> KeyPage {
    let mut rows = Vec::new();
    let mut keep = |key: &[u8], value: &[u8]| {
        rows.push((key.to_vec(), value.to_vec()));
        Ok(true)
    };
    store.scan(&[], &[u8::MAX], &mut keep).unwrap();
    rows
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_commit_that_is_cut_short_is_whole_or_absent_whenever_its_last_write_arrives(
        commits in proptest::collection::vec((proptest::collection::vec(change(), 0..12), 0..24u32, any::<[bool; 2]>()), 1..8),
    ) {
        let (keys, mut epoch, mut model) = (MemoryKeys::default(), 1, MemoryStore::default());
        let mut store = FencedStore::new(keys.clone(), epoch);
        for (changes, writes, [arrives_in_time, fails_over]) in commits {
            let before = rows(&mut model);
            keys.fail_after(Some(writes));
            let outcome = store.commit(&changes);
            keys.fail_after(None);
            if arrives_in_time {
                keys.deliver_late_writes();
            }
            if fails_over {
                epoch += 1;
                let mut old = std::mem::replace(&mut store, FencedStore::new(keys.clone(), epoch));
                store.settle().unwrap();
                prop_assert!(old.commit(&[RowKind::Job.delete(&[])]).is_err() && old.is_taken_over());
            }
            store.settle().unwrap();
            keys.deliver_late_writes();
            let after = rows(&mut store);
            if outcome.is_ok() || after != before {
                model.commit(&changes).unwrap();
            }
            prop_assert_eq!(after, rows(&mut model));
        }
    }
}

#[test]
fn output_that_is_written_again_replaces_what_a_failure_left() {
    let mut segment_store = RowSegmentStore::new(MemoryStore::default());
    let long = Vec::from_iter((0..2_000_000u32).map(|number| (number % 251) as u8));
    segment_store.write(7, 0, b"head").unwrap();
    segment_store.write(7, 4, b"stale, and longer than a read").unwrap();
    assert_eq!(segment_store.read(7, 2, 7).unwrap(), b"adstale");
    segment_store.write(7, 4, &long).unwrap();
    assert_eq!(segment_store.read(7, 9, 1_999_995).unwrap(), long[5..]);
    assert!(segment_store.read(7, 9, 1_999_996).unwrap_err().to_string().contains("cut short"));
    assert_eq!(segment_store.list().unwrap(), [(7, 2_000_004)]);
    segment_store.remove(7);
    assert_eq!(segment_store.list().unwrap(), []);
}

#[test]
fn a_master_that_is_overtaken_while_it_loads_reports_no_damage() {
    let keys = MemoryKeys::default();
    let settled = |epoch| {
        let mut store = FencedStore::new(keys.clone(), epoch);
        store.settle().unwrap();
        move || {
            let segment_store = Box::new(RowSegmentStore::new(MemoryStore::default()));
            StoreWorker::open(Box::new(store), segment_store, epoch, 1 << 20).map(drop)
        }
    };
    let (overtaken, successor) = (settled(1), settled(2));
    successor().unwrap();
    assert!(overtaken().unwrap_err().is_transient);
}
