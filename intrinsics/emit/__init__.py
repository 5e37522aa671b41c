"""TileLang macros, derived from the instruction rows."""
