# Bash reads this through BASH_ENV before a session's command, whose own text stays untouched.
#
# A report is the directory and the exported variables, each ended by NUL. One is made before each
# top-level command, which covers `exit`, `exec` and a command's own EXIT trap. Any EXIT trap keeps
# bash from replacing itself with the last program, which would change how signals and crashes
# read. So ours is set only where the shell itself may do the last thing.

__runward_report() {
    builtin local status=$?
    { builtin pwd -P; builtin printf '\0'; builtin declare -px; builtin printf '\0'; } >&@FD@
    builtin return "$status"
}

__runward_trap_exit() {
    builtin local existing=
    ((__runward_count > 1)) && existing=$(builtin trap -p EXIT)
    builtin eval "builtin set -- $existing"
    [[ ${3-} == *__runward_report* ]] ||
        builtin trap -- "{ __runward_report && :; } 2>/dev/null; ${3-}" EXIT
    __runward_trapped=1
}

__runward_ends_in_program() {
    [[ -n "@LAST@" ]] || builtin return 1
    builtin compgen -b -k -A function -X "!@LAST@" >/dev/null
    (($? == 1))
}

__runward_before_command() {
    ((BASH_SUBSHELL)) && builtin return
    # A long loop would be slowed by a report at each turn, and leaves it to the EXIT trap.
    if ((++__runward_count <= 100)); then
        __runward_report
        ((__runward_trapped)) || __runward_ends_in_program || __runward_trap_exit
    else
        [[ $BASH_COMMAND == exec* || $BASH_COMMAND == exit* ]] && __runward_report
        ((__runward_trapped)) || __runward_trap_exit
    fi
    [[ $BASH_COMMAND == trap* ]] && __runward_trapped=0
    # After `set -a`, assigning has exported them.
    builtin export -n __runward_count __runward_trapped
}

__runward_count=0 __runward_trapped=0
BASH_ENV=$__runward_bash_env
builtin unset __runward_bash_env
[[ -n $BASH_ENV ]] || builtin unset BASH_ENV
{ __runward_report; } 2>/dev/null
[[ -r ${BASH_ENV-} ]] && builtin source "$BASH_ENV"

# Its argument restores `$_`, and the redirection hides it from `set -x`.
builtin trap '{ __runward_before_command "$_" || : "$_"; } 2>/dev/null' DEBUG
# A sourced file may be the last thing to run, as in `. ./env.sh && ls` when it fails.
builtin trap '{ ((BASH_SUBSHELL || __runward_trapped)) || __runward_report || :; } 2>/dev/null' RETURN
