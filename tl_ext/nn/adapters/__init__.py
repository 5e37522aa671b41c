"""PEFT's adapters over packed layers. Only `hook` and `owners` can be imported without PEFT."""
