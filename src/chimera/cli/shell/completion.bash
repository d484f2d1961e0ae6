# Completion of chimera for bash.
_chimera() {
    local line=${COMP_LINE:0:COMP_POINT} words=() starts=() reply mode word i
    # Bash splits a word at = : and @, so those that no space parts are joined again.
    for ((i = 0; i <= COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if ((i == 0)) || [[ $line == [[:space:]]* ]]; then
            words+=("") starts+=("$i")
            line=${line#"${line%%[![:space:]]*}"}
        fi
        ((i == COMP_CWORD)) && word=$line
        words[-1]+=$word
        line=${line:${#word}}
    done
    mapfile -t reply < <("${words[0]/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
    mode=${reply[0]-} reply=("${reply[@]:1}")
    COMPREPLY=("${reply[@]%%$'\t'*}")
    case $mode in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    command\ *)
        i=$((${mode#command } + 1))
        if declare -F _command_offset >/dev/null; then
            _command_offset "${starts[i]}"
        elif ((i == ${#words[@]} - 1)); then
            compopt -o filenames
            mapfile -t COMPREPLY < <(compgen -c -- "$2")
        else
            compopt -o default
        fi
        ;;
    esac
}
complete -F _chimera chimera
