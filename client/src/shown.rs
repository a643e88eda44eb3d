//! A command as its user typed it, for listings.

use kaon_schema::limits;

use crate::TaskSpec;

/// The start of a spec's command, before kaon has added a shell or an input to it. A script is shown as it is, and other
/// words are quoted where a shell would need that.
pub(crate) fn command(spec: &TaskSpec) -> String {
    let mut text = String::new();
    for word in &spec.command {
        if text.len() > limits::SHOWN_CHARS * char::MAX.len_utf8() {
            break;
        }
        let word = word.to_string_lossy();
        let is_plain = |it: char| it.is_alphanumeric() || "_-./:,+@%={}#".contains(it);
        let quote = match () {
            () if spec.shell
                || (!word.is_empty() && !word.starts_with('#') && word.chars().all(is_plain)) =>
            {
                ""
            }
            () if word.contains('\'') && !word.contains(['"', '$', '`', '\\', '!']) => "\"",
            () => "'",
        };
        let word = if quote == "'" { word.replace('\'', r"'\''").into() } else { word };
        text.extend([if text.is_empty() { "" } else { " " }, quote, &word, quote]);
    }
    text.chars().take(limits::SHOWN_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_the_words_back_from_what_is_shown() {
        let words =
            ["a b", "", "it's", "it's $HOME", "*", "#x", "{}", "{#}", "a;b", "é", "\"", "\\", "~", "x=1"];
        let shown = command(&TaskSpec::new(["printf", "%s\\n"].iter().chain(&words)));
        let output = std::process::Command::new("sh").args(["-c", &shown]).output().unwrap();
        assert_eq!(Vec::from_iter(String::from_utf8(output.stdout).unwrap().lines()), words);
        assert!(shown.contains(r#" 'a b' '' "it's" "#) && shown.contains(" {} {#} "), "{shown}");
    }

    #[test]
    fn a_script_is_shown_as_it_is_and_a_long_command_is_cut() {
        let mut spec = TaskSpec::new(["grep -c 'a b' {} | tee \"$OUT\""]);
        spec.shell = true;
        assert_eq!(command(&spec), "grep -c 'a b' {} | tee \"$OUT\"");
        assert_eq!(command(&TaskSpec::new(vec!["é"; 5000])).chars().count(), limits::SHOWN_CHARS);
    }
}
