"""The signature table: one pattern on each line, under its cause and weight.

Patterns ignore case. Each needs some literal text outside brackets, by which the sieve finds its lines.
Of the rows that match one line the heaviest counts, and among equals the first in TABLE.
"""

from muster.diagnosis.signatures import cluster, communication, gpu, host, marks, program

TABLE = (*gpu.ROWS, *host.ROWS, *cluster.ROWS, *communication.ROWS, *program.ROWS, *marks.ROWS)
