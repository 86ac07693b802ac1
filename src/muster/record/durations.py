"""Lengths of time, as people read them."""


def duration(seconds: float) -> str:
    """`4m12s`."""
    if seconds < 10 and seconds != int(seconds):
        return f"{seconds:.1f}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    parts = [(hours // 24, "d"), (hours % 24, "h"), (minute, "m"), (0 if hours else second, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"
