//! Turns a job's assignment and one task into the strings that `execve` takes.

use std::cell::Cell;
use std::ffi::CStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use kaon_schema::message::Task;
use rustix::thread::CpuSet;

use super::assignment::Assignment;
use super::child::{AttributeChanges, ChildDescriptor, ChildOutputs};
use super::variables::{THREADS, port_variables, sets};
use crate::devices::pool::{DeviceVariable, Precedence};
use crate::environment::ProcessIdentity;
use crate::environment::conventions::{AppInstance, TaskConventions};
use crate::resources::TaskResources;

/// What runs a script that has no `#!` line.
pub(crate) const SHELL: &CStr = c"/bin/sh";

const MAX_PATH_ENTRIES: usize = 4096;

/// One task's strings, and the null-ended arrays of their addresses. The addresses hold while this lives.
pub(crate) struct ExecCommand {
    assignment: Rc<Assignment>,
    /// The directory, the arguments, the task's own variables and the files to try, each ended by a NUL.
    strings: Vec<u8>,
    /// It starts with two extra entries, which only a script with no `#!` line needs.
    argv: Vec<Cell<*const u8>>,
    pub envp: Vec<*const u8>,
    /// The files that the program's name may stand for, in order.
    pub files: Vec<*const u8>,
    /// The cpus that it is pinned to.
    pub cpus: Option<Box<CpuSet>>,
    pub outputs: Option<Rc<ChildOutputs>>,
    /// Without it, its stdin is empty.
    pub stdin: Option<ChildDescriptor>,
    /// It takes the place of the pipe that the launcher reads.
    pub stdout: Option<ChildDescriptor>,
}

impl ExecCommand {
    pub fn new(assignment: Rc<Assignment>, task: &Task, resources: &TaskResources) -> Self {
        let template = &assignment.template;
        let (ports, filling) =
            (resources.port_numbers(), template.filling(task.index, &task.input, task.slot));
        let mut strings = CStringBuffer { bytes: Vec::with_capacity(1024), starts: Vec::with_capacity(32) };
        strings.push(|out| assignment.write_cwd(&filling, out));
        // A task can't choose other devices than its own.
        let replacing = resources.variables.iter().filter(|it| it.precedence != Precedence::Yields);
        let is_kept = |entry: &[u8]| !replacing.clone().any(|it| sets(entry, &it.name));
        for word in &template.argv {
            filling.for_each_line(word, |filling| strings.push(|out| word.expand(filling, out)));
        }
        let first_variable = strings.starts.len();
        for word in template.env.iter().filter(|entry| is_kept(&entry.text)) {
            strings.push(|out| word.expand(&filling, out));
        }
        let own_path =
            (first_variable..strings.starts.len()).find_map(|at| strings.get(at).strip_prefix(b"PATH="));
        let program = if template.program.is_empty() { strings.get(1) } else { &template.program };
        let (own_path, program) = (own_path.map(<[u8]>::to_vec), program.to_vec());

        if let Some(pwd) = assignment.pwd(&filling) {
            strings.push(|out| out.extend(b"PWD=".iter().chain(pwd.as_os_str().as_bytes())));
        }
        strings.push(|out| _ = write!(out, "KAON_INDEX={}", task.index));
        strings.push(|out| _ = write!(out, "KAON_ATTEMPT={}", task.attempt));
        let input = if template.has_batches { &[][..] } else { &task.input };
        strings.push(|out| out.extend(b"KAON_INPUT=".iter().chain(input)));
        // The job's own variables override these, and these override inherited ones.
        let mut defaults = port_variables(&ports, template.bridge.as_ref());
        if let Some(app) = template.service.as_ref().filter(|it| it.is_app) {
            let instance =
                AppInstance { app, job: assignment.job, agent: &assignment.agent, task, ports: &ports };
            defaults.extend((TaskConventions::get().app_variables)(&instance));
        }
        defaults.retain(|(name, _)| !template.env.iter().any(|entry| sets(&entry.text, name)));
        for (name, value) in &defaults {
            strings.push(|out| _ = write!(out, "{name}={value}"));
        }
        if let Some(cores) = &resources.cores {
            strings.push(|out| _ = write!(out, "KAON_CPUS={}", cores.pinned));
            if !cores.shortfalls.is_empty() {
                strings.push(|out| _ = write!(out, "KAON_SHARED={}", cores.shortfalls.join("\n")));
            }
        }
        for DeviceVariable { name, value, precedence } in &resources.variables {
            match (precedence, assignment.entry(name, &filling)) {
                (Precedence::Yields, Some(_)) => {}
                (Precedence::Extends, Some(entry)) if entry.len() > name.len() + 1 => {
                    strings.push(|out| out.extend([&entry, value.as_bytes()].join(&b':')))
                }
                _ => strings.push(|out| _ = write!(out, "{name}={value}")),
            }
        }
        if resources.whole_cpus > 1 && !assignment.sets_threads {
            strings.push(|out| {
                _ = out.write_all(THREADS).and_then(|()| write!(out, "{}", resources.whole_cpus))
            });
        }
        let first_file = strings.starts.len();
        if program.contains(&b'/') || program.len() > libc::NAME_MAX as usize {
            strings.push(|out| out.extend(&program));
        } else if !program.is_empty() {
            for dir in own_path
                .as_ref()
                .unwrap_or(&assignment.path)
                .split(|&byte| byte == b':')
                .take(MAX_PATH_ENTRIES)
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
            cpus: resources.cores.as_ref().map(|it| Box::new(it.pinned.mask())),
            outputs: None,
            stdin: None,
            stdout: None,
        }
    }

    pub fn argv(&self) -> *const Cell<*const u8> {
        self.argv.as_ptr().wrapping_add(2)
    }

    /// The arguments for [`SHELL`] to run one of `files`. They take the place of [`Self::argv`].
    pub fn argv_for_script(&self, file: *const u8) -> *const Cell<*const u8> {
        if let Some(program) = self.argv.get(2) {
            program.set(file);
        }
        self.argv.as_ptr()
    }

    pub fn account(&self) -> Option<Rc<ProcessIdentity>> {
        self.assignment.account().cloned()
    }

    pub fn merges_stderr(&self) -> bool {
        self.assignment.template.merges_stderr
    }

    /// The user id that its task starts with.
    pub fn uid(&self) -> u32 {
        self.assignment.uid()
    }

    pub fn has_fork_server(&self) -> bool {
        self.assignment.template.fork_server.is_some()
    }

    /// What a fork server is sent for it: a length, and then the directory, the number of arguments, the arguments and the
    /// variables, each ended by a NUL. The arguments are those that come after the server's own.
    #[allow(unsafe_code)]
    pub fn to_fork_request(&self) -> Vec<u8> {
        let template = &self.assignment.template;
        let before =
            template.fork_server.as_ref().map_or(0, |it| template.argv.len() - it.words_after as usize);
        let arguments = Vec::from_iter(self.argv[2 + before..].iter().map(Cell::get));
        let mut request = [&[0; 4], self.cwd().to_bytes_with_nul()].concat();
        request.extend(format!("{}\0", arguments.len() - 1).bytes());
        for &string in arguments.iter().chain(&self.envp).filter(|string| !string.is_null()) {
            // SAFETY: each is the address of a string that ends with a NUL, and that lives as long as `self`.
            request.extend(unsafe { CStr::from_ptr(string.cast()) }.to_bytes_with_nul());
        }
        let length = (request.len() - 4) as u32;
        request[..4].copy_from_slice(&length.to_le_bytes());
        request
    }

    pub fn attribute_changes(&self) -> &AttributeChanges {
        &self.assignment.attribute_changes
    }

    /// Which of `files` to try first. As a shell does, a job remembers where it found its program.
    pub fn likeliest_file(&self) -> usize {
        self.assignment.found_at.as_ref().map_or(0, |at| at.get())
    }

    pub fn remember_file(&self, at: usize) {
        if let Some(found_at) = &self.assignment.found_at {
            found_at.set(at);
        }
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

struct CStringBuffer {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl CStringBuffer {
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
