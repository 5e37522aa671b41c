"""`tl_matmul`: its schedules, and the choice among their configurations."""
