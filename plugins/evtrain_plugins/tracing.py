"""`Trace` lives in the core, and is here too, so that all packs come from one place."""

from evtrain import Trace as Trace
