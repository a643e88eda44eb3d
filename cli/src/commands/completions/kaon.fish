# Completions of kaon for fish.
function __kaon_candidates
    set -l words (commandline --tokenize --cut-at-cursor --current-process)
    set -l begun (commandline --cut-at-cursor --current-token)
    set -l program (string replace --regex '^~/' $HOME/ -- $words[1])
    # It fails where there is none, and fish then offers files.
    $program internal-complete $words[2..] "$begun" 2>/dev/null | string match --entire --regex .
end
complete --command kaon --no-files --condition '__kaon_candidates >/dev/null' --arguments '(__kaon_candidates)'
