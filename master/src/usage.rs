//! What has been leased in each day, by each user and on each agent. No I/O.
//!
//! The allocator meters the leases, and sends a [`UsageReading`] every few seconds, before an answer, and when the master
//! stops. It knows nothing of jobs, so every kind of work counts, and forgetting a job changes nothing here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use kaon_runtime::ConnId;
use kaon_schema::message::{AskUsage, Denial, Denied, UsageKey, UsageList, UsageRow};

use crate::journal::Journal;
use crate::store::rows::{RowKind, StoredUsage};

const DAY_US: u64 = 86_400_000_000;
const KEPT_DAYS: u64 = 400;
/// The most pairs of a name and a day that are kept, for users and for agents. The oldest days go first.
const MAX_ENTRIES: usize = 400_000;
/// What new names count under, once one day alone has that many.
const OTHERS: &str = "(others)";
/// A day's names are stored in this many rows, so that a large cluster has neither huge rows nor very many.
const GROUPS: u32 = 16;
const ROWS_PER_LIST: usize = 2048;

/// Names, and the cpus times microseconds that each has leased since the last reading.
#[derive(Default)]
pub(crate) struct UsageReading {
    pub users: Vec<(Arc<str>, u64)>,
    pub agents: Vec<(Arc<str>, u64)>,
}

/// What follows once a reading is recorded.
pub(crate) enum ReadingPurpose {
    Store,
    Answer(ConnId, AskUsage),
    Stop,
}

pub(crate) struct UsageTable {
    users: DailyUsage,
    agents: DailyUsage,
}

impl UsageTable {
    pub fn load(rows: Vec<([u64; 2], StoredUsage)>) -> Self {
        let mut table = Self { users: DailyUsage::new(0), agents: DailyUsage::new(1) };
        for ([number, day], amounts) in rows {
            let usage = if number == table.users.number { &mut table.users } else { &mut table.agents };
            for (name, cpu_us) in amounts {
                usage.add(&name, day, cpu_us);
            }
            usage.unwritten.clear();
        }
        table
    }

    /// A reading counts toward the day on which it comes. While the store can't be written, it waits for a later one.
    pub fn record(&mut self, reading: UsageReading, now_us: u64, journal: &mut Journal) {
        let today = now_us / DAY_US;
        for (usage, amounts) in [(&mut self.users, reading.users), (&mut self.agents, reading.agents)] {
            for (name, cpu_us) in amounts {
                let is_full = usage.days.get(&today).is_some_and(|&names| names >= MAX_ENTRIES);
                let name = if is_full && !usage.by_name.contains_key(&*name) { OTHERS } else { &name };
                usage.add(name, today, cpu_us);
            }
            usage.expire(today);
            if journal.check_writable().is_ok() {
                usage.write(journal);
            }
        }
    }

    pub fn list(&self, ask: &AskUsage, now_us: u64) -> Result<UsageList, Denied> {
        let first_day = ask.since_us.map_or(0, |us| now_us.saturating_sub(us) / DAY_US);
        let usage = match ask.by {
            UsageKey::Agent if !ask.user.is_empty() => {
                return Err(Denied::new(Denial::Invalid, "an agent's usage is kept for all users together"));
            }
            UsageKey::Agent => &self.agents,
            UsageKey::User | UsageKey::Day => &self.users,
        };
        let after = if ask.by == UsageKey::Day { "" } else { &ask.after };
        let names = usage.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let recent = names
            .filter(|(name, _)| ask.user.is_empty() || **name == ask.user)
            .map(|(name, days)| (name, &days[days.partition_point(|&(day, _)| day < first_day)..]))
            .filter(|(_, days)| !days.is_empty());
        if ask.by != UsageKey::Day {
            let sum =
                |days: &[(u64, u64)]| days.iter().fold(0u64, |sum, (_, cpu_us)| sum.saturating_add(*cpu_us));
            let rows = recent
                .take(ROWS_PER_LIST)
                .map(|(name, days)| UsageRow { key: name.clone(), cpu_us: sum(days) });
            let rows = Vec::from_iter(rows);
            return Ok(UsageList { last: rows.len() < ROWS_PER_LIST, rows });
        }
        let mut sums = BTreeMap::<u64, u64>::new();
        for &(day, cpu_us) in recent.flat_map(|(_, days)| days) {
            let sum = sums.entry(day).or_default();
            *sum = sum.saturating_add(cpu_us);
        }
        let rows = sums.into_iter().map(|(day, cpu_us)| UsageRow { key: date(day), cpu_us });
        Ok(UsageList { rows: rows.filter(|row| row.key > ask.after).collect(), last: true })
    }
}

/// The usage of all users, or that of all agents.
struct DailyUsage {
    /// The first number in its rows' keys.
    number: u64,
    /// Each name's days in order, with their amounts.
    by_name: BTreeMap<String, Vec<(u64, u64)>>,
    /// How many names each day has.
    days: BTreeMap<u64, usize>,
    /// The day and the group of each row that has changed.
    unwritten: BTreeSet<(u64, u64)>,
    /// The days whose rows have yet to be deleted.
    expired: BTreeSet<u64>,
}

impl DailyUsage {
    fn new(number: u64) -> Self {
        let (by_name, days, unwritten, expired) = Default::default();
        Self { number, by_name, days, unwritten, expired }
    }

    fn add(&mut self, name: &str, day: u64, cpu_us: u64) {
        let days = match self.by_name.get_mut(name) {
            Some(days) => days,
            None => self.by_name.entry(name.into()).or_default(),
        };
        match days.binary_search_by_key(&day, |&(day, _)| day) {
            Ok(at) => days[at].1 = days[at].1.saturating_add(cpu_us),
            Err(at) => {
                days.insert(at, (day, cpu_us));
                *self.days.entry(day).or_default() += 1;
            }
        }
        self.unwritten.insert((day, group_of(name)));
    }

    fn expire(&mut self, today: u64) {
        let (mut entries, mut last_expired) = (self.days.values().sum::<usize>(), None);
        while let Some(oldest) = self.days.first_entry()
            && *oldest.key() < today
            && (entries > MAX_ENTRIES || today - oldest.key() >= KEPT_DAYS)
        {
            let (day, names) = oldest.remove_entry();
            entries -= names;
            self.expired.insert(day);
            last_expired = Some(day);
        }
        if let Some(last) = last_expired {
            self.by_name.retain(|_, days| {
                days.retain(|&(day, _)| day > last);
                !days.is_empty()
            });
        }
    }

    fn write(&mut self, journal: &mut Journal) {
        for day in std::mem::take(&mut self.expired) {
            journal.write_row(RowKind::Usage.delete(&[self.number, day]));
        }
        let Some(&(first_day, _)) = self.unwritten.first() else { return };
        let mut rows = BTreeMap::<(u64, u64), Vec<(&str, u64)>>::new();
        for (name, days) in &self.by_name {
            for &(day, cpu_us) in days.iter().rev().take_while(|(day, _)| *day >= first_day) {
                let key = (day, group_of(name));
                if self.unwritten.contains(&key) {
                    rows.entry(key).or_default().push((name, cpu_us));
                }
            }
        }
        for ((day, group), row) in rows {
            journal.write_row(RowKind::Usage.put(&[self.number, day, group], &row));
        }
        self.unwritten.clear();
    }
}

/// Stored rows depend on it, so it must never change.
fn group_of(name: &str) -> u64 {
    (kaon_schema::home_shard(name) % GROUPS).into()
}

fn date(day: u64) -> String {
    // The last day that has a four-digit year.
    const LAST_DAY: u64 = 2_932_896;
    let start = SystemTime::UNIX_EPOCH + Duration::from_micros(day.min(LAST_DAY) * DAY_US);
    format!("{:.10}", humantime::format_rfc3339_seconds(start).to_string())
}
