"""Where elements live: in registers, in shared memory and in a preshuffled weight. No TileLang here."""
