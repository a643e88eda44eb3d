//! A job, from the keywords that describe it.

use std::ffi::OsString;
use std::fmt::Debug;
use std::os::unix::ffi::OsStringExt;

use kaon_client::detached::Step;
use kaon_client::spec::{KEYS, SOURCE_KEYS, SpecKey, ValueType};
use kaon_client::{Constraint, Job, Param, Source, TaskSpec};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// `kaon._flags.Flags`.
#[derive(Clone, FromPyObject)]
pub struct JobKeywords {
    command: Vec<OsString>,
    /// The keywords that are in a table of keys, each with a value as its flag would have it.
    settings: Vec<(String, OsString)>,
    inputs: Option<Vec<OsString>>,
    rows: Option<String>,
    params: Vec<(String, Vec<String>)>,
}

impl JobKeywords {
    /// It reads files, and so may block.
    pub fn into_job(self) -> PyResult<Job> {
        let (mut job, source) = self.into_parts()?;
        job.read_tasks(source).map_err(invalid)?;
        job.check().map_err(invalid)?;
        Ok(job)
    }

    /// Sets the command and each of the spec's keywords that was given.
    pub fn fill(&self, spec: &mut TaskSpec) -> PyResult<()> {
        spec.command = self.command.clone();
        self.set_keys(KEYS, spec)
    }

    /// Sets those of the keys that were given.
    pub fn set_keys<T>(&self, keys: &[SpecKey<T>], target: &mut T) -> PyResult<()> {
        for (keyword, value) in &self.settings {
            let Some(key) = keys.iter().find(|key| key.is_named(keyword)) else { continue };
            let subject = match key.value_type {
                ValueType::Counts | ValueType::PathList if key.flag != keyword => format!("a {}", key.flag),
                _ => keyword.clone(),
            };
            parse(&subject, value, |value| key.set(target, value))?;
        }
        Ok(())
    }

    /// The job has not read its tasks yet.
    pub fn into_parts(self) -> PyResult<(Job, Source)> {
        let mut job = Job::new([""; 0]);
        self.fill(&mut job.spec)?;
        let mut source = Source::default();
        self.set_keys(SOURCE_KEYS, &mut source)?;
        source.inputs = self.inputs.map(|inputs| inputs.into_iter().map(OsString::into_vec).collect());
        source.rows = self.rows.map(String::into_bytes);
        source.params = self.params.into_iter().map(|(name, values)| Param { name, values }).collect();
        Ok((job, source))
    }
}

/// `kaon.Step`.
#[derive(FromPyObject)]
pub struct StepFlags {
    name: String,
    after: Vec<String>,
    after_each: Vec<String>,
    after_any: Vec<String>,
    #[pyo3(attribute("_flags"))]
    flags: JobKeywords,
}

impl StepFlags {
    pub fn into_step(self) -> PyResult<Step> {
        let (job, source) = self.flags.into_parts()?;
        let mut step = Step::new(self.name, job);
        step.source = Some(source);
        step.after = self.after;
        step.after_each = self.after_each;
        step.after_any = self.after_any;
        Ok(step)
    }
}

pub fn constraints(texts: Vec<String>) -> PyResult<Vec<Constraint>> {
    texts.into_iter().map(|text| parse("on", text, |text| text.parse())).collect()
}

pub fn parse<S: Clone + Debug, T>(
    keyword: &str,
    text: S,
    read: impl FnOnce(S) -> Result<T, &'static str>,
) -> PyResult<T> {
    read(text.clone()).map_err(|hint| invalid(format!("{keyword} can't be {text:?}: {hint}")))
}

pub fn invalid(why: impl ToString) -> PyErr {
    PyValueError::new_err(why.to_string())
}
