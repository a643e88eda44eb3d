//! What a task inherits from this process as its job is sent, which depends on where the cluster is.

use kaon_schema::Template;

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
        if self == Self::AttributesAndVariables && is_embedded {
            environment::add_local(template);
        }
    }
}
