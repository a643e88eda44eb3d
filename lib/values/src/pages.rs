//! A map from indexes that mostly come in runs. A graph can have millions of calls, and a hash table of their entries
//! would leave half its memory empty.

use rustc_hash::FxHashMap;

/// A page with one live entry wastes the rest.
const PAGE_ENTRIES: u64 = 16;

struct Page<T> {
    entries: [Option<T>; PAGE_ENTRIES as usize],
    count: u32,
}

pub(crate) struct Pages<T>(FxHashMap<u64, Box<Page<T>>>);

impl<T> Default for Pages<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Pages<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, index: u64) -> Option<&T> {
        self.0.get(&(index / PAGE_ENTRIES))?.entries[(index % PAGE_ENTRIES) as usize].as_ref()
    }

    pub fn get_mut(&mut self, index: u64) -> Option<&mut T> {
        self.0.get_mut(&(index / PAGE_ENTRIES))?.entries[(index % PAGE_ENTRIES) as usize].as_mut()
    }

    pub fn insert(&mut self, index: u64, entry: T) {
        let new_page = || Box::new(Page { entries: Default::default(), count: 0 });
        let page = self.0.entry(index / PAGE_ENTRIES).or_insert_with(new_page);
        if page.entries[(index % PAGE_ENTRIES) as usize].replace(entry).is_none() {
            page.count += 1;
        }
    }

    pub fn remove(&mut self, index: u64) -> Option<T> {
        let page = self.0.get_mut(&(index / PAGE_ENTRIES))?;
        let entry = page.entries[(index % PAGE_ENTRIES) as usize].take()?;
        page.count -= 1;
        if page.count == 0 {
            self.0.remove(&(index / PAGE_ENTRIES));
        }
        Some(entry)
    }

    /// The indexes of the entries that `is_wanted` picks, in order.
    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<u64> {
        let mut found = Vec::new();
        for (&number, page) in &self.0 {
            for (index, entry) in (number * PAGE_ENTRIES..).zip(&page.entries) {
                if entry.as_ref().is_some_and(&is_wanted) {
                    found.push(index);
                }
            }
        }
        found.sort_unstable();
        found
    }
}
