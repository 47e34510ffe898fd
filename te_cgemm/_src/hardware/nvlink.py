"""Whether NVLink joins the GPUs of each host, with one answer for all ranks: they must compile the same program."""

import functools

import jax

from te_cgemm._src.hardware import gpus
from te_cgemm._src.hardware.exchange import all_gather

_answers: list[bool | None] = []
_on_this_host = functools.cache(gpus.nvlink_between_all)


def survey() -> None:
    """Collect every rank's answer for its host. All ranks must call this."""
    _answers[:] = all_gather("nvlink", _on_this_host())


def joins_all_gpus() -> bool | None:
    """Return whether NVLink joins the GPUs of every host.

    The answer is None if no rank sees two GPUs, or if the ranks of a job that we did not start could not compare.
    """
    answers = _answers
    if not answers and jax.process_count() == 1:
        answers = [_on_this_host()]
    known = [answer for answer in answers if answer is not None]
    return all(known) if known else None
