//! Turns a job's template and a task into the strings that `execve` takes.

use std::cell::Cell;
use std::ffi::CStr;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;

use kaon_schema::message::{Assign, Task};
use kaon_schema::{JobId, Template, Word, limits};
use rustix::thread::CpuSet;

use super::images::Image;
use super::running::Holdings;

/// Where programs are looked for when a task has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

const MOST_PATH_ENTRIES: usize = 4096;

/// What a job's tasks see as `/`.
#[derive(Clone)]
pub enum Root {
    /// The host's own.
    Host,
    /// An image that the agent is fetching.
    Awaited,
    /// An image.
    Image(Rc<Image>),
    /// An image that can't be had, for this reason.
    Missing(String),
}

/// What all tasks of one job share on this agent.
pub struct Assignment {
    pub(super) job: JobId,
    pub(super) root: Root,
    agent: String,
    pub(super) template: Arc<Template>,
    pub(super) durable: bool,
    /// `NAME=VALUE` entries, each ended by a NUL.
    env: Vec<u8>,
    env_starts: Vec<usize>,
    path: Vec<u8>,
    input_holes: usize,
    /// Which entry of the path held the program, where all tasks run the same one.
    found_at: Option<Cell<usize>>,
}

impl Assignment {
    /// For the agent of this name.
    pub fn new(Assign { job, mut template, durable, .. }: Assign, mut root: Root, agent: &str) -> Self {
        if let Root::Image(image) = &root {
            image.complete(Arc::make_mut(&mut template));
            if template.argv.is_empty() {
                root = Root::Missing("the image has no command of its own; give one after --".into());
            }
        }
        let mut env = template.inherited_env.clone();
        env.extend(template.service.iter().flat_map(|it| format!("KAON_SERVICE={}\0", it.name).into_bytes()));
        env.extend(format!("KAON_JOB={}\0KAON_AGENT={agent}\0", job.0).bytes());
        let (mut env_starts, mut path, mut start) = (Vec::new(), DEFAULT_PATH, 0);
        while let Ok(entry) = CStr::from_bytes_until_nul(&env[start..]) {
            // The first entry of a name counts, and the task's own ports come after these.
            let name = entry
                .to_bytes()
                .split(|&byte| byte == b'=')
                .next()
                .and_then(|name| name.strip_prefix(b"PORT"));
            let is_port = name.is_some_and(|rest| rest == b"S" || rest.iter().all(u8::is_ascii_digit));
            env_starts.extend((template.ports == 0 || !is_port).then_some(start));
            path = entry.to_bytes().strip_prefix(b"PATH=").unwrap_or(path);
            start += entry.count_bytes() + 1;
        }
        let found_at = template.starts_alike().then(Cell::default);
        Self {
            job,
            root,
            agent: agent.to_owned(),
            path: path.to_vec(),
            input_holes: template.input_holes(),
            found_at,
            template,
            durable,
            env,
            env_starts,
        }
    }

    /// The same, now that its image has come or failed.
    pub(super) fn in_root(&self, root: Root) -> Self {
        let assign = Assign {
            job: self.job,
            template: self.template.clone(),
            durable: self.durable,
            ..Assign::default()
        };
        Self::new(assign, root, &self.agent)
    }

    /// For a script that runs beside one of its tasks.
    pub(super) fn for_script(&self, script: &str, timeout_us: u64) -> Self {
        let argv = ["/bin/sh", "-c", script].map(Word::literal).to_vec();
        let template = Template {
            argv,
            timeout_us: Some(timeout_us),
            grace_us: None,
            live: false,
            ..(*self.template).clone()
        };
        let assign = Assign { job: self.job, template: Arc::new(template), ..Assign::default() };
        Self { root: self.root.clone(), ..Self::new(assign, Root::Host, &self.agent) }
    }

    /// Whether a task's command is small enough to be worth making.
    pub fn can_expand(&self, task: &Task) -> bool {
        self.input_holes.saturating_mul(task.input.len()) <= limits::EXPANDED_BYTES
    }
}

/// One task's strings, and the null-ended arrays of their addresses. The addresses hold while this lives.
pub(super) struct Command {
    assignment: Rc<Assignment>,
    /// The directory, the arguments, the task's own variables and the files to try, each ended by a NUL.
    strings: Vec<u8>,
    pub argv: Vec<*const u8>,
    pub envp: Vec<*const u8>,
    /// The files that the program's name may stand for, in order.
    pub files: Vec<*const u8>,
    /// Those that it is pinned to.
    pub cpus: Option<Box<CpuSet>>,
}

impl Command {
    pub fn new(assignment: Rc<Assignment>, task: &Task, holdings: &Holdings) -> Self {
        let ports = holdings.port_numbers();
        let template = &assignment.template;
        let mut strings = Strings { bytes: Vec::with_capacity(1024), starts: Vec::with_capacity(32) };
        strings.push(|out| {
            template.cwd.expand(task.index, &task.input, out);
            if !out.starts_with(b"/") {
                let slash = (!out.is_empty() && !template.base_dir.ends_with(b"/")).then_some(&b'/');
                out.splice(..0, template.base_dir.iter().chain(slash).copied());
            }
        });
        for word in template.argv.iter().chain(&template.env) {
            strings.push(|out| word.expand(task.index, &task.input, out));
        }
        let first_variable = 1 + template.argv.len();
        let own_path =
            (first_variable..strings.starts.len()).find_map(|at| strings.get(at).strip_prefix(b"PATH="));
        let (own_path, program) = (own_path.map(<[u8]>::to_vec), strings.get(1).to_vec());

        strings.push(|out| _ = write!(out, "KAON_INDEX={}", task.index));
        strings.push(|out| _ = write!(out, "KAON_ATTEMPT={}", task.attempt));
        strings.push(|out| out.extend(b"KAON_INPUT=".iter().chain(&task.input)));
        if let Some(first) = ports.first() {
            strings.push(|out| _ = write!(out, "PORT={first}"));
            strings.push(|out| {
                _ = write!(out, "PORTS={}", Vec::from_iter(ports.iter().map(u32::to_string)).join(","))
            });
        }
        for (at, port) in ports.iter().enumerate() {
            strings.push(|out| _ = write!(out, "PORT{at}={port}"));
        }
        if let Some(cores) = &holdings.cores {
            strings.push(|out| _ = write!(out, "KAON_CPUS={}", cores.pinned));
            if !cores.shortfalls.is_empty() {
                strings.push(|out| _ = write!(out, "KAON_SHARED={}", cores.shortfalls.join("\n")));
            }
        }
        let first_file = strings.starts.len();
        if program.contains(&b'/') || program.len() > libc::NAME_MAX as usize {
            strings.push(|out| out.extend(&program));
        } else if !program.is_empty() {
            for dir in own_path
                .as_ref()
                .unwrap_or(&assignment.path)
                .split(|&byte| byte == b':')
                .take(MOST_PATH_ENTRIES)
            {
                // An empty entry is the working directory.
                let slash = (!dir.is_empty()).then_some(&b'/');
                strings.push(|out| out.extend(dir.iter().chain(slash).chain(&program)));
            }
        }

        let own = |starts: std::ops::Range<usize>| addresses(&strings.bytes, &strings.starts[starts]);
        let shared = addresses(&assignment.env, &assignment.env_starts);
        let argv = own(1..first_variable).chain([std::ptr::null()]).collect();
        let envp = shared.chain(own(first_variable..first_file)).chain([std::ptr::null()]).collect();
        let files = own(first_file..strings.starts.len()).collect();
        Self {
            assignment,
            strings: strings.bytes,
            argv,
            envp,
            files,
            cpus: holdings.cores.as_ref().map(|it| Box::new(it.pinned.mask())),
        }
    }

    /// Which of `files` to try first. As a shell does, a job remembers where it found its program.
    pub fn likeliest_file(&self) -> usize {
        self.assignment.found_at.as_ref().map_or(0, Cell::get)
    }

    pub fn remember_file(&self, at: usize) {
        self.assignment.found_at.as_ref().inspect(|found_at| found_at.set(at));
    }

    /// Empty where the task starts wherever the launcher is.
    pub fn cwd(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.strings).unwrap_or_default()
    }

    /// The program as the task names it.
    pub fn program(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.strings[self.cwd().count_bytes() + 1..]).unwrap_or_default()
    }
}

struct Strings {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Strings {
    fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.starts.push(self.bytes.len());
        write(&mut self.bytes);
        self.bytes.push(0);
    }

    fn get(&self, at: usize) -> &[u8] {
        &self.bytes[self.starts[at]..self.starts.get(at + 1).unwrap_or(&self.bytes.len()) - 1]
    }
}

fn addresses<'a>(bytes: &'a [u8], starts: &'a [usize]) -> impl Iterator<Item = *const u8> + 'a {
    starts.iter().map(|&start| bytes[start..].as_ptr())
}
