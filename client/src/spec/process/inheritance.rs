//! What a task inherits from this process as its job is sent, which depends on where the cluster is.

use kaon_schema::{Template, Word};

use super::environment;

/// Rust and Python ignore the first two in their own process, whatever their caller does. The C library keeps the others
/// for its threads, and its `posix_spawn` leaves them ignored.
const RUNTIME_SIGNALS: [i32; 4] = [libc::SIGPIPE, libc::SIGXFSZ, 32, 33];
/// A shell ignores these for the sake of its terminal, which stays behind on the caller's host.
const TERMINAL_SIGNALS: [i32; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Inheritance {
    /// As in a container.
    Nothing,
    /// The umask, limits, priorities and ignored signals.
    Attributes,
    AttributesAndVariables,
}

impl Inheritance {
    pub fn add_to(self, template: &mut Template, is_embedded: bool) {
        if self == Self::Nothing {
            return;
        }
        let mut attributes = kaon_runtime::attributes::current();
        let left_behind = if is_embedded { &[][..] } else { &TERMINAL_SIGNALS };
        for signal in RUNTIME_SIGNALS.iter().chain(left_behind) {
            attributes.ignored_signals &= !(1 << (signal - 1));
        }
        template.attributes = Some(attributes);
        if is_embedded {
            for word in &mut template.argv {
                point_at_own_descriptor(word);
            }
        }
        if self == Self::AttributesAndVariables && is_embedded {
            environment::add_local(template);
        }
    }
}

/// A shell turns `<(command)` into `/dev/fd/N`. A task has no such descriptor, but on this host it can open this process's.
fn point_at_own_descriptor(word: &mut Word) {
    let Ok(text) = std::str::from_utf8(&word.text) else { return };
    let Some((flag, number)) = text.rsplit_once("/dev/fd/") else { return };
    let is_whole_value =
        word.holes.is_empty() && (flag.is_empty() || (flag.ends_with('=') && !flag.contains(' ')));
    if is_whole_value && number.parse().is_ok_and(|number: u32| number > 2) {
        let path = format!("/proc/{}/fd/{number}", std::process::id());
        if std::fs::symlink_metadata(&path).is_ok() {
            word.text = format!("{flag}{path}").into_bytes();
        }
    }
}
