# Makes bash report each command that it is about to run, with the statuses of the one before.
#
# Reports travel in the task's own output, on a copy of its first stderr (213). So they need no file or mount,
# and they keep their order with what the commands print. While these functions run, 212 is the shell's stderr.
# They keep to the syntax of bash 3.2, work under any `set` option, and print nothing else. Their local variables
# begin with _, so as not to hide the script's from `_muster_expand`.

_muster_send() {
  local IFS=$'\037'
  local _fields="$*"
  builtin printf '\036muster\037%s\n' "${_fields//$'\n'/$'\035'}" >&213
}

# $1 is bash text for the trap to run as well. The trap leaves `$_` as it was, and cannot fail.
_muster_start() {
  _muster_process=$$/${_muster_id-} _muster_count=${_muster_count-0}
  _muster_jobs= _muster_job= _muster_file= _muster_lent= _muster_traps=
  case $-${BASH_XTRACEFD:+v} in *v*) return 0 ;; esac
  local _text=${BASH_EXECUTION_STRING-} _note='_muster_note "$_" $LINENO "${PIPESTATUS[@]-0}" || :'
  _muster_send shell "$_muster_process" "$BASH_VERSION" "${_text:0:3000}"
  set -T
  trap "{ $_note; ${1-}: \"\$_muster_word\"; } 212>&2 2>/dev/null || { : \"\$_\"; } 2>/dev/null" DEBUG
}

_muster_note() {
  local _options=${-//[!aux]}
  [[ -z $_options ]] || set +aux
  local IFS=' ' _command=$BASH_COMMAND _before=$_muster_id _target=
  _muster_word=$1 _muster_id=${BASHPID-$$${BASH_SUBSHELL#0}}:$((++_muster_count))
  [[ $! == "$_muster_job" ]] || _muster_job=$! _muster_jobs="$! ${_muster_jobs:0:20000}"
  [[ -z $_muster_lent ]] || _muster_restore
  case $_command in
    kill\ -0*) ;;
    eval\ *) _muster_expand "${_command#* }" ;;
    wait\ * | kill\ *) _target=${_command#* } _target=${_target%%>*}; _muster_expand "${_target% [2&]}" ;;
    *2\>* | *\&\>* | *\>\&*) _muster_redirected ;;
    *) [[ /dev/fd/212 -ef /dev/fd/213 ]] || _muster_inherited ;;
  esac
  _muster_send command "$_muster_id" "$_before" "$_muster_process" ${#FUNCNAME[@]} "${BASH_SOURCE[1]}" "$2" \
    "${*:3}" "$!" "$PWD" "$MUSTER_CHECK_STEPS" "${_target:0:2000}" "${_command:0:1000}"
  case $_command in
    wait) _muster_collect ;;
    trap\ * | set\ -* | ulimit\ * | *BASH_XTRACEFD=*) _muster_give_way ;;
    *bash\ * | *.sh*) _muster_lend ;;
  esac
  [[ -z $_options ]] || set "-$_options"
}

# `_target` becomes what $1 expands to, or empty if expanding it could have effects or needs the arguments.
# A subshell would be simpler, but makes bash forget its ended jobs.
_muster_expand() {
  _target=
  case $1 in *[\`\(\;\&\|\<\>$'\n']* | *[\{\[]*[=?]* | *\[*[+-][+-]* | *RANDOM*) return ;; esac
  case $1 in *\$[1-9@*]* | *\$\{[1-9@*]*) return ;; esac
  command eval "builtin set -- $1" && _target="$*"
}

# `_target` becomes the file that takes the command's stderr, &1 for its stdout, or - when that is not known.
_muster_redirected() {
  local _line=$_command
  case $_line in *\<\<[!\<]*$'\n'*) _line=${_line%%$'\n'*} ;; esac
  case $_line in
    *2\>\ * | *2\>\>\ *) _line=${_line##* 2>} _line=${_line#>} _line=${_line%% >*} ;;
    *\>\ *2\>\&1 | *\&\>\ * | *\&\>\>\ *) _line=${_line##*> } ;;
    *2\>\&1*) _target='&1'; return ;;
    *\>\&[!0-9]*) _line=${_line##*>&} ;;
    *) return ;;
  esac
  _muster_expand "${_line% 2>&1}"
  _target=${_target:--}
}

# The same, for a command that takes the shell's own stderr.
_muster_inherited() {
  _target=-
  [[ -f /dev/fd/212 ]] || return
  [[ /dev/fd/212 -ef $_muster_file ]] || _muster_file=$(command readlink /dev/fd/212)
  _target=${_muster_file:--}
}

# A bare `wait` discards the statuses, so they are collected first. A signal's trap must interrupt the real one.
_muster_collect() {
  local IFS=$' \n' _job
  [[ -z $_muster_traps ]] || return
  for _job in $(builtin jobs -p); do
    builtin wait "$_job"
    _muster_jobs="$_job $_muster_jobs"
  done 2>&212
  for _job in $_muster_jobs; do
    builtin kill -0 "$_job" && continue # a process substitution, or a job that was disowned
    builtin wait "$_job"
    _muster_send job "$_job" $?
  done
  _muster_jobs=
}

# Some settings would show the trap, break it, or be changed by it.
_muster_give_way() {
  local _flags=${_command#set }
  case $_command in
    trap*\ RETURN) set +T ;;
    trap*\ DEBUG | set\ -o\ verbose | *BASH_XTRACEFD=*) _muster_stop ;;
    ulimit*n\ [0-9][0-9] | ulimit*n\ [12][0-9][0-9]) _muster_stop ;;
    trap*\ EXIT | trap*\ ERR) [[ ${_command##*[\'\"]} != *\ [!E]* ]] || _muster_traps=1 ;;
    trap\ *) _muster_traps=1 ;;
    set\ *) [[ ${_flags%% *} != *v* ]] || _muster_stop ;;
  esac
}

_muster_stop() {
  trap - DEBUG
  unset MUSTER_SCRIPT_LINES
  _muster_send stop "$_muster_id"
}

# A command that is itself bash reads these functions as its BASH_ENV. No other program sees that variable.
_muster_lend() {
  local _words=$_command _program _first
  while _program=${_words%% *} && [[ $_program != "$_words" ]]; do
    case $_program in *=* | exec | -- | nohup) _words=${_words#* } ;; *) break ;; esac
  done
  case $_program in
    bash | */bash) ;;
    */*.sh | */*.sh\")
      _muster_expand "$_program"
      builtin read -rn 80 _first <"$_target" && [[ $_first == \#!*bash* ]] || return ;;
    *) return ;;
  esac
  _muster_lent='unset BASH_ENV'
  [[ -z ${BASH_ENV+set} ]] || builtin printf -v _muster_lent 'BASH_ENV=%q' "$BASH_ENV"
  command exec 214<<<"{ exec 214<&-; $_muster_lent; } 2>/dev/null; ${BASH_ENV:+. \"\$BASH_ENV\";}
    { $(declare -f _muster_{send,start,note,expand,redirected,inherited,collect,give_way,stop,lend,restore})
      _muster_id=$_muster_id _muster_count=$_muster_count; _muster_start; } 2>/dev/null" || return
  export BASH_ENV=/dev/fd/214
}

_muster_restore() {
  eval "$_muster_lent"
  exec 214<&-
  _muster_lent=
}
