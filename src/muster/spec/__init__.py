"""Job files, cluster files, expressions and sweeps: text in, plans out."""

from muster.spec.compiler import Compiled, GitSource, code_source, compile_job, job_name
from muster.spec.job import Job, from_command, from_mapping, load, override
from muster.spec.keys import schema
from muster.spec.site import Site, choose_cluster, site_signatures
from muster.spec.starter import STARTER

__all__ = [
    "STARTER",
    "Compiled",
    "GitSource",
    "Job",
    "Site",
    "choose_cluster",
    "code_source",
    "compile_job",
    "from_command",
    "from_mapping",
    "job_name",
    "load",
    "override",
    "schema",
    "site_signatures",
]
