//! `--dry-run`: prints what each task would run.

use std::borrow::Cow;

use kaon_client::detached::Graph;
use kaon_client::{Job, Preview, Stream, json};
use serde::Serialize;

use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};

/// One task, with `--json`.
#[derive(Serialize)]
struct DryRunLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<&'a str>,
    index: u64,
    input: Option<json::InputJson<'a>>,
    command: Vec<Cow<'a, str>>,
    env: Vec<Cow<'a, str>>,
    cwd: Option<Cow<'a, str>>,
    stdout: Option<Cow<'a, str>>,
    stderr: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_base64: Option<String>,
}

pub fn print(job: Job, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    print_tasks(job, None, is_json, sink)
}

/// Prints the steps in an order that they could run in.
pub fn print_graph(graph: Graph, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    for step in graph.into_steps() {
        if !is_json {
            sink.write(Stream::Stdout, format!("# {}\n", step.name).as_bytes())?;
        }
        print_tasks(step.job, Some(&step.name), is_json, sink)?;
    }
    Ok(status::SUCCESS)
}

fn print_tasks(job: Job, step: Option<&str>, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    if let Some(image) = job.image.as_ref().filter(|_| !is_json) {
        sink.say(&escape_control(&format!("these would run in containers of {image}, and not on the host")))?;
    }
    for task in job.into_previews().map_err(Failure::usage)? {
        let task = task.map_err(Failure::usage)?;
        let mut line = if is_json { as_json(&task, step) } else { as_script(&task) };
        line.push(b'\n');
        sink.write(Stream::Stdout, &line)?;
    }
    Ok(status::SUCCESS)
}

fn as_json(task: &Preview, step: Option<&str>) -> Vec<u8> {
    let (input, base64) = task.input.as_deref().map(|it| json::input(it, task.has_named_input)).unzip();
    let [command, env] =
        [&task.command, &task.env].map(|all| all.iter().map(|it| String::from_utf8_lossy(it)).collect());
    let [cwd, stdout, stderr] = [&task.cwd, &task.outputs[0], &task.outputs[1]]
        .map(|path| path.as_deref().map(String::from_utf8_lossy));
    let line = DryRunLine {
        step,
        index: task.index,
        input,
        command,
        env,
        cwd,
        stdout,
        stderr,
        input_base64: base64.flatten(),
    };
    serde_json::to_vec(&line).expect("strings and numbers serialize")
}

/// A line of `sh` that does what the task would do.
fn as_script(task: &Preview) -> Vec<u8> {
    let assignment = |entry: &Vec<u8>| {
        let (name, value) =
            entry.split_at(entry.iter().position(|&byte| byte == b'=').map_or(0, |at| at + 1));
        [quoted(name), quoted(value)].concat()
    };
    let mut words = Vec::from_iter(task.env.iter().map(assignment));
    for (at, word) in task.command.iter().enumerate() {
        // Unquoted, a program whose name has `=` would be read as an assignment.
        words.push(if at == 0 && word.contains(&b'=') { in_quotes(word) } else { quoted(word) });
    }
    for (operator, path) in [&b">"[..], b"2>"].into_iter().zip(&task.outputs) {
        if let Some(path) = path {
            words.push([operator, &quoted(path)].concat());
        }
    }
    let line = words.join(&b' ');
    match &task.cwd {
        Some(cwd) => [&b"(cd "[..], &quoted(cwd), b" && ", &line, b")"].concat(),
        None => line,
    }
}

/// Quotes a word if it needs it. `shell_words` takes only UTF-8, and an input may be any bytes.
fn quoted(word: &[u8]) -> Vec<u8> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) { word.into() } else { in_quotes(word) }
}

fn in_quotes(word: &[u8]) -> Vec<u8> {
    [b"'", &Vec::from_iter(word.split(|&byte| byte == b'\'')).join(&br"'\''"[..])[..], b"'"].concat()
}
