use std::time::Duration;

use super::*;

const ANN: OwnerId = OwnerId(1);
const BOB: OwnerId = OwnerId(2);

fn put(store: &BlobStore, owner: OwnerId, content: &[u8]) -> Digest {
    let mut upload = store.upload(Blob::of(content)).unwrap();
    upload.append(content).unwrap();
    upload.finish().unwrap();
    store.set_owner(&Digest::of(content), owner).unwrap();
    Digest::of(content)
}

#[test]
fn a_blob_is_collected_once_its_pin_has_expired() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::new(dir.path());
    let digest = put(&store, ANN, b"content");
    store.collect_unused(Duration::from_secs(60)).unwrap();
    assert_eq!(store.read(&digest, 3, 99).unwrap(), b"tent");
    store.collect_unused(Duration::ZERO).unwrap();
    assert!(store.open(&digest).unwrap_err().is_not_found());
    assert_eq!(store.owners().unwrap(), []);
}

#[test]
fn deleting_an_owners_blobs_keeps_those_that_are_needed_or_shared() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::new(dir.path());
    let [own, needed, shared] = ["own", "needed", "shared"].map(|it| put(&store, ANN, it.as_bytes()));
    put(&store, BOB, b"shared");
    store.delete_blobs_of(ANN, |digest| *digest == needed).unwrap();
    assert_eq!([own, needed, shared].map(|digest| store.open(&digest).is_ok()), [false, true, true]);
}

#[test]
fn stored_blobs_and_open_uploads_count_only_against_their_owner() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::new(dir.path());
    put(&store, ANN, b"stored");
    let open = store.upload(Blob::of(b"open")).unwrap();
    let check = |owner| {
        let quota = UploadQuota::measure(owner, 64 << 10, &store, [&store], [(ANN, &open)]).unwrap();
        quota.check_owner(&Blob::of(b"more"))
    };
    assert_eq!(check(ANN), Err(QuotaError::OverLimit { owned_bytes: 64 << 10, limit_bytes: 64 << 10 }));
    assert_eq!(check(BOB), Ok(()));
}
