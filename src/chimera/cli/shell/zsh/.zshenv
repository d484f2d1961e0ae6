# Start-up file of the zsh that `chimera run` starts when it is given no command.
if [[ -n $CHIMERA_ZDOTDIR ]]; then ZDOTDIR=$CHIMERA_ZDOTDIR; else unset ZDOTDIR; fi
unset CHIMERA_ZDOTDIR
[[ -r ${ZDOTDIR:-$HOME}/.zshenv ]] && source ${ZDOTDIR:-$HOME}/.zshenv

__chimera_prompt() {
    [[ $PS1 == *"(chimera $CHIMERA_WORKSPACE) "* ]] || PS1="(chimera $CHIMERA_WORKSPACE) $PS1"
    # Stay last, behind any theme that sets the prompt anew each time.
    precmd_functions=(${precmd_functions:#__chimera_prompt} __chimera_prompt)
}
precmd_functions+=(__chimera_prompt)
