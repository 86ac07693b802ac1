# Makes bash report each command that it is about to run, with the statuses of the one before.
# Reports travel in the task's own output, on a copy of its first stderr (213). So they need no file or mount,
# and they keep their order with what the commands print. While these functions run, 212 is the shell's stderr.
# It keeps to the syntax of bash 3.2, must work under any `set` option, and print nothing else.

_muster_send() {
  local IFS=$'\037'
  local fields="$*"
  builtin printf '\036muster\037%s\n' "${fields//$'\n'/$'\035'}" >&213
}

# $1 is bash text for the trap to run as well.
_muster_start() {
  _muster_process=$$/${_muster_id-} _muster_count=${_muster_count-0}
  _muster_jobs= _muster_job= _muster_file= _muster_lent= _muster_traps=
  case $-${BASH_XTRACEFD:+v} in *v*) return 0 ;; esac
  _muster_send shell "$_muster_process" "$BASH_VERSION" "${BASH_EXECUTION_STRING+${BASH_EXECUTION_STRING:0:3000}}"
  set -T
  trap "{ _muster_note \"\$_\" \$LINENO \"\${PIPESTATUS[@]-0}\" || :; ${1-}: \"\$_muster_word\"; } 212>&2 2>/dev/null" DEBUG
}

_muster_note() {
  local IFS=' ' command=$BASH_COMMAND shell=${BASHPID-$$${BASH_SUBSHELL#0}} before=${_muster_id-} target=
  local options=${-//[!ux]}
  [[ -z $options ]] || set +ux
  _muster_word=$1 _muster_id=$shell:$((++_muster_count))
  [[ $! == "$_muster_job" ]] || _muster_job=$! _muster_jobs="$! ${_muster_jobs:0:20000}"
  [[ -z $_muster_lent ]] || _muster_restore
  case $command in
    kill\ -0*) ;;
    eval\ *) target=${command#* }; _muster_expand ;;
    wait\ * | kill\ *) target=${command#* } target=${target%%>*} target=${target% [2&]}; _muster_expand ;;
    *2\>* | *\&\>* | *\>\&*) _muster_redirected ;;
    *) [[ /dev/fd/212 -ef /dev/fd/213 ]] || _muster_inherited ;;
  esac
  _muster_send command "$_muster_id" "$before" "$_muster_process" ${#FUNCNAME[@]} "${BASH_SOURCE[1]-}" "$2" \
    "${*:3}" "$!" "$PWD" "${MUSTER_CHECK_STEPS-}" "${target:0:2000}" "${command:0:1000}"
  case $command in
    wait) _muster_collect ;;
    trap\ * | set\ -* | *BASH_XTRACEFD=*) _muster_give_way ;;
    *bash\ * | *.sh*) _muster_lend ;;
  esac
  [[ -z $options ]] || set "-$options"
}

# Expand `target`, or empty it if that could have effects. A subshell would make bash forget its ended jobs.
_muster_expand() {
  local text=$target
  target=
  case $text in *[\`\(\;\&\|\<\>$'\n']* | *[\{\[]*[=?]* | *\[*[+-][+-]* | *RANDOM*) return ;; esac
  command eval "set -- $text" && target="$*"
}

# `target` becomes the file that takes the command's stderr, &1 for its stdout, or - when that is not known.
_muster_redirected() {
  local line=$command
  case $line in *\<\<[!\<]*$'\n'*) line=${line%%$'\n'*} ;; esac
  case $line in
    *2\>\ * | *2\>\>\ *) line=${line##* 2>} line=${line#>} line=${line%% >*} ;;
    *\>\ *2\>\&1 | *\&\>\ * | *\&\>\>\ *) line=${line##*> } ;;
    *2\>\&1*) target='&1'; return ;;
    *\>\&[!0-9]*) line=${line##*>&} ;;
    *) return ;;
  esac
  target=${line% 2>&1} target=${target# }
  _muster_expand
  target=${target:--}
}

_muster_inherited() {
  if [[ ! -f /dev/fd/212 ]]; then
    target=-
  else
    [[ /dev/fd/212 -ef $_muster_file ]] || _muster_file=$(command readlink /dev/fd/212)
    target=${_muster_file:--}
  fi
}

# A bare `wait` discards the statuses, so they are collected first. A signal's trap must interrupt the real one.
_muster_collect() {
  local IFS=$' \n' job
  [[ -z $_muster_traps ]] || return
  for job in $(jobs -p); do
    builtin wait "$job"
    _muster_jobs="$job $_muster_jobs"
  done 2>&212
  for job in $_muster_jobs; do
    builtin kill -0 "$job" && continue  # a process substitution, or a job that was disowned
    builtin wait "$job"
    _muster_send job "$job" $?
  done
  _muster_jobs=
}

# Some settings would show the trap, or be changed by it.
_muster_give_way() {
  local first=${command#set }
  case $command in
    trap*\ RETURN) set +T ;;
    trap*\ DEBUG | set\ -o\ verbose | *BASH_XTRACEFD=*) _muster_stop ;;
    trap*\ EXIT | trap*\ ERR) [[ ${command##*[\'\"]} != *\ [!E]* ]] || _muster_traps=1 ;;
    trap\ *) _muster_traps=1 ;;
    set\ *) [[ ${first%% *} != *v* ]] || _muster_stop ;;
  esac
}

_muster_stop() {
  trap - DEBUG
  unset MUSTER_SCRIPT_LINES
  _muster_send stop "$_muster_id"
}

# A command that is itself bash reads these functions as its BASH_ENV. No other program sees that variable.
_muster_lend() {
  local words=$command program first
  while program=${words%% *} && [[ $program != "$words" ]]; do
    case $program in *=* | exec | -- | nohup) words=${words#* } ;; *) break ;; esac
  done
  case $program in
    bash | */bash) ;;
    */*.sh | */*.sh\")
      target=$program
      _muster_expand
      read -rn 80 first <"$target" && [[ $first == \#!*bash* ]] || return ;;
    *) return ;;
  esac
  _muster_lent='unset BASH_ENV'
  [[ -z ${BASH_ENV+set} ]] || builtin printf -v _muster_lent 'BASH_ENV=%q' "$BASH_ENV"
  command exec 214<<<"{ exec 214<&-; $_muster_lent; } 2>/dev/null; ${BASH_ENV:+. \"\$BASH_ENV\";}
    { $(declare -f _muster_{send,start,note,expand,redirected,inherited,collect,give_way,stop,lend,restore})
      _muster_id=$_muster_id _muster_count=$_muster_count; _muster_start; } 2>/dev/null" && export BASH_ENV=/dev/fd/214
}

_muster_restore() {
  eval "$_muster_lent"
  exec 214<&-
  _muster_lent=
}
