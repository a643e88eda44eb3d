//! A job's template, completed with its image and its workdir, and prepared once for all of the job's tasks.

use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use kaon_schema::message::{Assign, ExecStart, Task};
use kaon_schema::{Filling, ForkServer, JobId, Outcome, PortMapping, Template, Word, limits};

use super::child::{AttributeChanges, ChildOutputs, OutputLocation, WriteMode};
use super::variables::{THREADS, sets};
use crate::environment::ProcessIdentity;
use crate::environment::images::TaskRoot;
use crate::environment::workdirs::{Workdir, WorkdirState};
use crate::task_files::TaskFolder;

/// Where programs are looked for when a task has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// What all tasks of one job share on this agent.
pub struct Assignment {
    pub(crate) job: JobId,
    pub(crate) root: TaskRoot,
    pub(crate) workdir: WorkdirState,
    /// Whose lease it is in.
    pub(crate) user: Rc<str>,
    pub(super) agent: String,
    pub(crate) template: Arc<Template>,
    pub(crate) durable: bool,
    /// `NAME=VALUE` entries, each ended by a NUL.
    pub(super) env: Vec<u8>,
    pub(super) env_starts: Vec<usize>,
    /// The inherited `PWD`, if tasks start elsewhere and so get another.
    old_pwd: Option<Vec<u8>>,
    pub(super) attribute_changes: AttributeChanges,
    pub(super) path: Vec<u8>,
    max_input_bytes: usize,
    pub(super) sets_threads: bool,
    /// Which entry of the path held the program, where all tasks run the same one.
    pub(super) found_at: Option<Rc<Cell<usize>>>,
    /// Present if this is for one task, which starts in this folder.
    pub(crate) task_folder: Option<Rc<TaskFolder>>,
}

impl Assignment {
    /// For the agent of this name, with no account or scratch folder.
    pub fn new(assign: Assign, root: TaskRoot, agent: &str) -> Self {
        Self::for_user(assign, root, WorkdirState::Plain, Rc::default(), agent)
    }

    pub(crate) fn for_user(
        assign: Assign,
        root: TaskRoot,
        workdir: WorkdirState,
        user: Rc<str>,
        agent: &str,
    ) -> Self {
        Self::in_folder(assign, root, workdir, user, agent, None)
    }

    /// The template stays as it came for as long as anything is awaited, or a task's own folder is lacking.
    fn in_folder(
        assign: Assign,
        mut root: TaskRoot,
        workdir: WorkdirState,
        user: Rc<str>,
        agent: &str,
        task_folder: Option<Rc<TaskFolder>>,
    ) -> Self {
        let Assign { job, mut template, durable, .. } = assign;
        let has_its_folder = task_folder.is_some() || !template.has_task_folders();
        if let (TaskRoot::Image(image), WorkdirState::Plain | WorkdirState::Ready(_)) = (&root, &workdir)
            && has_its_folder
        {
            image.complete(Arc::make_mut(&mut template));
            if template.argv.is_empty() {
                root = TaskRoot::Missing("the image has no command of its own; give one after --".into());
            }
        }
        if let (TaskRoot::Host | TaskRoot::Image(_), WorkdirState::Ready(workdir)) = (&root, &workdir)
            && has_its_folder
        {
            workdir.complete(Arc::make_mut(&mut template));
        }
        let mut sets_threads = template.env.iter().any(|entry| entry.text.starts_with(THREADS));
        let mut env = template.inherited_env.clone();
        if let Some(service) = &template.service {
            env.extend(format!("KAON_SERVICE={}\0", service.name).bytes());
        }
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
            let mappings = template.bridge.iter().flat_map(|bridge| &bridge.mappings);
            let is_port = name.is_some_and(|rest| {
                let is_named =
                    || mappings.filter_map(PortMapping::variable).any(|it| sets(entry.to_bytes(), &it));
                rest == b"S" || rest.iter().all(u8::is_ascii_digit) || is_named()
            });
            match entry.to_bytes().strip_prefix(b"PWD=").filter(|_| template.cwd != Word::default()) {
                Some(pwd) => old_pwd = Some(pwd.to_vec()),
                None if is_port && template.ports > 0 => {}
                None => env_starts.push(start),
            }
            path = entry.to_bytes().strip_prefix(b"PATH=").unwrap_or(path);
            sets_threads |= entry.to_bytes().starts_with(THREADS);
            start += entry.count_bytes() + 1;
        }
        let found_at = (template.starts_alike() || has_one_program(&template, path)).then(Rc::default);
        Self {
            job,
            root,
            workdir,
            user,
            sets_threads,
            agent: agent.to_owned(),
            old_pwd,
            attribute_changes: AttributeChanges::new(template.attributes.as_ref()),
            path: path.to_vec(),
            max_input_bytes: template.most_input_bytes(),
            found_at,
            task_folder,
            template,
            durable,
            env,
            env_starts,
        }
    }

    pub(crate) fn is_awaiting(&self) -> bool {
        matches!(self.root, TaskRoot::Awaited) || matches!(self.workdir, WorkdirState::Awaited(_))
    }

    /// The same, now that its image or its workdir has come or failed.
    pub(crate) fn with(&self, root: TaskRoot, workdir: WorkdirState) -> Self {
        Self::for_user(self.to_assign(), root, workdir, self.user.clone(), &self.agent)
    }

    /// The job's scratch folder, if a task needs a folder of its own beside it and has none yet.
    pub(crate) fn scratch_to_copy(&self) -> Option<&[u8]> {
        let lacks_folder = self.task_folder.is_none() && self.template.has_task_folders();
        self.workdir().filter(|_| lacks_folder && !matches!(self.root, TaskRoot::Missing(_)))?.scratch()
    }

    /// The same, for the one task that starts in this folder.
    pub(crate) fn with_task_folder(&self, folder: TaskFolder) -> Self {
        let path = folder.path.as_os_str().as_bytes().to_vec();
        let workdir = self
            .workdir()
            .map_or(WorkdirState::Plain, |it| WorkdirState::Ready(Rc::new(it.with_scratch(path))));
        let mut own = Self::in_folder(
            self.to_assign(),
            self.root.clone(),
            workdir,
            self.user.clone(),
            &self.agent,
            Some(Rc::new(folder)),
        );
        if has_one_program(&own.template, &own.path) {
            own.found_at.clone_from(&self.found_at);
        }
        own
    }

    fn to_assign(&self) -> Assign {
        Assign { job: self.job, template: self.template.clone(), durable: self.durable, ..Assign::default() }
    }

    /// How its tasks are forked, if they are. A container can't change its scratch folder from task to task.
    pub(crate) fn fork_server(&self) -> Option<&ForkServer> {
        self.template
            .fork_server
            .as_ref()
            .filter(|_| self.task_folder.is_none() || self.template.container.is_none())
    }

    /// For the process that forks its tasks.
    pub(crate) fn for_fork_server(&self, server: &ForkServer) -> Self {
        let mut template = (*self.template).clone();
        let at = template.argv.len().saturating_sub(server.words_after as usize);
        template.argv.splice(at..at, server.arguments.iter().map(|text| Word::literal(text.as_str())));
        template.env.push(Word::literal(server.variable.as_str()));
        if self.task_folder.is_some() || !template.cwd.holes.is_empty() {
            template.env.push(Word::literal("KAON_DIRECTORY_VARIES=1"));
        }
        Self { task_folder: self.task_folder.clone(), ..self.with_template(template) }
    }

    /// For a script that runs beside one of its tasks.
    pub(crate) fn for_script(&self, script: &str, timeout_us: u64) -> Self {
        let argv = ["/bin/sh", "-c", script].map(Word::literal).to_vec();
        self.with_template(Template { timeout_us: Some(timeout_us), ..self.template_for(argv) })
    }

    /// The same for a command of `kaon exec`.
    pub(crate) fn for_exec(&self, start: &ExecStart, has_terminal: bool) -> Self {
        let mut template = self.template_for(start.words().map(Word::literal).collect());
        if has_terminal && !start.term.is_empty() {
            let inherited = template.inherited_env.split_inclusive(|&byte| byte == 0);
            template.inherited_env =
                inherited.filter(|entry| !sets(entry, "TERM")).flatten().copied().collect();
            template.env.retain(|entry| !sets(&entry.text, "TERM"));
            template.env.push(Word::literal(format!("TERM={}", start.term)));
        }
        self.with_template(template)
    }

    /// Its tasks' environment, with another command and plain streams.
    fn template_for(&self, argv: Vec<Word>) -> Template {
        Template {
            argv,
            program: Vec::new(),
            fork_server: None,
            grace_us: None,
            live: false,
            merges_stderr: false,
            stdout_path: None,
            stderr_path: None,
            ..(*self.template).clone()
        }
    }

    /// The template is complete already.
    fn with_template(&self, template: Template) -> Self {
        let assign = Assign { job: self.job, template: Arc::new(template), ..Assign::default() };
        let (root, workdir, user) = (self.root.clone(), self.workdir.clone(), self.user.clone());
        Self { root, workdir, user, ..Self::new(assign, TaskRoot::Host, &self.agent) }
    }

    /// Gives a task's output files, or says why it can't start.
    pub(crate) fn admit(&self, task: &Task) -> Result<Option<Rc<ChildOutputs>>, (Outcome, String)> {
        match (&self.workdir, &self.root) {
            (WorkdirState::Refused(why), _) => Err((Outcome::SpawnFailed, why.clone())),
            (_, TaskRoot::Missing(why)) => Err((Outcome::BadContainer, why.clone())),
            _ if self.is_too_long(&task.input) => Err((
                Outcome::SpawnFailed,
                "with its input in it, the command is too long; pass large data in a file".into(),
            )),
            _ => {
                self.template
                    .check_input(&task.input)
                    .map_err(|why| (Outcome::SpawnFailed, why.to_string()))?;
                self.template.check_fields(&task.input).map_err(|why| (Outcome::SpawnFailed, why))?;
                self.output_files(task).map_err(|why| (Outcome::BadDirectory, why))
            }
        }
    }

    /// Whether a task's command is not worth making, because Linux is sure to refuse it.
    pub(crate) fn is_too_long(&self, input: &[u8]) -> bool {
        let lines = || input.iter().filter(|&&byte| byte == 0).count();
        input.len() > self.max_input_bytes
            || (self.template.has_batches
                && lines() * self.template.bytes_beside_each_line() > limits::EXPANDED_BYTES)
    }

    /// Absent where its tasks run as the agent does.
    pub(crate) fn account(&self) -> Option<&Rc<ProcessIdentity>> {
        self.workdir()?.account.as_ref()
    }

    /// The user id that its tasks start with.
    pub(crate) fn uid(&self) -> u32 {
        match (self.account(), &self.root) {
            (Some(account), _) => account.uid,
            (None, TaskRoot::Image(image)) => image.identity.uid,
            (None, _) => rustix::process::geteuid().as_raw(),
        }
    }

    pub(crate) fn has_output_files(&self) -> bool {
        self.template.stdout_path.is_some() || self.template.stderr_path.is_some()
    }

    /// The files for a task's output, which are on the host even for a container. The error is for the user.
    fn output_files(&self, task: &Task) -> Result<Option<Rc<ChildOutputs>>, String> {
        let Template { container, stdout_path, stderr_path, sandbox, .. } = &*self.template;
        let (mut dir, filling) = (Vec::new(), self.template.filling(task.index, &task.input, task.slot));
        let mut locate = |word: &Word| {
            let mut path = Vec::new();
            word.expand(&filling, &mut path);
            dir.clear();
            match (container, self.workdir().and_then(Workdir::scratch)) {
                _ if path.starts_with(b"/") => return Ok(OutputLocation { path, untrusted_from: None }),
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
            let untrusted_from = (container.is_some() || !sandbox.is_empty()).then_some(dir.len());
            Ok(OutputLocation { path: [dir, b"/", &path].concat(), untrusted_from })
        };
        let paths = [
            stdout_path.as_ref().map(&mut locate).transpose()?,
            stderr_path.as_ref().map(locate).transpose()?,
        ];
        let mode = if sandbox.is_empty() {
            WriteMode::TemporaryName
        } else {
            WriteMode::InPlace { is_world_writable: container.is_some() }
        };
        Ok(self.has_output_files().then(|| Rc::new(ChildOutputs::new(paths, mode))))
    }

    fn workdir(&self) -> Option<&Workdir> {
        if let WorkdirState::Ready(workdir) = &self.workdir { Some(workdir) } else { None }
    }

    /// What a shell would set `PWD` to, for a task that starts elsewhere than its caller. There is none where only the
    /// file system could tell: after a `..` that follows a name, which may be a link's.
    pub(super) fn pwd(&self, filling: &Filling<'_>) -> Option<PathBuf> {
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
    pub(super) fn entry(&self, name: &str, filling: &Filling<'_>) -> Option<Vec<u8>> {
        let Some(word) = self.template.env.iter().find(|word| sets(&word.text, name)) else {
            return self.env.split(|&byte| byte == 0).find(|entry| sets(entry, name)).map(<[u8]>::to_vec);
        };
        let mut entry = Vec::new();
        word.expand(filling, &mut entry);
        Some(entry)
    }

    /// Writes where a task starts into `out`, which is empty.
    pub(super) fn write_cwd(&self, filling: &Filling<'_>, out: &mut Vec<u8>) {
        let Template { cwd, base_dir, .. } = &*self.template;
        cwd.expand(filling, out);
        if !out.starts_with(b"/") {
            let slash = (!out.is_empty() && !base_dir.ends_with(b"/")).then_some(&b'/');
            out.splice(..0, base_dir.iter().chain(slash).copied());
        }
    }
}

/// Whether the search for the program goes the same way for every task, whatever its directory holds.
fn has_one_program(template: &Template, path: &[u8]) -> bool {
    template.argv.first().is_some_and(|program| program.holes.is_empty())
        && template.container.is_none()
        && !template.env.iter().any(|entry| entry.text.starts_with(b"PATH="))
        && path.split(|&byte| byte == b':').all(|dir| dir.starts_with(b"/"))
}
