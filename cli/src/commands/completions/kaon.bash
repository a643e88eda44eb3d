# Completions of kaon for bash.
_kaon() {
    local word words=() candidate
    # bash makes three words of --flag=value.
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word == = ]] || words+=("$word")
    done
    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        COMPREPLY+=("$candidate")
    done < <("${1/#\~\//$HOME/}" internal-complete "${words[@]}" "$2" 2>/dev/null)
}
complete -o bashdefault -o default -F _kaon kaon
