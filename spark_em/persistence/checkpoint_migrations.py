"""Conversions between versions of the checkpoint format. They read and write only stored keys."""

import base64
import math
import struct

from spark_em.core.settings import Json
from spark_em.persistence.documents import Content


def migrate_v1_to_v2(content: Content) -> Content:
    """Drop the statistics, rename the keys of each run, and give its algorithm state a type."""
    fits = {
        index: {**fit, "runs": [_migrate_v1_run(run) for run in fit["runs"]]}
        for index, fit in content["fits"].items()
    }
    return {**content, "fits": fits}


def migrate_v2_to_v3(content: Content) -> Content:
    """Add the number of starts. Version 2 did not record it, and 0 reports no search."""
    fits = {index: {**fit, "starts": 0} for index, fit in content["fits"].items()}
    return {**content, "fits": fits}


def _migrate_v1_run(run: Content) -> Content:
    return {
        "is_warming_up": run["warming"],
        "trial": run["trial"],
        "accepted": None if run["accepted"] is None else run["accepted"]["params"],
        "accepted_pass_bytes": None,
        "remaining_gain": run["gain_to_come"],
        "memory": _migrate_v1_memory(run["memory"]),
        "history": run["history"],
        "recent_gains": run["gains"],
        "start_count": run["votes"],
        "is_pruned": run["dropped"],
    }


def _migrate_v1_memory(memory: Json) -> Content:
    """Version 1 does not name the type of an algorithm's state, but the keys determine it."""
    match memory:
        case {"secants": secants, "plain": plain, "stretch": stretch, "failures": failures}:
            return {
                "type": "quasi-newton",
                "secants": secants,
                "is_em_step": plain,
                "step_scale": stretch,
                "rejection_count": failures,
            }
        case {"phase": phase, "longest": longest, "lengths": lengths}:
            return {
                "type": "squarem",
                "phase": phase,
                "max_step_length": longest,
                "recent_step_lengths": _join_scalars(lengths),
            }
        case {"direction": direction, "gains": gains, "length": length, "tries": tries}:
            return {
                "type": "conjugate-gradient",
                "direction": direction,
                "recent_gains": _join_scalars(gains),
                # A length that was clipped to its range was stored as a JSON integer.
                "step_length": _encode_scalar(length) if isinstance(length, int) else length,
                "retry_count": tries,
            }
        case {"gains": gains, "plain": plain}:
            return {"type": "alpha", "recent_gains": _join_scalars(gains), "is_em_step": plain}
        case {"step": step, "start": start}:
            return {"type": "annealing", "step_index": step, "start_vector": start}
        case int():
            return {"type": "online", "step_count": memory}
        case {"float64": _}:
            return {"type": "plain", "previous_gain": memory}
        case None:
            return {"type": "plain", "previous_gain": _encode_scalar(math.inf)}
    raise ValueError(f"its algorithm state has an unknown form: {memory!r:.80}")


def _encode_scalar(value: float) -> Content:
    return {"shape": [], "float64": base64.b64encode(struct.pack("<d", value)).decode()}


def _join_scalars(scalars: list[Content]) -> Content:
    """Return a list of stored scalars as one stored vector."""
    data = b"".join(base64.b64decode(scalar["float64"]) for scalar in scalars)
    return {"shape": [len(scalars)], "float64": base64.b64encode(data).decode()}
