import inspect
import time


def wait_until(condition, timeout=60, what=None, every=0.25):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for: {what or _describe(condition)}")
        time.sleep(pause)
        pause = min(pause * 1.5, every)
    return result


def _describe(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
