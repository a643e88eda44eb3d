//! Reads FlatBuffers tables from bytes that nobody has verified. `None` means that they need the verifier.

use std::cell::Cell;

use flatbuffers::VOffsetT;

use crate::frame::max_apparent_size;

/// Within the verifier's limit of a million.
const MAX_TABLES: usize = 500_000;

pub(super) struct Reader<'a> {
    body: &'a [u8],
    /// What is left of the frame's [`max_apparent_size`]. Everything is charged at least what the verifier would charge.
    budget: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(body: &'a [u8]) -> Self {
        Self { body, budget: Cell::new(max_apparent_size(body)) }
    }

    pub fn root(&'a self) -> Option<TableReader<'a>> {
        self.table(0)
    }

    #[inline(always)]
    fn charge(&self, bytes: usize) -> Option<()> {
        self.budget.set(self.budget.get().checked_sub(bytes)?);
        Some(())
    }

    /// A scalar, which must be aligned to its size.
    #[inline(always)]
    fn scalar<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.body.get(at..)?.first_chunk().copied().filter(|_| at.is_multiple_of(N))
    }

    /// Where the offset at `from` points.
    #[inline(always)]
    fn follow(&self, from: usize) -> Option<usize> {
        from.checked_add(u32::from_le_bytes(self.scalar(from)?) as usize)
    }

    #[inline(always)]
    fn table(&'a self, from: usize) -> Option<TableReader<'a>> {
        let at = self.follow(from)?;
        let vtable_at =
            at.checked_add_signed((i32::from_le_bytes(self.scalar(at)?) as isize).checked_neg()?)?;
        let vtable_bytes = usize::from(u16::from_le_bytes(self.scalar(vtable_at)?));
        let vtable =
            self.body.get(vtable_at..)?.get(..vtable_bytes).filter(|it| it.len().is_multiple_of(2))?;
        // Each slot of two bytes is read twice, and has a field of up to eight.
        self.charge(16 + 6 * vtable.len())?;
        Some(TableReader { reader: self, at, vtable })
    }

    /// Where the items of the vector at `from` begin, and their bytes.
    fn vector(&self, from: usize, item_bytes: usize) -> Option<(usize, &'a [u8])> {
        let at = self.follow(from)?;
        let bytes = (u32::from_le_bytes(self.scalar(at)?) as usize).checked_mul(item_bytes)?;
        self.charge(bytes.checked_add(8)?)?;
        Some((at + 4, self.body.get(at + 4..)?.get(..bytes)?))
    }
}

/// A field that is absent reads as zero or empty.
pub(super) struct TableReader<'a> {
    reader: &'a Reader<'a>,
    at: usize,
    vtable: &'a [u8],
}

impl<'a> TableReader<'a> {
    /// Where the field is, if it is present.
    #[inline(always)]
    fn field(&self, slot: VOffsetT) -> Option<usize> {
        let offset = u16::from_le_bytes(*self.vtable.get(slot.into()..)?.first_chunk()?);
        (offset > 0).then(|| self.at + usize::from(offset))
    }

    #[inline(always)]
    pub fn u64(&self, slot: VOffsetT) -> Option<u64> {
        self.field(slot).map_or(Some(0), |at| self.reader.scalar(at).map(u64::from_le_bytes))
    }

    #[inline(always)]
    pub fn u32(&self, slot: VOffsetT) -> Option<u32> {
        self.field(slot).map_or(Some(0), |at| self.reader.scalar(at).map(u32::from_le_bytes))
    }

    /// The inner `None` is for an absent field.
    #[inline(always)]
    pub fn u8(&self, slot: VOffsetT) -> Option<Option<u8>> {
        self.field(slot).map_or(Some(None), |at| self.reader.body.get(at).copied().map(Some))
    }

    #[inline(always)]
    pub fn bool(&self, slot: VOffsetT) -> Option<bool> {
        Some(self.u8(slot)?.is_some_and(|byte| byte != 0))
    }

    #[inline(always)]
    pub fn bytes(&self, slot: VOffsetT) -> Option<Vec<u8>> {
        let Some(from) = self.field(slot) else { return Some(Vec::new()) };
        Some(self.reader.vector(from, 1)?.1.to_vec())
    }

    #[inline(always)]
    pub fn string(&self, slot: VOffsetT) -> Option<String> {
        let Some(from) = self.field(slot) else { return Some(String::new()) };
        let (at, bytes) = self.reader.vector(from, 1)?;
        let is_terminated = self.reader.body.get(at + bytes.len()) == Some(&0);
        str::from_utf8(bytes).ok().filter(|_| is_terminated).map(str::to_owned)
    }

    pub fn table(&self, slot: VOffsetT) -> Option<Self> {
        self.reader.table(self.field(slot)?)
    }

    pub fn tables<T>(&self, slot: VOffsetT, read: impl Fn(&Self) -> Option<T>) -> Option<Vec<T>> {
        let Some(from) = self.field(slot) else { return Some(Vec::new()) };
        let (first, offsets) = self.reader.vector(from, 4)?;
        let count = Some(offsets.len() / 4).filter(|&count| count <= MAX_TABLES)?;
        let mut items = Vec::with_capacity(count);
        for index in 0..count {
            items.push(read(&self.reader.table(first + 4 * index)?)?);
        }
        Some(items)
    }
}
