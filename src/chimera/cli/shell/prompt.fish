# Read by the fish that `chimera run` starts when it is given no command.
functions --copy fish_prompt __chimera_own_prompt
function fish_prompt
    set --local own (__chimera_own_prompt | string collect)
    printf '(chimera %s) %s' $CHIMERA_WORKSPACE $own
end
