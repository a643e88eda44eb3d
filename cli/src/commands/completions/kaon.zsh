#compdef kaon
# Completions of kaon for zsh.
_kaon() {
    local -a candidates
    compset -P '--[^=]##=' && { _files; return }
    candidates=(${(f)"$(${(Q)words[1]/#\~\//$HOME/} internal-complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
    candidates=("${(@)candidates/$'\t'/:}")
    _describe kaon candidates || _files
}
if [[ $funcstack[1] == _kaon ]]; then _kaon "$@"; else compdef _kaon kaon; fi
