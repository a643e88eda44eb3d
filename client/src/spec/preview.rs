//! What a job's tasks would run, worked out with no cluster.

use kaon_schema::Word;

use super::{BadJob, Job, Tasks, split_block};

/// One task, with its placeholders expanded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// Its index.
    pub index: u64,
    /// Its input, in a job that has inputs.
    pub input: Option<Vec<u8>>,
    /// Whether that is a [`Row`](crate::Row).
    pub has_named_input: bool,
    /// The program and its arguments.
    pub command: Vec<Vec<u8>>,
    /// The `NAME=VALUE` entries that placeholders fill. Any other may be a secret.
    pub env: Vec<Vec<u8>>,
    /// Where it starts, if the job says.
    pub cwd: Option<Vec<u8>>,
    /// The files that get its stdout and its stderr, if the job names any.
    pub outputs: [Option<Vec<u8>>; 2],
}

impl Job {
    /// Each task in turn. It reads the inputs as it goes.
    pub fn into_previews(mut self) -> Result<impl Iterator<Item = Result<Preview, BadJob>>, BadJob> {
        self.check_outputs()?;
        let mut outputs = None;
        let (template, indexes) = (self.to_submit()?.template, self.tasks.indexes());
        let inputs: Box<dyn Iterator<Item = _>> = match self.tasks {
            Tasks::Ranges(_) => Box::new(std::iter::repeat_with(|| None)),
            Tasks::Inputs(inputs) => {
                outputs = inputs.outputs;
                Box::new(inputs.source.map(Some))
            }
        };
        let script =
            template.argv.get(2).filter(|_| self.spec.shell).map(|it| String::from_utf8_lossy(&it.text));
        let [needs_index, needs_input] =
            ["KAON_INDEX", "KAON_INPUT"].map(|name| script.as_ref().is_some_and(|it| it.contains(name)));
        let most_input_bytes = template.most_input_bytes();
        Ok(indexes.into_iter().flatten().zip(inputs).map(move |(index, input)| {
            let input = input.transpose().map_err(BadJob::Input)?;
            let input = if template.has_blocks { input.map(|block| split_block(block).0) } else { input };
            let bytes = input.as_deref().unwrap_or_default();
            if bytes.len() > most_input_bytes {
                return Err(BadJob::CommandTooLong(index));
            }
            if let Some(outputs) = &mut outputs {
                outputs.add(index, bytes)?;
            }
            let (filling, mut command) = (template.filling(index, bytes, 1), Vec::new());
            let expand = |word: &Word| word.expanded(&filling);
            for word in &template.argv {
                filling.for_each_line(word, |filling| command.push(word.expanded(filling)));
            }
            let mut env = Vec::from_iter(template.env.iter().filter(|it| !it.holes.is_empty()).map(expand));
            if needs_index {
                env.push(format!("KAON_INDEX={index}").into_bytes());
            }
            if needs_input && !template.has_batches {
                env.push([b"KAON_INPUT=", bytes].concat());
            }
            Ok(Preview {
                index,
                has_named_input: template.has_named_inputs,
                command,
                env,
                cwd: Some(expand(&template.cwd)).filter(|cwd| !cwd.is_empty()),
                outputs: [&template.stdout_path, &template.stderr_path].map(|path| path.as_ref().map(expand)),
                input,
            })
        }))
    }
}
