//! A store on a shared [`Keyspace`], such as etcd's, whose transactions are small and may arrive late.
//!
//! Every transaction raises a [`Fence`], and is refused if that is higher already. So nothing that a deposed leader
//! sends takes effect, and neither does a request that timed out and was overtaken. It is also refused if the fence
//! has gone back, as it does when the keyspace is restored under a leader that remembers more.
//!
//! A commit that needs several transactions first stores them as an **intent**. The transaction that marks the intent
//! as whole decides the commit. Whoever writes next, this master or another, finishes it.
//!
//! | Key | Value |
//! |---|---|
//! | `r` and a row's key | [`WHOLE`] and the row, or [`HEAD`], the number of further pieces and the first |
//! | The same, 255 and a number | [`PIECE`] and that piece |
//! | `i` | Nothing. The intent is whole |
//! | `i` and a number | One of its transactions |

mod plan;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::plan::{HEAD, PIECE, WHOLE, piece_key, row_key};
use super::{RowSegmentStore, Store, StoreChange, StoreError, Visitor};

const INTENT: u8 = b'i';
/// A scan asks for this many rows at first, since most want only one, and then for about this many bytes at a time.
pub(crate) const FIRST_PAGE_ROWS: usize = 4;
const MAX_PAGE_ROWS: usize = 2048;
const PAGE_BYTES: usize = 4 << 20;

/// What orders all writes: the leader's epoch, and a count of its transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Fence {
    pub epoch: u32,
    pub count: u64,
}

/// What one transaction may hold.
#[derive(Clone, Copy)]
pub struct TxnLimits {
    /// At least 3.
    pub changes: usize,
    /// Of keys and values, and at least 1024. It may be passed by a few bytes for each change.
    pub bytes: usize,
}

/// Keys and their values, in order.
pub type KeyPage = Vec<(Vec<u8>, Vec<u8>)>;

/// Ordered keys that several masters can reach.
pub trait Keyspace: Send {
    /// What to call it in an error.
    fn name(&self) -> String;

    /// The limits of one transaction.
    fn limits(&self) -> TxnLimits;

    /// Makes changes of which none overlaps another, and raises the fence to the range's end, all at once. Returns false,
    /// and does nothing, unless it was in that range. After an error, it may happen at any later time.
    fn write(&mut self, fence: Range<Fence>, changes: &[StoreChange]) -> Result<bool, StoreError>;

    /// The first `limit` keys from `from`, and below `to`.
    fn read(&mut self, from: &[u8], to: &[u8], limit: usize, keys_only: bool) -> Result<KeyPage, StoreError>;
}

/// A [`Store`] for the leader of one epoch.
pub struct FencedStore<K> {
    keys: K,
    /// Shared with its segment store.
    fence_state: Arc<Mutex<FenceState>>,
    /// See [`Store::room_for_bundles`].
    pub room_for_bundles: u64,
}

struct FenceState {
    /// Of the last write that was sent, and of the last that is known to have been made.
    fence: Fence,
    confirmed: Fence,
    /// Whether it is known that there is no intent, and that no write is on its way.
    is_settled: bool,
    is_taken_over: bool,
}

impl<K: Keyspace> FencedStore<K> {
    /// It touches nothing yet. Until it is [settled](Self::settle), a scan may see part of a commit.
    pub fn new(keys: K, epoch: u32) -> Self {
        let fence_state = FenceState {
            fence: Fence { epoch, count: 0 },
            confirmed: Fence::default(),
            is_settled: false,
            is_taken_over: false,
        };
        Self { keys, fence_state: Arc::new(Mutex::new(fence_state)), room_for_bundles: 0 }
    }

    /// A segment store in it, for the same thread. It needs a connection of its own, since it is read during a scan.
    pub fn segment_store(&self, keys: K) -> RowSegmentStore<Self> {
        RowSegmentStore::new(Self { keys, fence_state: self.fence_state.clone(), room_for_bundles: 0 })
    }

    /// Fences off every earlier write, and finishes any commit that was decided and left unfinished.
    pub fn settle(&mut self) -> Result<(), StoreError> {
        if !self.fence_state().is_settled {
            self.write(&[])?;
            for changes in self.intent()? {
                self.write(&changes)?;
            }
            self.write(&[end_of_intent()])?;
            self.fence_state().is_settled = true;
        }
        Ok(())
    }

    /// Whether a scan could see part of a commit.
    pub(crate) fn has_unfinished_commit(&mut self) -> Result<bool, StoreError> {
        self.keys.read(&[INTENT], &[INTENT, 0], 1, true).map(|marks| !marks.is_empty())
    }

    /// The transactions of a commit that is decided, and may not be finished.
    fn intent(&mut self) -> Result<Vec<Vec<StoreChange>>, StoreError> {
        let mut transactions = Vec::new();
        if self.has_unfinished_commit()? {
            self.pages(vec![INTENT, 0], &[INTENT + 1], false, |keys, _, value| {
                let damaged = |_| StoreError::new(format!("{} is damaged, in its last commit", keys.name()));
                transactions.push(postcard::from_bytes(value).map_err(damaged)?);
                Ok(true)
            })?;
        }
        Ok(transactions)
    }

    fn write(&mut self, changes: &[StoreChange]) -> Result<(), StoreError> {
        let mut fence_state = self.fence_state.lock().unwrap_or_else(PoisonError::into_inner);
        fence_state.fence.count += 1;
        fence_state.is_taken_over = fence_state.is_taken_over
            || !self.keys.write(fence_state.confirmed..fence_state.fence, changes)?;
        if fence_state.is_taken_over {
            let cause = format!("{} has another leader, or was restored from a snapshot", self.name());
            return Err(StoreError::transient(cause, "try again"));
        }
        fence_state.confirmed = fence_state.fence;
        Ok(())
    }

    fn fence_state(&self) -> MutexGuard<'_, FenceState> {
        self.fence_state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pages(
        &mut self,
        mut from: Vec<u8>,
        to: &[u8],
        keys_only: bool,
        mut visit: impl FnMut(&mut K, &[u8], &[u8]) -> Result<bool, StoreError>,
    ) -> Result<(), StoreError> {
        let (mut limit, mut ceiling) = (FIRST_PAGE_ROWS, MAX_PAGE_ROWS);
        loop {
            let page = match self.keys.read(&from, to, limit, keys_only) {
                // Large rows after small ones may have made it too large to arrive in time.
                Err(error) if error.is_transient && limit > FIRST_PAGE_ROWS => {
                    ceiling = FIRST_PAGE_ROWS.max(limit / 8);
                    limit = FIRST_PAGE_ROWS;
                    continue;
                }
                other => other?,
            };
            for (key, value) in &page {
                if !visit(&mut self.keys, key, value)? {
                    return Ok(());
                }
            }
            let Some((last, _)) = page.last().filter(|_| page.len() == limit) else { return Ok(()) };
            let bytes: usize = page.iter().map(|(key, value)| key.len() + value.len()).sum();
            from = [last, &[0][..]].concat();
            limit = (limit * PAGE_BYTES / bytes).clamp(1, ceiling.min(limit * 8));
        }
    }
}

impl<K: Keyspace> Store for FencedStore<K> {
    fn name(&self) -> String {
        self.keys.name()
    }

    fn room_for_bundles(&self) -> u64 {
        self.room_for_bundles
    }

    fn commit(&mut self, changes: &[StoreChange]) -> Result<(), StoreError> {
        self.settle()?;
        self.fence_state().is_settled = false;
        let mut transactions = plan::transactions(changes, self.keys.limits());
        if let [first, rest @ ..] = &mut transactions[..]
            && !rest.is_empty()
        {
            for (number, changes) in (0u32..).zip(&*rest) {
                let value = postcard::to_stdvec(changes).expect("changes are plain data");
                self.write(&[StoreChange::Put([&[INTENT][..], &number.to_be_bytes()].concat(), value)])?;
            }
            first.push(StoreChange::Put(vec![INTENT], Vec::new()));
            rest[rest.len() - 1].push(end_of_intent());
        }
        transactions.iter().try_for_each(|changes| self.write(changes))?;
        self.fence_state().is_settled = true;
        Ok(())
    }

    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.pages(row_key(from), &row_key(to), false, |keys, key, value| match value {
            [WHOLE, row @ ..] => visit(&key[1..], row),
            [PIECE, ..] => Ok(true),
            [HEAD, a, b, c, d, first @ ..] => {
                let (count, mut row) = (u32::from_be_bytes([*a, *b, *c, *d]), first.to_vec());
                // A piece that is missing shows in the row's checksum.
                let pieces = keys.read(&piece_key(key, 0), &piece_key(key, count), count as usize, false)?;
                for (_, piece) in &pieces {
                    row.extend(piece.get(1..).unwrap_or_default());
                }
                visit(&key[1..], &row)
            }
            _ => Err(StoreError::new(format!("{} is damaged, at the start of a row", keys.name()))),
        })
    }

    fn scan_keys(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.pages(row_key(from), &row_key(to), true, |_, key, _| {
            if plan::is_piece_key(key) { Ok(true) } else { visit(&key[1..], &[]) }
        })
    }

    fn is_taken_over(&self) -> bool {
        self.fence_state().is_taken_over
    }

    fn confirm(&mut self) -> Result<(), StoreError> {
        self.write(&[])
    }
}

fn end_of_intent() -> StoreChange {
    StoreChange::Delete(vec![INTENT], vec![INTENT + 1])
}
