//! Keeps values from running in the script of a command such as `bash -c`.
//!
//! Plain values go into the script's text. For any other, the script first assigns each to a variable and checks it.
//! The environment can't carry them: `sudo`, `env -i` or `docker run` may stand before the shell.

use std::collections::BTreeSet;

use kaon_schema::{Filler, GuardedScript, Hole, Word};

use super::lexer::{Lexer, QUOTES, ShellContext};
use super::{BadJob, Dialect, ScriptBinder, VALUE_PREFIX, ValueCheck};

/// With `sh` to print it, since csh has no way to write to stderr.
const REFUSAL: &str = "sh -c 'echo \"kaon: this shell would split or expand a value in its script; \
                       use --shell to pass it as data, or eval there to run it\" >&2'; exit 2";

/// Guards the script that follows the first `flag_bytes` of a word, such as `--command=`.
pub(in crate::spec) fn guard_after_flag(
    word: &Word,
    flag_bytes: usize,
    dialect: Dialect,
) -> Result<Option<GuardedScript>, BadJob> {
    let (flag, text) = word.text.split_at(flag_bytes);
    let shift = flag_bytes as u32;
    let holes = word.holes.iter().map(|hole| Hole { at: hole.at - shift, ..hole.clone() }).collect();
    let Some(mut guarded) = guard(&Word { holes, ..Word::literal(text) }, dialect)? else { return Ok(None) };
    guarded.text.splice(..0, flag.iter().copied());
    for hole in &mut guarded.holes {
        hole.at += shift;
    }
    Ok(Some(guarded))
}

/// There is none for a script without values, or for one that is only a value, which is meant to run.
fn guard(script: &Word, dialect: Dialect) -> Result<Option<GuardedScript>, BadJob> {
    let is_only_a_value = script.holes.len() == 1 && script.text.trim_ascii().is_empty();
    if is_only_a_value || script.holes.iter().all(|hole| hole.filler == Filler::Index) {
        return Ok(None);
    }
    match dialect {
        Dialect::Posix => bind(script).or_else(|_| bind(&unquote_here_documents(script)?)).map(Some),
        Dialect::Other => Ok(Some(GuardedScript { text: REFUSAL.into(), ..GuardedScript::default() })),
    }
}

fn bind(script: &Word) -> Result<GuardedScript, BadJob> {
    let (mut binder, mut guarded) = (ScriptBinder::new(&script.text), GuardedScript::default());
    let (mut values, mut checks) = (Vec::new(), BTreeSet::new());
    for hole in &script.holes {
        let at = hole.at as usize;
        binder.pass(at..at);
        let here = Hole { at: binder.bound.text.len() as u32, ..hole.clone() };
        if hole.filler == Filler::Index {
            binder.bound.holes.push(here);
            continue;
        }
        let value = Hole { at: 0, ..hole.clone() };
        let number = values.iter().position(|other| *other == value).unwrap_or(values.len());
        let variable = format!("{VALUE_PREFIX}{number}");
        if number == values.len() {
            guarded.text.extend(format!("{variable}=").bytes());
            guarded.holes.push(Hole { at: guarded.text.len() as u32, ..hole.clone() });
            guarded.text.extend(b"; ");
            values.push(value);
        }
        let is_bare = binder.lexer.is_in_command() && !is_never_split(&script.text[..at]);
        let own = binder.checks().chain(is_bare.then_some(ValueCheck::OneWord));
        checks.extend(own.map(|check| check.code(&variable, hole)));
        // Here even a plain value could be an expression, end a here-document, or join what is before it.
        let needs_reference = matches!(
            binder.lexer.open.last(),
            Some(ShellContext::Arithmetic | ShellContext::HereDocument(_))
        ) || takes_letters(&script.text[..at]);
        guarded.is_always_used |= needs_reference;
        if is_bare && !needs_reference {
            binder.bound.holes.push(here);
        } else {
            binder.refer_to(&variable)?;
        }
    }
    guarded.text.extend(String::from_iter(checks).bytes());
    let (body, offset) = (binder.into_word(), guarded.text.len() as u32);
    guarded.text.extend(body.text);
    guarded.holes.extend(body.holes.into_iter().map(|hole| Hole { at: hole.at + offset, ..hole }));
    Ok(guarded)
}

/// Whether this text ends in an assignment's value or in a here-string, where the shell doesn't split words.
fn is_never_split(text: &[u8]) -> bool {
    let command = text.rsplit(|byte| b";&|(`\n".contains(byte)).next().unwrap_or_default().trim_ascii_start();
    let is_assignment = |word: &[u8]| {
        let name_bytes =
            word.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
        name_bytes > 0 && word.get(name_bytes) == Some(&b'=')
    };
    command.trim_ascii_end().ends_with(b"<<<") || command.split(u8::is_ascii_whitespace).all(is_assignment)
}

/// Whether it ends in a backslash, or in a variable's name.
fn takes_letters(text: &[u8]) -> bool {
    let before_name = text.iter().rfind(|byte| !byte.is_ascii_alphanumeric() && **byte != b'_');
    text.ends_with(b"\\") || before_name == Some(&b'$')
}

/// The same script, in which each here-document can refer to variables: what its quotes protected is escaped.
fn unquote_here_documents(script: &Word) -> Result<Word, BadJob> {
    let (mut lexer, mut unquoted, mut delimiter_end) = (Lexer::default(), Word::default(), 0);
    let mut holes = script.holes.iter().peekable();
    for at in 0..=script.text.len() {
        while let Some(hole) = holes.next_if(|hole| hole.at as usize == at) {
            unquoted.holes.push(Hole { at: unquoted.text.len() as u32, ..hole.clone() });
            lexer.hole_end = Some(at);
            lexer.is_escaping = false;
        }
        let Some(&byte) = script.text.get(at) else { break };
        let is_in_body = lexer.to_skip == 0
            && matches!(lexer.open.last(), Some(ShellContext::HereDocument(it)) if it.is_quoted);
        let announced = lexer.announced.len();
        lexer.step(&script.text, at);
        if let Some(document) = lexer.announced.get(announced) {
            delimiter_end = at + "<<".len() + document.announced_bytes;
            let quotes = script.text[at..delimiter_end].iter().filter(|byte| b"'\"".contains(byte)).count();
            if quotes % 2 == 1
                || document.delimiter.is_empty()
                || !GuardedScript::is_plain(&document.delimiter)
            {
                return Err(BadJob::QuotedHereDocument);
            }
        }
        if is_in_body && b"\\$`".contains(&byte) {
            unquoted.text.push(b'\\');
        }
        if at >= delimiter_end || !QUOTES.contains(&byte) {
            unquoted.text.push(byte);
        }
    }
    Ok(unquoted)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    use proptest::prelude::*;

    use super::*;
    use crate::spec::placeholders::{self, InputKind};

    const SHELLS: [&str; 2] = ["sh", "bash"];
    /// Each prints its value in brackets.
    const QUOTED: [&str; 10] = [
        "printf '[%s]' \"{}\"",
        "printf %s '[{}]'",
        "P=[; printf %s \"$P{}]\"",
        "printf %s \"$(printf '[%s]' \"{}\")\"",
        "x=`printf %s '[{}]'`; printf %s \"$x\"",
        "printf %s \"$(case a in b) ;; (c) ;; a) printf '[%s]' '{}';; esac)\"; : '{}'",
        "# it's {}\nprintf '[%s]' '{}'",
        "x=$(cat <<END\n[{}]\nEND\n); printf %s \"$x\"",
        "x=$(cat <<'END'\n$a `b` \\[{}]\nEND\n); printf %s \"${x#'$a `b` \\'}\"",
        "printf [; cat <<-\"END\" | head -c -1\n\t{}\n\tEND\nprintf ]",
    ];

    fn expanded(script: &str, input: &str) -> String {
        let mut word = placeholders::parse(script.as_bytes(), &InputKind::Line).unwrap();
        word.guarded = guard(&word, Dialect::Posix).unwrap();
        let mut text = Vec::new();
        word.expand(&kaon_schema::Filling::new(3, input.as_bytes()), &mut text);
        String::from_utf8(text).unwrap()
    }

    fn run(shell: &str, script: &str, input: &str) -> Output {
        Command::new(shell).args(["-uc", &expanded(script, input)]).env_clear().output().unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(12))]

        #[test]
        fn a_value_in_quotes_stays_data(input in r#"([ a'"\\$`;*#\n]|END|\$\(echo x\)){1,6}"#) {
            for (shell, script) in SHELLS.into_iter().flat_map(|shell| QUOTED.map(|script| (shell, script))) {
                let printed = String::from_utf8(run(shell, script, &input).stdout).unwrap();
                prop_assert_eq!(printed, format!("[{input}]"), "{}: {}", shell, script);
            }
        }
    }

    #[test]
    fn a_plain_value_neither_ends_a_here_document_nor_joins_a_name() {
        for script in QUOTED {
            assert_eq!(run("sh", script, "END").stdout, b"[END]", "{script}");
        }
    }

    #[test]
    fn a_bare_value_passes_only_if_the_shell_would_leave_it_alone() {
        for shell in SHELLS {
            for input in ["a", "-n", "a#b~", "50%=x,y", "é!", "{a}]^"] {
                assert_eq!(run(shell, "printf %s {}.{index}", input).stdout, format!("{input}.3").as_bytes());
            }
            let operators = "|&;<>()$`\\\"'*?[ \t\n".chars().map(|char| format!("a{char}b"));
            for input in operators.chain(["#a", "~", "{a,b}", "{1..2}"].map(String::from)) {
                for script in ["echo ran; echo {}", "echo \"$(echo {})\""] {
                    let Output { status, stdout, stderr } = run(shell, script, &input);
                    assert_eq!((status.code(), &stdout[..]), (Some(2), &b""[..]), "{shell}: {input}");
                    let said = String::from_utf8(stderr).unwrap();
                    assert!(said.contains("--shell") && said.contains("eval"), "{said}");
                }
            }
        }
    }

    #[test]
    fn bash_evaluates_no_value() {
        assert_eq!(run("bash", "echo $(( {} + 1 )) $'{}\\t'", "-5").stdout, b"-4 -5\t\n");
        assert_eq!(run("bash", "printf %s $'\\'{}\\t'", "a\\n'").stdout, b"'a\\n'\t");
        for script in ["echo $(( {} ))", "(( \"{}\" ))", "let 'x={}'", "[[ '{}' -gt 1 ]]", "echo $[ \"{}\" ]"]
        {
            let Output { status, stderr, .. } = run("bash", script, "a[$(echo ran >&2)]");
            assert!(status.code() == Some(2) && stderr.starts_with(b"kaon: "), "{script}");
        }
    }

    #[test]
    fn bash_takes_no_value_for_a_name_with_a_command_in_it() {
        let line = "a[$(echo ran >&2)]";
        for script in [
            r#"i="{}"; a=(p q); echo "${a[$i]}""#,
            r#"x="{}"; s=abc; echo ${s:x}"#,
            r#"x="{}"; echo ${!x}"#,
            r#"read "{}" <<<1"#,
            r#"test -v "{}""#,
            r#"a=(p); unset "{}""#,
            "OPTIND={}",
        ] {
            let Output { status, stderr, .. } = run("bash", script, line);
            assert!(status.code() == Some(2) && stderr.starts_with(b"kaon: "), "{script}");
        }
        assert_eq!(run("bash", r#"x="{}"; printf %s "${x}""#, line).stdout, line.as_bytes());
    }

    #[test]
    fn a_bare_value_passes_where_the_shell_splits_nothing() {
        for script in
            [r#"x={}; echo "$x""#, r#"true; y=1 x=a{} sh -c 'echo "${x#a}"'"#, "cat <<<{}", "cat <<< {}"]
        {
            assert_eq!(run("bash", script, "a  *; b").stdout, b"a  *; b\n", "{script}");
        }
    }

    #[test]
    fn a_plain_value_or_a_whole_script_goes_in_as_it_is() {
        assert_eq!(expanded("cat '{}' {/}", "a/b.c"), "cat 'a/b.c' b.c");
        assert_eq!(expanded(" {}", "a; b"), " a; b");
        assert_eq!(run("sh", "eval \"{}\"", "echo a; echo b").stdout, b"a\nb\n");
    }
}
