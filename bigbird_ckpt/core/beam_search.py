"""Google's module name for the searches."""

from bigbird_ckpt.functional.beam_search import Step, beam_search, greedy_search

__all__ = ["Step", "beam_search", "greedy_search"]
