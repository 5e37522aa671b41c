"""Chooses a GemmConfig for a GemmDesc."""

from .candidates import candidates
from .choose import MOST_WINNERS, exists, fastest, nearest, ranked, shortlist
from .experts import MANY_ROWS, gathers_first
from .invariance import invariant
