//! Finds the places where a script's parameters are no longer those that it started with.

use kaon_schema::Word;

use super::lexer::Lexer;

/// Stands for a value. No script has this byte.
const VALUE: u8 = 0;

/// Whether a value stands in a function, or may be reached after `shift` or `set` has changed the parameters.
pub(super) fn are_changed_at_a_value(script: &Word) -> bool {
    let text = bare_text(script);
    // Open braces from a function's own on. A body without braces is taken to last to the script's end.
    let mut function_braces = None;
    let (mut loops, mut loop_has_value, mut are_changed) = (0usize, false, false);
    let mut rest = &text[..];
    for piece in text.split_inclusive(|byte| b"\n;&|()`".contains(byte)) {
        rest = &rest[piece.len()..];
        let words = piece.split(|byte| b" \t\n;&|()`".contains(byte)).filter(|word| !word.is_empty());
        let words = Vec::from_iter(words);
        let mut command = &words[..];
        while let [first, others @ ..] = command {
            command = match *first {
                b"function" => {
                    function_braces.get_or_insert(0usize);
                    others.get(1..).unwrap_or_default()
                }
                b"{" => {
                    function_braces = function_braces.map(|open| open + 1);
                    others
                }
                b"}" => {
                    function_braces =
                        function_braces.filter(|&open| open != 1).map(|it| it.saturating_sub(1));
                    others
                }
                b"do" => {
                    loops += 1;
                    others
                }
                b"done" => {
                    loops = loops.saturating_sub(1);
                    loop_has_value &= loops > 0;
                    others
                }
                b"if" | b"then" | b"elif" | b"else" | b"while" | b"until" | b"!" | b"eval" => others,
                _ => break,
            };
        }
        if piece.contains(&VALUE) {
            if are_changed || function_braces.is_some() {
                return true;
            }
            loop_has_value |= loops > 0;
        }
        if function_braces.is_none() && changes_parameters(command) {
            if loop_has_value {
                return true;
            }
            are_changed = true;
        }
        // Not `$()`, or an array's `=()`.
        let is_name = matches!(command, [name] if !name.ends_with(b"=") && !name.ends_with(b"$"));
        if is_name && piece.ends_with(b"(") && rest.trim_ascii_start().starts_with(b")") {
            function_braces.get_or_insert(0);
        }
    }
    false
}

fn changes_parameters(command: &[&[u8]]) -> bool {
    match command {
        [b"shift", ..] => true,
        [b"set", ..] => command.windows(2).any(|pair| {
            let is_option = |word: &[u8]| matches!(word, [b'-' | b'+', ..]) && word != b"--";
            let is_option_name = is_option(pair[0]) && pair[0].ends_with(b"o");
            let is_redirection = pair.iter().any(|word| word.contains(&b'>'));
            !(is_option(pair[1]) || is_option_name || is_redirection)
        }),
        _ => false,
    }
}

/// The script with its values marked, and with a plain letter for each byte that is quoted or in a comment.
fn bare_text(script: &Word) -> Vec<u8> {
    let (mut lexer, mut text) = (Lexer::default(), Vec::new());
    let mut holes = script.holes.iter().peekable();
    for at in 0..=script.text.len() {
        while let Some(hole) = holes.next_if(|hole| hole.at as usize == at) {
            lexer.hole_end = Some(at);
            text.push(if hole.filler.is_value() { VALUE } else { b'x' });
        }
        let Some(&byte) = script.text.get(at) else { break };
        let (was_bare, is_escaped) = (lexer.is_in_command(), lexer.is_escaping);
        lexer.step(&script.text, at);
        text.push(if !is_escaped && (was_bare || lexer.is_in_command()) { byte } else { b'x' });
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::placeholders::{self, InputKind};

    #[test]
    fn only_a_value_that_would_get_other_parameters_is_found() {
        for (script, is_found) in [
            ("f(){ echo {}; }; f zz", true),
            ("f () {\n { :; }\n echo \"{}\"\n}", true),
            ("function f { echo {}; }", true),
            ("f() (echo {})", true),
            ("shift; echo {}", true),
            ("# note\nif :; then set -- a; fi; echo {}", true),
            ("set -e a; echo {}", true),
            ("while [ $# != 0 ]; do echo {}; shift; done", true),
            ("f(){ shift; echo $1; }; f {}", false),
            ("function f() { :; }; f {}", false),
            ("set -euo pipefail; set +x 2>/dev/null; echo {}", false),
            ("set -- {}; shift; echo $1", false),
            ("for x in {}; do set -- $x; done", false),
            ("a=(); echo shift 'f(){ ; shift;' {}", false),
        ] {
            let word = placeholders::parse(script.as_bytes(), &InputKind::Batch).unwrap();
            assert_eq!(are_changed_at_a_value(&word), is_found, "{script}");
        }
    }
}
