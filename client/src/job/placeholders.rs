//! Finds the placeholders in a word.

use kaon_schema::{Filler, Word};

pub(super) fn parse(text: &[u8], has_inputs: bool) -> Word {
    let mut word = Word::default();
    append(&mut word, text, has_inputs);
    word
}

/// `{{NAME}}` and `{{}}` give the text with single braces. `${…}` and all other braces stay as they are.
pub(super) fn append(word: &mut Word, mut text: &[u8], has_inputs: bool) {
    while !text.is_empty() {
        let taken = match (braced_name(text), text.strip_prefix(b"{").and_then(braced_name)) {
            (Some(b"{index}"), _) => {
                word.push_hole(Filler::Index);
                b"{index}".len()
            }
            (Some(b"{}"), _) if has_inputs => {
                word.push_hole(Filler::Input);
                b"{}".len()
            }
            (_, Some(inner)) if text.get(1 + inner.len()) == Some(&b'}') => {
                word.text.extend(inner);
                inner.len() + 2
            }
            _ => {
                let literal =
                    if text.starts_with(b"${") { &text[..expansion_bytes(text)] } else { &text[..1] };
                word.text.extend(literal);
                literal.len()
            }
        };
        text = &text[taken..];
    }
}

/// The `{NAME}` or `{}` that the text starts with.
fn braced_name(text: &[u8]) -> Option<&[u8]> {
    let name =
        text.strip_prefix(b"{")?.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    text.get(..name.count() + 2).filter(|braced| braced.ends_with(b"}"))
}

/// The length of the `${…}` that the text starts with. One that is never closed runs to the end.
fn expansion_bytes(text: &[u8]) -> usize {
    let mut depth = 0;
    let closes = |&byte: &u8| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        byte == b'}' && depth == 0
    };
    text.iter().position(closes).map_or(text.len(), |at| at + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expanded(text: &str, input: Option<&str>) -> String {
        let mut out = Vec::new();
        parse(text.as_bytes(), input.is_some()).expand(7, input.unwrap_or_default().as_bytes(), &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_placeholders_and_their_escapes_change() {
        for (text, wanted) in [
            ("a{index}b{}c", "a7bINc"),
            ("{{index}} {{}} {{name}}", "{index} {} {name}"),
            ("${index} ${} ${x:-{}} ${#}{}", "${index} ${} ${x:-{}} ${#}IN"),
            ("{print $1} {a,b} {name} {{.Id}} { }", "{print $1} {a,b} {name} {{.Id}} { }"),
            (r#"{"n":{index}}"#, r#"{"n":7}"#),
        ] {
            assert_eq!(expanded(text, Some("IN")), wanted);
        }
        assert_eq!(expanded("find -exec rm {} +", None), "find -exec rm {} +");
    }

    proptest! {
        #[test]
        fn an_input_is_never_expanded_again(input in r"(\{|\}|index|\$|a){0,8}") {
            prop_assert_eq!(expanded("<{}>", Some(&input)), format!("<{input}>"));
        }

        #[test]
        fn text_without_a_closed_name_is_unchanged(text in r"(\{|,\}|index|\$|é){0,12}") {
            prop_assert_eq!(expanded(&text, Some("IN")), text);
        }
    }
}
