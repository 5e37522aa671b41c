"""Our hooks in other packages. Nothing here is imported with `tl_ext`."""
