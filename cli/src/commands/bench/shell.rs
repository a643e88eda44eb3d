//! Which shell runs the commands of `kaon bench`.

use std::ffi::OsString;
use std::path::Path;

use kaon_client::Dialect;

/// Where a path means the system's shell, and not a build that is to be measured.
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
    /// From the value of `--shell`. There is none for `none`.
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

/// Gives a bare `--shell` its value, so that the parser takes no command for one.
pub fn complete_switch(words: &mut [OsString]) {
    let names_shell = |word: &OsString| {
        let is_installed = |folder: &Path| folder == "" || SYSTEM_FOLDERS.iter().any(|it| folder == *it);
        let is_shell = Dialect::of(word.as_encoded_bytes()).is_some();
        word == "none" || word == "default" || is_shell && Path::new(word).parent().is_some_and(is_installed)
    };
    for at in 0..words.iter().position(|word| word == "--").unwrap_or(words.len()) {
        if words[at] == "--shell" && !words.get(at + 1).is_some_and(names_shell) {
            words[at].push("=default");
        }
    }
}
