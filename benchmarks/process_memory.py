"""The memory of the driver and of its Python workers, from Linux's /proc. Sizes are in MB."""

import contextlib
import os
import threading
from pathlib import Path

#: Shorter intervals miss fewer peaks, but take more time from the fit that is measured.
_POLL_INTERVAL_SECONDS = 0.2
#: Writing this to /proc/PID/clear_refs resets the process's peak resident size.
_RESET_PEAK_COMMAND = "5"


def _read_status(process: str) -> dict[str, str]:
    lines = Path("/proc", process, "status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)


def _parse_size(text: str) -> float:
    return int(text.split()[0]) / 1024


def read_driver_size() -> float:
    return _parse_size(_read_status("self")["VmRSS"])


def read_driver_peak() -> float:
    return _parse_size(_read_status("self")["VmHWM"])


def reset_driver_peak() -> None:
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK_COMMAND)


def _read_max_worker_heap() -> float:
    """Return the largest anonymous memory of any Python descendant. Mapped files do not count."""
    max_heap = 0.0
    parents = [str(os.getpid())]
    while parents:
        for children_path in Path("/proc", parents.pop(), "task").glob("*/children"):
            for child in children_path.read_text().split():
                status = _read_status(child)
                if "python" in status["Name"]:
                    max_heap = max(max_heap, _parse_size(status.get("RssAnon", "0")))
                parents.append(child)
    return max_heap


class WorkerHeapMonitor:
    """A context that samples the workers' heaps, and keeps the largest in `peak`."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._stop_event = threading.Event()

    def __enter__(self) -> WorkerHeapMonitor:
        threading.Thread(target=self._poll_heaps, daemon=True).start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()

    def _poll_heaps(self) -> None:
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):  # A process may exit while it is being read.
                self.peak = max(self.peak, _read_max_worker_heap())
