//! Which shell runs the commands of `kaon bench`.

use std::ffi::OsString;
use std::path::Path;

use crate::failure::Failure;
use crate::output::sink::escape_control;
use kaon_client::Dialect;

/// A shell's path in one of these means the system's shell. Elsewhere it may be a build that is to be measured.
const SYSTEM_FOLDERS: [&str; 3] = ["/bin", "/usr/bin", "/usr/local/bin"];

/// A program that takes a script after `-c`, with its options.
#[derive(Clone)]
pub struct Shell(Vec<String>);

impl Default for Shell {
    fn default() -> Self {
        Self(vec!["/bin/sh".into()])
    }
}

impl Shell {
    /// Parses the value of `--shell`. `none` gives `None`.
    pub fn parse(text: String) -> Result<Option<Self>, &'static str> {
        match &*text {
            "none" => Ok(None),
            "default" => Ok(Some(Self::default())),
            _ => match shell_words::split(&text) {
                Ok(words) if words.first().is_some_and(|program| !program.is_empty()) => {
                    Ok(Some(Self(words)))
                }
                _ => Err("name a shell, such as bash or 'bash --norc', or write none or default"),
            },
        }
    }

    /// Whether its scripts refer to variables as those of `sh` do.
    pub fn is_posix(&self) -> bool {
        self.0.iter().any(|word| Dialect::of(word.as_bytes()) == Some(Dialect::Posix))
    }

    pub fn running(&self, script: String) -> Vec<String> {
        self.0.iter().cloned().chain(["-c".into(), script]).collect()
    }
}

/// Rewrites a bare `--shell` as `--shell=default`, so that the parser doesn't take the next command for its value.
pub fn fill_bare_shell_flag(words: &mut [OsString]) -> Result<(), Failure> {
    for at in 0..words.iter().position(|word| word == "--").unwrap_or(words.len()) {
        if words[at] != "--shell" {
            continue;
        }
        let next = words.get(at + 1).map(|word| word.to_string_lossy()).unwrap_or_default();
        if next == "none" || next == "default" || is_system_shell(&next) {
            continue;
        }
        if is_shell_with_options(&next) {
            let next = escape_control(&next);
            return Err(Failure::usage(format!(
                "`{next}` after --shell could be the shell, or a command to time"
            ))
            .hint(format!("write --shell='{next}' to use it as the shell, or --shell=default to time it")));
        }
        words[at].push("=default");
    }
    Ok(())
}

fn is_system_shell(word: &str) -> bool {
    let is_installed = |folder: &Path| folder == "" || SYSTEM_FOLDERS.iter().any(|it| folder == *it);
    Dialect::of(word.as_bytes()).is_some() && Path::new(word).parent().is_some_and(is_installed)
}

/// Such as `bash --norc`, but not `bash -e script.sh`.
fn is_shell_with_options(text: &str) -> bool {
    let mut words = text.split_whitespace().peekable();
    words.next().is_some_and(is_system_shell)
        && words.peek().is_some()
        && words.all(|word| word.starts_with('-'))
}
