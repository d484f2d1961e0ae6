# Completion of chimera for fish.
function __chimera_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    set -e words[1]
    set -l reply (command $program __complete $words "$typed" 2>/dev/null)
    set -l mode "$reply[1]"
    set -e reply[1]
    set -l flag (string match -r -- '^--[^=]*=' "$typed")
    set -l value (string replace -r -- '^--[^=]*=' '' "$typed")
    switch $mode
        case 'command *'
            set -l rest (string escape -- $words) "$typed"
            set -l first (math (string replace 'command ' '' -- $mode) + 1)
            complete -C (string join ' ' -- $rest[$first..-1] | string collect -a)
            return
        case files
            set -a reply (__fish_complete_path "$value")
        case folders
            set -a reply (__fish_complete_directories "$value")
    end
    for line in $reply
        printf '%s%s\n' "$flag" $line
    end
end
complete -c chimera -e
complete -c chimera -f -a '(__chimera_complete)'
