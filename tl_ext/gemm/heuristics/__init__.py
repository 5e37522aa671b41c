"""Chooses a GemmConfig for a GemmDesc."""

from .candidates import candidates, exists
from .choose import MOST_WINNERS, fastest, nearest, ranked, shortlist
from .invariance import invariant
