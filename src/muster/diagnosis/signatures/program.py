"""The program's own faults, and the ways in which its death is reported."""

from muster.diagnosis.signature import Weight, rows

# fmt: off
ROWS = (
    *rows("numerics", Weight.ROOT, r"""
        \bloss\b( value)? (is|was|became|becomes|went|has become|turned) (nan|inf|infinite|not finite|non.?finite)\b
        \b(nan|inf|non.?finite|infinite)s? (or (inf|nan)s? )?(training )?(loss|gradient|grad.?norm|logits)\b(?! ?[:=] ?0\b)
        \b(found|detected|encountered|got|unexpected( result)?) (an? )?(nan|inf|non.?finite)s?\b(?! ?[:=])
        \b(nan|inf)s?( values?)?( (is|was|were))? (detected|found|encountered)\b
        \b(nan|inf)s? in (the )?(local )?(forward|loss|grad|logits|output|activation|weights)
        contains? (either )?\W?(nan|inf|infinity|non.?finite)s?\b
        returned nan values|had (NaN|Inf) values|invalid value \(nan\)
        loss scale (already )?at minimum|Minimum loss scale reached
        FloatingPointError
        (gradients?|norm)\b.* (is|are) (non.?finite|nan|not finite)\b
        \b(loss|training|model|run) (has )?(diverged|exploded)|loss is probably exploding
        cannot convert float (NaN|infinity) to integer
        to satisfy the constraint .*found invalid values
        Assertion.*\b(isnan|isfinite)\b
        too many (consecutive )?(nan|skipped|overflow)
        iterations in a row due to Overflow|Attempted loss scale: [01](\.0)?, reducing to [01](\.0)?\b
        \b(loss|grad\w*)\b[^.]{0,40} (is|was|are|became) (nan|inf|not finite|non.?finite)\b
        (Runtime|Value|Assertion)Error: .*(?<![\w'"=-])(nans?|non.?finite|not finite)(?![\w'"])
    """),
    *rows("numerics", Weight.HINT, r"""
        loss\W{1,4}(tensor\()?(nan|inf)\b
    """),
    *rows("crash", Weight.ERROR, r"""
        Segmentation fault|segfault at [\da-f]+|Segfault encountered
        SIG(SEGV|ILL|FPE) received|(caught|received|fatal) signal:? (11|4|8|SIGSEGV)\b
        Illegal instruction( +\(core dumped\)|\s*$|:)|Fatal Python error: (Illegal|Floating|(?-i:_?Py))
        Floating.point exception( +\(core dumped\)|\s*$|:)
        double free or corruption|free\(\): (invalid|double free|corrupted)|munmap_chunk\(\): invalid
        malloc\w*\(\): (invalid|corrupted|memory corruption|unaligned|unsorted|mismatching|smallbin)
        corrupted (size vs\. prev_size|double-linked list)|realloc\(\): invalid
        stack smashing detected|buffer overflow detected|ERROR: AddressSanitizer
        pure virtual method called|general protection fault
        LLVM ERROR: |thread '.*' .*panicked at
    """, fatal=True),
    *rows("crash", Weight.WAIT, r"""
        \.(c|cc|cpp|h|hpp):\d+: .*Assertion .*failed
        \bF\d{4} .*Check failed
    """, fatal=True),
    *rows("crash", Weight.SYMPTOM, r"""
        terminate called (after throwing|without|recursively)
        Fatal Python error: Aborted|SIGABRT received|Aborted +\(core dumped\)
        (worker|process) .*killed by signal: Aborted
    """, fatal=True),
    *rows("user_error", Weight.ERROR, r"""
        \S: error: (unrecognized arguments|argument |the following arguments|ambiguous option|invalid choice)
        Error: (No such option|Missing (option|argument)|Invalid value for)|FATAL Flags parsing error
        can't open file '.*\[Errno
        line \d+: (syntax error|unexpected EOF|\S+: (unbound variable|bad substitution)|cd: )
        Could not override '|Error (parsing|merging) override|Cannot find primary config
        (sbatch|srun|salloc): error: (Batch job submission failed|Unable to (allocate resources|create step))
        ncclInvalid(Usage|Argument)|NCCL error.*invalid usage
        Detected mismatch between collectives
        Message truncated ?: received
    """),
    # A supervisor says that a process is gone, and not why.
    *rows("user_error", Weight.NOTICE, r"""
        ChildFailedError|ProcessRaisedException|BackoffLimitExceeded|CrashLoopBackOff
        MPI_ABORT was invoked on rank (?P<rank>\d+)
    """, fatal=True),
    *rows("crash", Weight.NOTICE, r"""
        VllmWorker\w*-(?P<rank>\d+) (pid \d+ )?died
        Rank (?P<rank>\d+) scheduler is dead
        died unexpectedly(?!, shutting down client)|exited unexpectedly|terminated abruptly|abruptly died
        RayActorError|ActorDiedError|ActorUnavailableError|WorkerCrashedError|A worker died or was killed
        Engine\w*DeadError|Engine( core| process)? (initialization failed|failed to start)
        WorkerProc initialization failed|Background loop has errored
        Received sigquit from a child
    """, fatal=True),
    *rows("user_error", Weight.NOTICE, r"""
        \bEOFError\s*$|RuntimeError: cancelled|CancelledError|_?queue\.Empty
        CalledProcessError|TrainingFailedError|WorkerGroupError
        Error executing job with overrides
    """),
    # The cause follows from `status`.
    *rows("user_error", Weight.SYMPTOM, r"""
        failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local>\d+)
        srun: error: (?P<host>[\w.-]+): tasks? (?P<task>\d+)[\d,-]*: (Exited with exit code )?(?P<status>\d+|[A-Z].*)
        exits with return code = (?P<status>-?\d+)
        process (?P<local>\d+) terminated with (signal|exit code) (?P<status>\w+)
        process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on (?P<status>signal \d+)
        (?P<host>[\w.-]{1,80}): rank (?P<rank>\d+) (died from|exited with code) (?P<status>(signal )?\d+)
        Child process with PID \d+ terminated with code (?P<status>-?\d+)
    """, fatal=True),
    *rows("user_error", Weight.SYMPTOM, r"""
        (died|killed|terminated|exited) (with|by|on) <?(?P<status>Signals\.\w+|signal:? \d+|(signal )?SIG[A-Z]+)
        \bexit(ed with)?[ _]?(exit )?(code|status)\W{1,5}?(?P<status>-?\d+)\b
        \b(failed|terminated|finished|ended) with (return |error )?code\W{1,3}?(?P<status>-?\d+)\b
    """),
)
# fmt: on
