//! Turns a commit into transactions that keep within their limits, and that give the same in any order and when repeated.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use super::{StoreChange, TxnLimits};

/// What a stored value starts with.
pub(super) const WHOLE: u8 = 0;
pub(super) const HEAD: u8 = 1;
pub(super) const PIECE: u8 = 2;

pub(super) fn row_key(key: &[u8]) -> Vec<u8> {
    [b"r", key].concat()
}

/// It sorts below the end of any range that deletes its row.
pub(super) fn piece_key(row_key: &[u8], number: u32) -> Vec<u8> {
    [row_key, &[u8::MAX], &number.to_be_bytes()].concat()
}

/// A row's own key is two letters and some 8-byte numbers, and a piece's is 5 bytes longer.
pub(super) fn is_piece_key(key: &[u8]) -> bool {
    key.len() % size_of::<u64>() != 2
}

/// Splits a commit. Each transaction has room for one more small change.
pub(super) fn transactions(changes: &[StoreChange], limits: TxnLimits) -> Vec<Vec<StoreChange>> {
    let (mut puts, mut deleted) = (BTreeMap::new(), RangeSet::new());
    for change in changes {
        match change {
            StoreChange::Put(key, value) => puts.extend(pieces(row_key(key), value, limits.bytes / 4)),
            StoreChange::Delete(from, to) if from < to => {
                puts.extract_if(row_key(from)..row_key(to), |_, _| true).for_each(drop);
                deleted.insert(row_key(from)..row_key(to));
            }
            StoreChange::Delete(..) => {}
        }
    }
    if !deleted.is_empty() {
        for key in puts.keys() {
            deleted.remove(key.clone()..[key, &[0][..]].concat());
        }
    }
    let deletes = deleted.into_iter().map(|range| StoreChange::Delete(range.start, range.end));
    let (mut transactions, mut bytes) = (Vec::<Vec<StoreChange>>::new(), 0);
    for change in deletes.chain(puts.into_iter().map(|(key, value)| StoreChange::Put(key, value))) {
        let (StoreChange::Put(one, other) | StoreChange::Delete(one, other)) = &change;
        let size = one.len() + other.len();
        bytes += size;
        match transactions.last_mut().filter(|open| open.len() + 1 < limits.changes && bytes <= limits.bytes)
        {
            Some(open) => open.push(change),
            None => {
                bytes = size;
                transactions.push(vec![change]);
            }
        }
    }
    transactions
}

fn pieces(key: Vec<u8>, value: &[u8], piece_bytes: usize) -> Vec<(Vec<u8>, Vec<u8>)> {
    let Some((first, rest)) = value.split_at_checked(piece_bytes).filter(|(_, rest)| !rest.is_empty()) else {
        return vec![(key, [&[WHOLE], value].concat())];
    };
    let piece = |(number, bytes): (u32, &[u8])| (piece_key(&key, number), [&[PIECE][..], bytes].concat());
    let mut pieces = Vec::from_iter((0..).zip(rest.chunks(piece_bytes)).map(piece));
    pieces.push((key, [&[HEAD][..], &(pieces.len() as u32).to_be_bytes(), first].concat()));
    pieces
}
