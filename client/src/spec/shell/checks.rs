//! Shell code that fails a task whose value would be more than data where the script has it.

use kaon_schema::Hole;

use super::contains;

#[derive(Clone, Copy)]
pub(super) enum ValueCheck {
    /// Shells evaluate a value in arithmetic, and bash runs the commands in it.
    Integer,
    /// A value may get there through a variable too. Its commands are in a subscript: `a[$(…)]`.
    NoSubscript,
    /// The script may take the value for a variable's name, whose subscript bash evaluates.
    NoCommandInSubscript,
    /// The value is in the text of a script for another shell, which parses it again.
    NoCode,
    /// The value is bare in the script's text.
    OneWord,
}

impl ValueCheck {
    pub fn code(self, variable: &str, hole: &Hole) -> String {
        const OPERATORS: &str = r#"\|\&\;\<\>\(\)\$\`\\\"\'"#;
        let (trim, pattern, fault) = match self {
            Self::Integer => {
                ("#[+-]", "''|*[!0-9]*".into(), "is in arithmetic, and the input is not an integer")
            }
            Self::NoSubscript => (
                "",
                r"*\[*[\$\`]*".into(),
                "is in a script with arithmetic, which could run a part of its value",
            ),
            Self::NoCommandInSubscript => (
                "",
                r"*\[*\$[\({]*|*\[*\`*".into(),
                "is in a script that may take it for the name of a variable, which would run a part of its value",
            ),
            Self::NoCode => (
                "",
                format!("*[{OPERATORS}]*|*'\n'*"),
                "is in an inner script, which would run a part of its value; pass it to that script as an argument",
            ),
            Self::OneWord => (
                "",
                format!(r"*[[:space:]{OPERATORS}\*\?\[]*|[\#\~]*|*\{{*,*\}}*|*\{{*..*\}}*"),
                "is bare in the script, and the shell would split or expand its value; \
                 quote it or use --shell to pass it as data, or quote it after eval to run it",
            ),
        };
        let shown = shown(hole);
        format!("case ${{{variable}{trim}}} in {pattern}) echo 'kaon: {shown} {fault}' >&2; exit 2;; esac; ")
    }
}

/// A placeholder, for a message in single quotes.
fn shown(hole: &Hole) -> String {
    hole.to_string().replace(['\'', '\\'], "")
}

/// Whether bash might take text for a variable's name, or for an index or an offset. It errs on the side of yes, since the
/// check that follows refuses only values with a command in a subscript.
pub(super) fn may_evaluate_names(script: &[u8]) -> bool {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    // Anything but a plain `${NAME}`.
    let has_complex_expansion = (0..script.len()).any(|at| {
        script[at..]
            .strip_prefix(b"${")
            .is_some_and(|rest| rest.iter().find(|byte| !is_in_name(byte)) != Some(&b'}'))
    });
    // Builtins that take a name, ways to run code that isn't in the script, and bash's own integer variables.
    const WORDS: &str = "read readarray mapfile unset export readonly local getopts wait compgen -v -R source . RANDOM SRANDOM OPTIND HISTCMD SECONDS";
    let mut words = script.split(|byte| !is_in_name(byte) && !b"-./".contains(byte));
    has_complex_expansion
        || contains(script, "]+=")
        || words.any(|word| WORDS.split(' ').any(|listed| listed.as_bytes() == word))
}

/// Whether the script has a construct in which bash evaluates text as an expression.
pub(super) fn has_arithmetic(script: &[u8]) -> bool {
    let has_any = |marks: &[&str]| marks.iter().any(|mark| contains(script, mark));
    let is_builtin = |word: &[u8]| matches!(word, b"let" | b"declare" | b"typeset");
    has_any(&["((", "$[", "]=", "printf -v", "local -i"])
        || has_any(&["[["]) && has_any(&[" -eq ", " -ne ", " -lt ", " -le ", " -gt ", " -ge ", " -v "])
        || script.split(|byte| b" \t\n;&|(".contains(byte)).any(is_builtin)
}
