#compdef chimera
# As a file, this belongs at the front of $fpath: zsh knows an old web browser by the same name.
_chimera() {
    local -a reply candidates
    local line skipped ret=1
    reply=("${(@f)$(${(Q)~words[1]} __complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)}")
    if [[ $reply[1] == command\ * ]]; then
        skipped=$(( ${reply[1]#command } + 1 ))
        shift $skipped words
        (( CURRENT -= skipped ))
        _normal
        return
    fi
    [[ $PREFIX == --*=* ]] && compset -P 1 '*='
    for line in "${(@)reply[2,-1]}"; do
        line=${${line//\\/\\\\}//:/\\:}
        candidates+=("${${line%$'\t'}/$'\t'/:}")
    done
    _describe chimera candidates && ret=0
    case $reply[1] in
    files) _files && ret=0 ;;
    folders) _files -/ && ret=0 ;;
    esac
    return ret
}
if [[ $funcstack[1] == _chimera ]]; then
    _chimera "$@" # It was loaded from a folder in $fpath.
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _chimera chimera
fi
