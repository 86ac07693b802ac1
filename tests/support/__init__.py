"""What the tests share. docs/development.md describes it."""

from support.waiting import wait_until

__all__ = ["wait_until"]
