//! Turns a job's template and a task into the strings that `execve` takes.

use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use kaon_schema::message::{Assign, Task};
use kaon_schema::{Filling, JobId, Outcome, Supervision, Template, Word};
use rustix::thread::CpuSet;

use super::child::{AttributeChanges, ChildStdin, Identity, Location, Manner, Outputs};
use super::images::Image;
use super::items::{Precedence, Variable};
use super::running::Holdings;
use super::task_environments::{Place, TaskEnvironment};

/// Where programs are looked for when a task has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// What runs a script that has no `#!` line.
pub(crate) const SHELL: &CStr = c"/bin/sh";

const THREADS: &[u8] = b"OMP_NUM_THREADS=";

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
    pub(crate) job: JobId,
    pub(crate) root: Root,
    pub(crate) place: Place,
    /// Whose lease it is in.
    pub(crate) user: Rc<str>,
    agent: String,
    pub(crate) template: Arc<Template>,
    pub(crate) durable: bool,
    /// `NAME=VALUE` entries, each ended by a NUL.
    env: Vec<u8>,
    env_starts: Vec<usize>,
    /// The inherited `PWD`, if tasks start elsewhere and so get another.
    old_pwd: Option<Vec<u8>>,
    attribute_changes: AttributeChanges,
    path: Vec<u8>,
    most_input_bytes: usize,
    sets_threads: bool,
    /// Which entry of the path held the program, where all tasks run the same one.
    found_at: Option<Cell<usize>>,
}

impl Assignment {
    /// For the agent of this name, with no task environment.
    pub fn new(assign: Assign, root: Root, agent: &str) -> Self {
        Self::for_user(assign, root, Place::Plain, Rc::default(), agent)
    }

    /// The template stays as it came for as long as anything is awaited.
    pub(crate) fn for_user(assign: Assign, mut root: Root, place: Place, user: Rc<str>, agent: &str) -> Self {
        let Assign { job, mut template, durable, .. } = assign;
        if let (Root::Image(image), Place::Plain | Place::Ready(_)) = (&root, &place) {
            image.complete(Arc::make_mut(&mut template));
            if template.argv.is_empty() {
                root = Root::Missing("the image has no command of its own; give one after --".into());
            }
        }
        if let (Root::Host | Root::Image(_), Place::Ready(task_environment)) = (&root, &place) {
            task_environment.complete(Arc::make_mut(&mut template));
        }
        let mut sets_threads = template.env.iter().any(|entry| entry.text.starts_with(THREADS));
        let mut env = template.inherited_env.clone();
        env.extend(template.service.iter().flat_map(|it| format!("KAON_SERVICE={}\0", it.name).into_bytes()));
        env.extend(format!("KAON_JOB={}\0KAON_AGENT={agent}\0", job.0).bytes());
        let (mut env_starts, mut path, mut start) = (Vec::new(), DEFAULT_PATH, 0);
        let mut old_pwd = None;
        while let Ok(entry) = CStr::from_bytes_until_nul(&env[start..]) {
            // The first entry of a name counts, and the task's own ports come after these.
            let name = entry
                .to_bytes()
                .split(|&byte| byte == b'=')
                .next()
                .and_then(|name| name.strip_prefix(b"PORT"));
            let is_port = name.is_some_and(|rest| rest == b"S" || rest.iter().all(u8::is_ascii_digit));
            match entry.to_bytes().strip_prefix(b"PWD=").filter(|_| template.cwd != Word::default()) {
                Some(pwd) => old_pwd = Some(pwd.to_vec()),
                None => env_starts.extend((template.ports == 0 || !is_port).then_some(start)),
            }
            path = entry.to_bytes().strip_prefix(b"PATH=").unwrap_or(path);
            sets_threads |= entry.to_bytes().starts_with(THREADS);
            start += entry.count_bytes() + 1;
        }
        let found_at = template.starts_alike().then(Cell::default);
        Self {
            job,
            root,
            place,
            user,
            sets_threads,
            agent: agent.to_owned(),
            old_pwd,
            attribute_changes: AttributeChanges::new(template.attributes.as_ref()),
            path: path.to_vec(),
            most_input_bytes: template.most_input_bytes(),
            found_at,
            template,
            durable,
            env,
            env_starts,
        }
    }

    pub(crate) fn is_awaiting(&self) -> bool {
        matches!(self.root, Root::Awaited) || matches!(self.place, Place::Awaited(_))
    }

    /// The same, now that its image or its task environment has come or failed.
    pub(crate) fn with(&self, root: Root, place: Place) -> Self {
        let assign = Assign {
            job: self.job,
            template: self.template.clone(),
            durable: self.durable,
            ..Assign::default()
        };
        Self::for_user(assign, root, place, self.user.clone(), &self.agent)
    }

    /// For a script that runs beside one of its tasks.
    pub(crate) fn for_script(&self, script: &str, timeout_us: u64) -> Self {
        let argv = ["/bin/sh", "-c", script].map(Word::literal).to_vec();
        let template = Template {
            argv,
            timeout_us: Some(timeout_us),
            grace_us: None,
            live: false,
            stdout_path: None,
            stderr_path: None,
            ..(*self.template).clone()
        };
        let assign = Assign { job: self.job, template: Arc::new(template), ..Assign::default() };
        let (root, place, user) = (self.root.clone(), self.place.clone(), self.user.clone());
        Self { root, place, user, ..Self::new(assign, Root::Host, &self.agent) }
    }

    /// Gives a task's output files, or says why it can't start.
    pub(crate) fn admit(&self, task: &Task) -> Result<Option<Rc<Outputs>>, (Outcome, String)> {
        match (&self.place, &self.root) {
            (Place::Refused(why), _) => Err((Outcome::SpawnFailed, why.clone())),
            (_, Root::Missing(why)) => Err((Outcome::BadContainer, why.clone())),
            _ if task.input.len() > self.most_input_bytes => Err((
                Outcome::SpawnFailed,
                "with its input in it, the command is too long; pass large data in a file".into(),
            )),
            _ => {
                self.template.check_fields(&task.input).map_err(|why| (Outcome::SpawnFailed, why))?;
                self.output_files(task).map_err(|why| (Outcome::BadDirectory, why))
            }
        }
    }

    /// Absent where its tasks run as the agent does.
    pub(crate) fn account(&self) -> Option<&Rc<Identity>> {
        self.task_environment()?.account.as_ref()
    }

    /// Whom its tasks start as.
    pub(crate) fn uid(&self) -> u32 {
        match (self.account(), &self.root) {
            (Some(account), _) => account.uid,
            (None, Root::Image(image)) => image.identity.uid,
            (None, _) => rustix::process::geteuid().as_raw(),
        }
    }

    pub(crate) fn has_output_files(&self) -> bool {
        self.template.stdout_path.is_some() || self.template.stderr_path.is_some()
    }

    /// The files for a task's output, which are on the host even for a container. The error is for the user.
    fn output_files(&self, task: &Task) -> Result<Option<Rc<Outputs>>, String> {
        let Template { container, stdout_path, stderr_path, sandbox, .. } = &*self.template;
        let (mut dir, filling) = (Vec::new(), Filling::new(task.index, &task.input));
        let mut locate = |word: &Word| {
            let mut path = Vec::new();
            word.expand(&filling, &mut path);
            dir.clear();
            match (container, self.task_environment().and_then(TaskEnvironment::scratch)) {
                _ if path.starts_with(b"/") => return Ok(Location { path, fence: None }),
                (None, _) => self.write_cwd(&filling, &mut dir),
                (Some(_), Some(scratch)) => dir.extend(scratch),
                (Some(_), None) => {
                    let path = String::from_utf8_lossy(&path);
                    return Err(format!(
                        "output files are on the agent, outside the container; give {path:.200} as an absolute path"
                    ));
                }
            }
            let dir = dir.strip_suffix(b"/").unwrap_or(&dir);
            let fence = (container.is_some() || !sandbox.is_empty()).then_some(dir.len());
            Ok(Location { path: [dir, b"/", &path].concat(), fence })
        };
        let paths = [
            stdout_path.as_ref().map(&mut locate).transpose()?,
            stderr_path.as_ref().map(locate).transpose()?,
        ];
        let manner = if sandbox.is_empty() { Manner::Drafted } else { Manner::InPlace(container.is_some()) };
        Ok(self.has_output_files().then(|| Rc::new(Outputs::new(paths, manner))))
    }

    fn task_environment(&self) -> Option<&TaskEnvironment> {
        if let Place::Ready(task_environment) = &self.place { Some(task_environment) } else { None }
    }

    /// What a shell would set `PWD` to, for a task that starts elsewhere than its caller. There is none where only the
    /// file system could tell: after a `..` that follows a name, which may be a link's.
    fn pwd(&self, filling: &Filling<'_>) -> Option<PathBuf> {
        let (old_pwd, mut cwd) = (self.old_pwd.as_ref()?, Vec::new());
        self.template.cwd.expand(filling, &mut cwd);
        let mut parts =
            Path::new(OsStr::from_bytes(&cwd)).components().filter(|it| *it != Component::CurDir).peekable();
        let goes_up = parts.peek() == Some(&Component::ParentDir);
        let mut pwd =
            PathBuf::from(OsStr::from_bytes(if goes_up { &self.template.base_dir } else { old_pwd }));
        while parts.next_if_eq(&Component::ParentDir).is_some() {
            pwd.pop();
        }
        for part in parts {
            if part == Component::ParentDir {
                return None;
            }
            pwd.push(part);
        }
        Some(pwd)
    }

    /// The `NAME=VALUE` that a task sets or inherits.
    fn entry(&self, name: &str, filling: &Filling<'_>) -> Option<Vec<u8>> {
        let Some(word) = self.template.env.iter().find(|word| sets(&word.text, name)) else {
            return self.env.split(|&byte| byte == 0).find(|entry| sets(entry, name)).map(<[u8]>::to_vec);
        };
        let mut entry = Vec::new();
        word.expand(filling, &mut entry);
        Some(entry)
    }

    /// Writes where a task starts into `out`, which is empty.
    fn write_cwd(&self, filling: &Filling<'_>, out: &mut Vec<u8>) {
        let Template { cwd, base_dir, .. } = &*self.template;
        cwd.expand(filling, out);
        if !out.starts_with(b"/") {
            let slash = (!out.is_empty() && !base_dir.ends_with(b"/")).then_some(&b'/');
            out.splice(..0, base_dir.iter().chain(slash).copied());
        }
    }
}

/// One task's strings, and the null-ended arrays of their addresses. The addresses hold while this lives.
pub(crate) struct Command {
    assignment: Rc<Assignment>,
    /// The directory, the arguments, the task's own variables and the files to try, each ended by a NUL.
    strings: Vec<u8>,
    /// It starts with two more, which only a script with no `#!` line needs.
    argv: Vec<Cell<*const u8>>,
    pub envp: Vec<*const u8>,
    /// The files that the program's name may stand for, in order.
    pub files: Vec<*const u8>,
    /// Those that it is pinned to.
    pub cpus: Option<Box<CpuSet>>,
    pub outputs: Option<Rc<Outputs>>,
    /// Without it, its stdin is empty.
    pub stdin: Option<ChildStdin>,
}

impl Command {
    pub fn new(assignment: Rc<Assignment>, task: &Task, holdings: &Holdings) -> Self {
        let (ports, filling) = (holdings.port_numbers(), Filling::new(task.index, &task.input));
        let template = &assignment.template;
        let mut strings = Strings { bytes: Vec::with_capacity(1024), starts: Vec::with_capacity(32) };
        strings.push(|out| assignment.write_cwd(&filling, out));
        // A task can't choose other items than its own.
        let replacing = holdings.variables.iter().filter(|it| it.precedence != Precedence::Yields);
        let is_kept = |entry: &[u8]| !replacing.clone().any(|it| sets(entry, &it.name));
        for word in template.argv.iter().chain(template.env.iter().filter(|entry| is_kept(&entry.text))) {
            strings.push(|out| word.expand(&filling, out));
        }
        let first_variable = 1 + template.argv.len();
        let own_path =
            (first_variable..strings.starts.len()).find_map(|at| strings.get(at).strip_prefix(b"PATH="));
        let program = if template.program.is_empty() { strings.get(1) } else { &template.program };
        let (own_path, program) = (own_path.map(<[u8]>::to_vec), program.to_vec());

        if let Some(pwd) = assignment.pwd(&filling) {
            strings.push(|out| out.extend(b"PWD=".iter().chain(pwd.as_os_str().as_bytes())));
        }
        strings.push(|out| _ = write!(out, "KAON_INDEX={}", task.index));
        strings.push(|out| _ = write!(out, "KAON_ATTEMPT={}", task.attempt));
        strings.push(|out| out.extend(b"KAON_INPUT=".iter().chain(&task.input)));
        // What the job sets itself counts before these, and what it inherits after them.
        let mut defaults = port_variables(&ports);
        if let Some(app) = template.service.as_ref().filter(|it| it.is_app) {
            defaults.extend(app_variables(app, &assignment, task, &ports));
        }
        defaults.retain(|(name, _)| !template.env.iter().any(|entry| sets(&entry.text, name)));
        for (name, value) in &defaults {
            strings.push(|out| _ = write!(out, "{name}={value}"));
        }
        if let Some(cores) = &holdings.cores {
            strings.push(|out| _ = write!(out, "KAON_CPUS={}", cores.pinned));
            if !cores.shortfalls.is_empty() {
                strings.push(|out| _ = write!(out, "KAON_SHARED={}", cores.shortfalls.join("\n")));
            }
        }
        for Variable { name, value, precedence } in &holdings.variables {
            match (precedence, assignment.entry(name, &filling)) {
                (Precedence::Yields, Some(_)) => {}
                (Precedence::Extends, Some(entry)) if entry.len() > name.len() + 1 => {
                    strings.push(|out| out.extend([&entry, value.as_bytes()].join(&b':')))
                }
                _ => strings.push(|out| _ = write!(out, "{name}={value}")),
            }
        }
        if holdings.whole_cpus > 1 && !assignment.sets_threads {
            strings
                .push(|out| _ = out.write_all(THREADS).and_then(|()| write!(out, "{}", holdings.whole_cpus)));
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
        let shared = assignment.env_starts.iter().map(|&start| &assignment.env[start..]);
        let is_replaced = |entry: &[u8]| defaults.iter().any(|(name, _)| sets(entry, name));
        let shared = shared.filter(|entry| is_kept(entry) && !is_replaced(entry)).map(<[u8]>::as_ptr);
        let argv = [SHELL.as_ptr().cast(), c"--".as_ptr().cast()].into_iter().chain(own(1..first_variable));
        let argv = argv.chain([std::ptr::null()]).map(Cell::new).collect();
        let envp = shared.chain(own(first_variable..first_file)).chain([std::ptr::null()]).collect();
        let files = own(first_file..strings.starts.len()).collect();
        Self {
            assignment,
            strings: strings.bytes,
            argv,
            envp,
            files,
            cpus: holdings.cores.as_ref().map(|it| Box::new(it.pinned.mask())),
            outputs: None,
            stdin: None,
        }
    }

    pub fn argv(&self) -> *const Cell<*const u8> {
        self.argv.as_ptr().wrapping_add(2)
    }

    /// Those for [`SHELL`], to run one of `files`. They take the place of [`Self::argv`].
    pub fn argv_for_script(&self, file: *const u8) -> *const Cell<*const u8> {
        self.argv.get(2).inspect(|program| program.set(file));
        self.argv.as_ptr()
    }

    pub fn account(&self) -> Option<Rc<Identity>> {
        self.assignment.account().cloned()
    }

    pub fn attribute_changes(&self) -> &AttributeChanges {
        &self.assignment.attribute_changes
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

/// Whether an entry of an environment is for the variable of this name.
fn sets(entry: &[u8], name: &str) -> bool {
    entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
}

fn port_variables(ports: &[u32]) -> Vec<(String, String)> {
    let Some(first) = ports.first() else { return Vec::new() };
    let all = Vec::from_iter(ports.iter().map(u32::to_string));
    let mut variables = vec![("PORT".into(), first.to_string()), ("PORTS".into(), all.join(","))];
    variables.extend(all.into_iter().enumerate().map(|(n, port)| (format!("PORT{n}"), port)));
    variables
}

/// Those of a Marathon task that its template can't hold.
fn app_variables(
    app: &Supervision,
    assignment: &Assignment,
    task: &Task,
    ports: &[u32],
) -> Vec<(String, String)> {
    let Assignment { job, agent, .. } = assignment;
    let id = Supervision::task_id(&app.name, *job, app.version, (task.index, task.attempt), agent);
    let version =
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_micros(app.made_us.min(1 << 57)));
    let mut variables = vec![
        ("MESOS_TASK_ID".into(), id),
        ("MARATHON_APP_VERSION".into(), version.to_string()),
        ("HOST".into(), agent.clone()),
    ];
    variables.extend(app.port_aliases(ports).into_iter().map(|(name, port)| (name, port.to_string())));
    variables
}

fn addresses<'a>(bytes: &'a [u8], starts: &'a [usize]) -> impl Iterator<Item = *const u8> + 'a {
    starts.iter().map(|&start| bytes[start..].as_ptr())
}
