//! Pages of a job's results. A page costs the same wherever it is, and nothing is kept between two.

use std::fmt;
use std::str::FromStr;

use kaon_client::detached::{Jobs, Results};
use kaon_client::{JobId, json};
use kaon_schema::message::Cursor;

use super::Answer;
use crate::query::{self, Query};
use crate::summary::PREVIEW_BYTES;

/// The master gives results in slices, so a place is the start of one, and how many of it are behind.
#[derive(Clone, Copy, Default)]
struct Place {
    slice: Cursor,
    behind: u16,
}

impl FromStr for Place {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers: Result<Vec<u64>, _> = text.split('-').map(str::parse).collect();
        let Ok(&[result, rest, behind]) = numbers.as_deref() else { return Err(()) };
        Ok(Self { slice: Cursor { result, rest }, behind: behind.try_into().map_err(drop)? })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}-{}", self.slice.result, self.slice.rest, self.behind)
    }
}

pub fn page(jobs: &mut Jobs, job: JobId, query: Query) -> Answer {
    let (start, limit) = (query.start::<Place>()?.unwrap_or_default(), query.limit()?);
    let (mut results, mut items) = (Results::from_cursor(job, start.slice), Vec::new());
    let (mut place, mut to_skip) = (Place { behind: 0, ..start }, start.behind);
    while let Some(result) = results.next_without_output(jobs)? {
        if items.len() == limit {
            return Ok(query::page(items, Some(place)));
        }
        match to_skip.checked_sub(1) {
            Some(fewer) => to_skip = fewer,
            None => items.push(json::preview(&result, PREVIEW_BYTES)),
        }
        place = match results.has_queued() {
            true => Place { behind: place.behind.saturating_add(1), ..place },
            false => Place { slice: results.cursor(), behind: 0 },
        };
    }
    Ok(query::page(items, None::<Place>))
}
