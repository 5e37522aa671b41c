"""Chooses a GemmConfig for a GemmDesc."""

from .candidates import candidates
from .choose import MOST_WINNERS, fastest, ranked, shortlist, with_splits
from .invariance import invariant
