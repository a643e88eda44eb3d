//! Writes FlatBuffers tables front to back, straight into an outbox. An offset is filled in when its target is written.

use flatbuffers::VOffsetT;

/// Room for the largest table here, and for its vtable.
const TABLE_BYTES: usize = 192;
const VTABLE_BYTES: usize = 64;

/// One table's fields. Add the widest first, so that none needs padding. Zeros and empty vectors are left out.
pub(super) struct TableWriter {
    /// It begins with the offset of the vtable.
    fields: [u8; TABLE_BYTES],
    len: usize,
    vtable: [u8; VTABLE_BYTES],
    vtable_len: usize,
    /// A bit for each field that is present. Tables of one type that have the same bits share a vtable.
    shape: u32,
}

impl TableWriter {
    #[inline(always)]
    pub fn new() -> Self {
        Self { fields: [0; TABLE_BYTES], len: 4, vtable: [0; VTABLE_BYTES], vtable_len: 4, shape: 0 }
    }

    #[inline(always)]
    fn add<const N: usize>(&mut self, slot: VOffsetT, bytes: [u8; N]) {
        let slot = usize::from(slot);
        self.fields[self.len..self.len + N].copy_from_slice(&bytes);
        self.vtable[slot..slot + 2].copy_from_slice(&(self.len as u16).to_le_bytes());
        self.len += N;
        self.vtable_len = self.vtable_len.max(slot + 2);
        self.shape |= 1 << (slot / 2);
    }

    #[inline(always)]
    pub fn u64(&mut self, slot: VOffsetT, value: u64) {
        if value != 0 {
            self.add(slot, value.to_le_bytes());
        }
    }

    #[inline(always)]
    pub fn u32(&mut self, slot: VOffsetT, value: u32) {
        if value != 0 {
            self.add(slot, value.to_le_bytes());
        }
    }

    #[inline(always)]
    pub fn u8(&mut self, slot: VOffsetT, value: Option<u8>) {
        if let Some(value) = value {
            self.add(slot, [value]);
        }
    }

    /// Leaves room for an offset, and returns its place in the table.
    #[inline(always)]
    pub fn offset(&mut self, slot: VOffsetT, is_present: bool) -> usize {
        let place = self.len;
        if is_present {
            self.add(slot, [0; 4]);
        }
        place
    }
}

/// Places count from the start of the FlatBuffer. `from` is the place of the offset that leads to what is written.
pub(super) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    /// The shapes and places of the latest vtables, in a vector of tables.
    vtables: Option<[(u32, usize); 4]>,
}

impl<'a> Writer<'a> {
    /// The place of the offset of the root table.
    pub const ROOT: usize = 0;

    pub fn new(out: &'a mut Vec<u8>) -> Self {
        let start = out.len();
        out.extend_from_slice(&[0; 4]);
        Self { out, start, vtables: None }
    }

    /// Pads until the next place is `remainder` beyond a multiple of `alignment`, and returns that place.
    #[inline(always)]
    fn align(&mut self, alignment: usize, remainder: usize) -> usize {
        let end = self.out.len() - self.start;
        let place = end + remainder.wrapping_sub(end) % alignment;
        self.out.extend_from_slice(&[0; 8]);
        self.out.truncate(self.start + place);
        place
    }

    #[inline(always)]
    fn set(&mut self, place: usize, value: usize) {
        self.out[self.start + place..][..4].copy_from_slice(&(value as u32).to_le_bytes());
    }

    /// Returns the table's place.
    #[inline(always)]
    pub fn table(&mut self, from: usize, table: &TableWriter) -> usize {
        let known = self.vtables.as_ref().and_then(|all| all.iter().find(|(shape, _)| *shape == table.shape));
        let vtable_at = match known {
            Some(&(_, place)) => place,
            None => self.vtable(table),
        };
        let at = self.align(8, 4);
        self.out.extend_from_slice(&table.fields[..table.len]);
        self.set(at, at - vtable_at);
        self.set(from, at - from);
        at
    }

    fn vtable(&mut self, table: &TableWriter) -> usize {
        let at = self.align(2, 0);
        self.out.extend_from_slice(&(table.vtable_len as u16).to_le_bytes());
        self.out.extend_from_slice(&(table.len as u16).to_le_bytes());
        self.out.extend_from_slice(&table.vtable[4..table.vtable_len]);
        if let Some(vtables) = &mut self.vtables {
            vtables.rotate_right(1);
            vtables[0] = (table.shape, at);
        }
        at
    }

    /// Returns the place of the first item.
    fn begin_vector(&mut self, from: usize, count: usize) -> usize {
        let at = self.align(4, 0);
        self.out.extend_from_slice(&(count as u32).to_le_bytes());
        self.set(from, at - from);
        at + 4
    }

    #[inline(always)]
    pub fn bytes(&mut self, from: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.begin_vector(from, bytes.len());
            self.out.extend_from_slice(bytes);
        }
    }

    #[inline(always)]
    pub fn string(&mut self, from: usize, text: &str) {
        if !text.is_empty() {
            self.bytes(from, text.as_bytes());
            self.out.push(0);
        }
    }

    /// `write` writes one item, which has no tables inside.
    pub fn tables<T>(&mut self, from: usize, items: &[T], write: impl Fn(&mut Self, usize, &T)) {
        if items.is_empty() {
            return;
        }
        let first = self.begin_vector(from, items.len());
        self.out.resize(self.out.len() + 4 * items.len(), 0);
        // No table has every bit.
        self.vtables = Some([(u32::MAX, 0); 4]);
        for (index, item) in items.iter().enumerate() {
            write(self, first + 4 * index, item);
        }
        self.vtables = None;
    }
}
