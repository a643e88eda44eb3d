//! Reads a graph from a TOML file.

use std::collections::BTreeMap;
use std::path::Path;

use kaon_runtime::state::{self, FileFault};
use serde::Deserialize;
use toml::Spanned;

use super::{BadGraph, Graph, Step};
use crate::spec::toml_values::{List, OwnKeys, SpecTable, TableArray, Text};
use crate::spec::{BadJob, Job, Param, SOURCE_KEYS, Source, SpecKey, TaskSpec, Tasks};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphFile {
    name: Option<Text>,
    #[serde(default, alias = "steps")]
    step: TableArray<SpecTable<StepKeys>>,
}

/// The keys of a `[[step]]` beside those of its [`TaskSpec`] and [`SOURCE_KEYS`].
#[derive(Default, Deserialize)]
#[serde(default)]
struct StepKeys {
    name: Option<Text>,
    after: List<Text>,
    after_each: List<Text>,
    after_any: List<Text>,
    #[serde(alias = "params")]
    param: BTreeMap<Spanned<String>, List<Text>>,
}

impl OwnKeys for StepKeys {
    type Settings = Source;
    const EXPECTING: &str = "a [[step]] table, with two pairs of brackets";
    const IS_JOB: bool = true;

    fn keys() -> &'static [SpecKey<Source>] {
        SOURCE_KEYS
    }

    fn names_commands(source: &Source) -> bool {
        source.commands.is_some()
    }

    fn default_spec() -> TaskSpec {
        TaskSpec::new([""; 0])
    }
}

impl Graph {
    /// Reads and checks a TOML file. Returns the graph, and its name if the file gives one. Relative paths are from this
    /// process's directory.
    pub fn read(path: &Path) -> Result<(Self, Option<String>), BadJob> {
        let GraphFile { name, step: TableArray(steps) } = state::read(path)?;
        let invalid = |why: String| FileFault::Invalid(why).at(path);
        if steps.is_empty() || steps.iter().any(|step| step.own.name.is_none()) {
            return Err(
                invalid("give each step a [[step]] table, with a `name` and a `command`".into()).into()
            );
        }
        let graph = steps.into_iter().map(into_step).collect::<Result<_, _>>().and_then(Self::new);
        Ok((graph.map_err(|why| invalid(why.to_string()))?, name.map(|name| name.0)))
    }
}

fn into_step(mut table: SpecTable<StepKeys>) -> Result<Step, BadGraph> {
    let name = table.own.name.take().map(|name| name.0).unwrap_or_default();
    let spec = table.take_spec().map_err(|hint| BadGraph::Step(name.clone(), hint.into()))?;
    let keys = table.own;
    let texts = |list: List<Text>| Vec::from_iter(list.0.into_iter().map(|text| text.0));
    // The last parameter changes fastest, so they keep the file's order.
    let mut params = Vec::from_iter(keys.param);
    params.sort_by_key(|(name, _)| name.span().start);
    let params =
        params.into_iter().map(|(name, values)| Param { name: name.into_inner(), values: texts(values) });
    let source = Source { params: params.collect(), ..table.settings };
    Ok(Step {
        source: Some(source),
        after: texts(keys.after),
        after_each: texts(keys.after_each),
        after_any: texts(keys.after_any),
        ..Step::new(name, Job::from_spec(spec, Tasks::count(1)))
    })
}
