"""Lines that tell how the work went on, and where its ranks are."""

from muster.diagnosis.signature import Mark, Weight, rows

# fmt: off
ROWS = (
    *rows(Mark.FINISH, Weight.SYMPTOM, r"""
        \btraining (has |is |was |run )?(now )?(finished|completed?|done|succeeded|ended (normally|success))
        \b(finished|completed|done( with)?|end of) training
        after training is done|train_runtime
        fit` stopped: `max_
        \b(job|run|script|all \w+|experiment|program)\b[^.]{0,30} (completed|finished|ended) successfully
        \b(saved|saving|wrote) (the )?final (model|checkpoint|results)|\bfinal (model|results) (saved|written)
        \ball done\b|exiting program at iteration
        \b(evaluation|benchmark|inference|fine.?tuning|generation|run) (finished|completed?)\b(?! with)
        Serving Benchmark Result
        Benchmark duration \(s\)|Output token throughput \(tok/s\)
        Avg bus bandwidth +: \d|\*{5} (train|predict) metrics|Final validation metrics
        worker group successfully finished|\breached (the )?max(imum)?[ _](steps|epochs|iter)
        (finished|ended|exited|done) with (rc|status|return code)\W{1,3}0\b|(?-i:COMPLETED)\W+0:0\b
        \bJob \S* ?succeeded|status: SUCCEEDED
        \bexit(ed with)?[ _]?(exit )?(code|status)\W{1,5}0\b(?!:[1-9])
    """),
    *rows(Mark.PROGRESS, Weight.SYMPTOM, r"""
        loss\W{1,4}-?\d+\.\d
        \b(step|iter|iteration|epoch|update)\W{1,3}\d.{0,150}(\d ?(ms|s|it/s)\b|/s\b|reward|acc|\bok\b|done)
        ^(\[rank\d+\]: ?)?(training )?step[ =:]+\d+(/\d+)?\s*$|^(epoch|iteration)[ =:]+\d+(/\d+)?\s*$
        generation throughput: (?!0\.0 )|gen throughput \(token/s\)
        (POST|GET) /(?!health|metrics).*HTTP/1\.\d" 200
    """),
    *rows(Mark.RESTART, Weight.SYMPTOM, r"""
        will restart worker group|\brestarting\b|\brelaunching\b|\bresubmitting\b
        (?<!succeeded on )\battempt\W{1,2}([2-9]|\d\d)\b|\brestart.?(count)?\W{1,3}[1-9]
        \bresum(ing|ed) (training )?(from|at)\b|successfully loaded checkpoint
        \brequeued\b|\brecovering\b
    """),
    *rows(Mark.START, Weight.SYMPTOM, r"""
        Setting OMP_NUM_THREADS environment|Starting with JobEnvironment|START TIME|Initializing TorchBackend
        Application startup complete|server is fired up
    """),
    *rows(Mark.RECOVERY, Weight.SYMPTOM, r"""
        \bretrying\b|\bwill retry\b|\btrying again\b|\bretry \d+ ?(/|of)|\brecovered\b|\breconnected\b
        \b(falling|fall|fell) back\b
        \bcontinuing\b|\bskipp(ing|ed) (this |the |bad )?(batch|step|sample|update|shard)
        \b(reducing|halving|lowering|decreasing|trying) (the |a smaller )?(micro.?)?batch.size
        succeeded (on|after) (retry|attempt|\d)|retry succeeded
        Batch size \d+ failed, trying
        Ignoring this choice|attempting to recover
    """),
    *rows(Mark.IGNORED, Weight.SYMPTOM, r"""
        Exception ignored (in|on|while)|Error in atexit|--- Logging error ---
        Task exception was never retrieved|Exception occurred during processing of request
        WON'T CONVERT|, in _run_finalizers
        resource_tracker\.py\W+line \d+, in main
    """),
    *rows(Mark.BACKGROUND, Weight.SYMPTOM, r"""
        Exception in (thread|callback)|ERROR Internal wandb error
    """),
    *rows(Mark.CHAIN, Weight.SYMPTOM, r"""
        During handling of the above exception|was the direct cause of the following exception
        Original Traceback \(most
    """),
    *rows(Mark.IN_SHARED_MEMORY, Weight.SYMPTOM, r"""
        multiprocessing/(synchronize|shared_memory|heap)\.py|SemLock\(|_share_(fd|filename)_cpu_|_new_shared
    """),
    *rows(Mark.IN_RENDEZVOUS, Weight.SYMPTOM, r"""
        , in (_create_c10d_store|_create_tcp_store|next_rendezvous|_\w+_rendezvous_handler)|TCPStore\(
    """),
    *rows(Mark.IN_NAN_CHECK, Weight.SYMPTOM, r"""
        assert .*(isnan|isfinite|isinf)\(
    """),
    *rows(Mark.SPEAKER, Weight.SYMPTOM, r"""
        -- Process (?P<local>\d+) terminated with the following error
        most recent call last\): \(RANK (?P<rank>\d+)\)
    """),
    *rows(Mark.TRACEBACK, Weight.SYMPTOM, r"""
        Traceback \(most recent call last\)
    """),
    *rows(Mark.PLACE, Weight.SYMPTOM, r"""
        \bhost {4,}: (?P<host>[\w.-]+)
        \brank {4,}: (?P<rank>\d+) \(local_rank: (?P<local>\d+)\)
        \bexitcode  : (?P<status>-?\d+) \(pid
        Root Cause \(first observed failure\)(?P<root>)
        NCCL INFO .*\brank (?P<rank>\d+) nranks \d+
        nproc.per.node\W{1,3}(?P<width>\d+)
        pid=\d+\) world_rank=(?P<rank>\d+)
    """),
)
# fmt: on
