"""Event tracing: what ran, who changed what, and why a job is stuck. See docs/debugging.md."""

from evtrain.trace.pack import Trace
from evtrain.trace.spans import Change, Site, Span

__all__ = ["Change", "Site", "Span", "Trace"]
