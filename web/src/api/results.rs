//! The route that pages through a job's results. Every page costs the same, and no state is kept between pages.

use std::fmt;
use std::str::FromStr;

use kaon_client::detached::{Jobs, Results};
use kaon_client::{JobId, json};
use kaon_schema::message::Cursor;

use super::ApiResult;
use crate::query::{self, Query};
use crate::summary::PREVIEW_BYTES;

/// A position in the results. The master returns them in slices, so this is the start of a slice, and how many of its
/// results to skip.
#[derive(Clone, Copy, Default)]
struct ResultsPosition {
    slice: Cursor,
    skip: u16,
}

impl FromStr for ResultsPosition {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers: Result<Vec<u64>, _> = text.split('-').map(str::parse).collect();
        let Ok(&[result, rest, skip]) = numbers.as_deref() else { return Err(()) };
        Ok(Self { slice: Cursor { result, rest }, skip: skip.try_into().map_err(drop)? })
    }
}

impl fmt::Display for ResultsPosition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}-{}", self.slice.result, self.slice.rest, self.skip)
    }
}

pub fn page(jobs: &mut Jobs, job: JobId, query: Query) -> ApiResult {
    let (start, limit) = (query.start::<ResultsPosition>()?.unwrap_or_default(), query.limit()?);
    let (mut results, mut items) = (Results::from_cursor(job, start.slice), Vec::new());
    let (mut position, mut left_to_skip) = (ResultsPosition { skip: 0, ..start }, start.skip);
    while let Some(result) = results.next_without_output(jobs)? {
        if items.len() == limit {
            return Ok(query::page(items, Some(position)));
        }
        match left_to_skip.checked_sub(1) {
            Some(fewer) => left_to_skip = fewer,
            None => items.push(json::preview(&result, PREVIEW_BYTES)),
        }
        position = if results.has_queued() {
            ResultsPosition { skip: position.skip.saturating_add(1), ..position }
        } else {
            ResultsPosition { slice: results.cursor(), skip: 0 }
        };
    }
    Ok(query::page(items, None::<ResultsPosition>))
}
