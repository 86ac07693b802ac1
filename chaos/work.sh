# One task of a trial:  work.sh FAILING_RANK [stubborn]
# It notes all that it does in the ledger, which Muster knows nothing of. It goes on until the gate opens.
rank=${RANK:-$NODE_RANK}
if [ "$NODE_RANK" = 0 ]; then host=${MUSTER_HOSTS%,*}; else host=${MUSTER_HOSTS#*,}; fi
note() { echo "$MUSTER_RUN $MUSTER_ATTEMPT $rank $host $1 $2" >>ledger; }
# Long lines, so that a full disk is soon felt.
say() { printf '<%s>%1000s\n' "$MUSTER_RUN $MUSTER_ATTEMPT $rank $1" . && note said "$1"; }
if [ "$2" = stubborn ]; then trap '' TERM; fi

note start 0
setsid sleep 3000 >/dev/null 2>&1 & # never ends by itself
line=1
while say $line && [ ! -e gate ]; do
  line=$((line + 1))
  sleep 0.2
done
code=0
if [ "$rank.$MUSTER_ATTEMPT" = "$1.1" ]; then code=3; fi
say $((line + 1))
note exit $code
exit $code
