//! An access file, which is read as the daemons' own TOML files are, and a redb file with bytes changed or cut off.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use kaon_master::store::{RedbStore, Store, StoreChange};

static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let rows = Vec::from_iter((0..99).map(|key| StoreChange::Put(vec![key], vec![key; 99])));
    RedbStore::open(&path, true).unwrap().commit(&rows).unwrap();
    fs::read(path).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, bytes)) = bytes.split_first() else { return };
    let file = tempfile::NamedTempFile::new().unwrap();
    if which > 0 {
        fs::write(file.path(), bytes).unwrap();
        return drop(kaon_runtime::Access::load(file.path()));
    }
    let mut content = SOUND.clone();
    for &[page, at, byte] in bytes.as_chunks().0 {
        content
            .get_mut(usize::from(page % 32) * 4096 + usize::from(at))
            .into_iter()
            .for_each(|old| *old = byte);
    }
    content.truncate(content.len() - bytes.len() % 3 * 3000);
    fs::write(file.path(), content).unwrap();
    if let Ok(mut store) = RedbStore::open(file.path(), false) {
        let mut check = |key: &[u8], value: &[u8]| {
            assert_eq!(value, [key[0]; 99]);
            Ok(true)
        };
        let _ = store.scan(&[], &[u8::MAX], &mut check);
    }
});
