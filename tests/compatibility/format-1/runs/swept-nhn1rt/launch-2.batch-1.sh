#!/bin/sh
python=/opt/muster/bin/python3
# The node may lack the submitter's Python, or be of another architecture.
"$python" -ISc "" 2>/dev/null || python=python3
exec "$python" -IS /home/lab/kept/runtime/2ac5336ebb16999b/muster/runtime/__main__.py "$@"
